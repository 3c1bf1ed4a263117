import asyncio

import openai
import pytest

import kernel
import projections
from tests.agents import of
from tests.provider import says

SCRIPT = [
    "Hi.",
    says(None, ("find", {"order": 7}), ("find", {"order": 8})),
    says(None, ("remember", {"text": "Kim likes tea"})),
    "Done.",
    "Bye.",
]


class Loop:
    def __init__(self, chat, model, prompt="Help.", budget=400, format="openai", **settings):
        self.chat, self.model, self.entered = chat, model, []
        self.budget, self.format, self.settings = budget, format, {"model": "m", **settings}
        chat.system(prompt)

    def find(self, order: int):
        self.entered.append(order)
        self.chat.append(kernel.Custom("looked", order))
        return {7: {"lines": "tea " * 900}}[order]

    def remember(self, text: str):
        self.entered.append(text)
        self.chat.note(text, scope="user")

    def ask(self, text):
        with self.chat.run(text) as run:
            while not run.done:
                context = projections.context(self.chat, budget=self.budget, read_result=True)
                response = self.model(**self.settings, **context.to(self.format))
                self.chat.record(response, context=context, request=self.settings)
                self.chat.run_tools([self.find, self.remember])


@pytest.fixture
def recorded(log, provider, client):
    log.session("other", user="kim").note("Kim lives in Busan", scope="user")
    log.session("stranger", user="lee").note("Lee lives in Jeju", scope="user")
    provider.will(*SCRIPT)
    loop = Loop(log.session("chat", user="kim"), client.chat.completions.create)
    for text in ("Hello", "Find 7 and 8", "Thanks"):
        loop.ask(text)
    log.session("other").note("Written afterwards", scope="project")
    provider.requests.clear()
    return loop.chat


def again(source, model=None, options=(), **changes):
    with projections.rerun(source, **dict(options)) as rerun:
        loop = Loop(rerun.chat, model or rerun.model, **changes)
        list(map(loop.ask, rerun.inputs))
    return rerun, loop


def test_the_loop_reruns_with_its_notes(recorded, provider, client, tmp_path):
    text = projections.export(recorded, "fixture", file=tmp_path / "f")
    assert "Busan" in text and "Jeju" not in text and "afterwards" not in text
    for source in (recorded, tmp_path / "f"):
        for model, run in (client.chat.completions.create, None), (None, 2), (None, 3):
            rerun, loop = again(source, model, {"run": run})
            assert (loop.entered, provider.requests) == ([], [])
        assert projections.history(rerun.chat).to("openai") == projections.history(recorded).to(
            "openai"
        )
        assert rerun.chat.log.verify().ok


def test_changes_to_the_loop_diverge(recorded):
    replies = [reply.seq for reply in of(recorded, kernel.Reply)]
    for change, field, seq in [
        ({"prompt": "Help more."}, "system", replies[0]),
        ({"model": None, "seed": 3}, "seed", replies[0]),
        ({"budget": 4000}, "tool_result", replies[2]),
    ]:
        with pytest.raises(kernel.Diverged) as caught:
            again(recorded, **change)
        assert (caught.value.field, caught.value.seq) == (field, seq)


def test_only_a_named_tool_runs(recorded, provider, client):
    assert again(recorded, None, {"live_tools": ["find"]})[1].entered == [7, 8]
    provider.will(says(None, ("find", {"order": 7}), ("find", {"order": 9})), "A", "B", "C")
    rerun, loop = again(recorded, client.chat.completions.create, {"live": True}, prompt="New.")
    assert (loop.entered, rerun.changes.new.answer) == ([], "C")
    assert rerun.changes.new.errors == ["This call was never recorded, so it was not run."]


def test_undone_runs_are_left_out_and_a_fork_has_its_past(recorded, provider, client, tmp_path):
    recorded.undo()
    fork = recorded.fork()
    Loop(fork, client.chat.completions.create).ask("Again")
    projections.export(fork, "fixture", file=tmp_path / "f")
    for source in (fork, tmp_path / "f"):
        assert again(source)[0].inputs == ["Hello", "Find 7 and 8", "Again"]
        assert again(source, None, {"run": 3})[0].inputs == ["Thanks"]


def test_the_programs_own_calls_are_answered(chat):
    entered = []

    async def pay(sum: int) -> tuple[int, int]:
        entered.append(sum)
        return sum, 1 // sum

    async def work(chat, sum=5):
        with chat.run("Pay"):
            assert await chat.call(pay, {"sum": sum}) == (5, 0)
            with pytest.raises(ZeroDivisionError):
                await chat.call(pay, {"sum": 0})

    asyncio.run(work(chat))
    with projections.rerun(chat) as rerun:
        asyncio.run(work(rerun.chat))
    with pytest.raises(kernel.Diverged, match="other arguments"), projections.rerun(chat) as rerun:
        asyncio.run(work(rerun.chat, 6))
    with pytest.raises(kernel.Diverged, match="did not take"), projections.rerun(chat):
        pass
    assert entered == [5, 0]


def test_a_refused_request_is_refused_again(chat, provider, client):
    provider.will(400)
    with pytest.raises(openai.BadRequestError):
        Loop(chat, client.chat.completions.create).ask("Hello")
    with pytest.raises(openai.BadRequestError):
        again(chat, client.chat.completions.create)
    assert len(provider.requests) == 1


def test_a_call_that_was_cut_off_by_a_crash_is_not_run(chat):
    chat.system("Help.")
    chat.user("Find 7")
    call = chat.record(says(None, ("find", {"order": 7})))[1]
    chat.append(kernel.ToolStarted(call.seq))
    with pytest.raises(kernel.Diverged, match="no recorded result") as caught:
        again(chat)
    assert caught.value.seq == call.seq


def test_a_fixture_holds_no_secret(chat):
    chat.record([{"role": "user", "content": "Use sk-" + "a1" * 24}, says("Yes.")])
    assert "a1a1" not in projections.export(chat, "fixture")
