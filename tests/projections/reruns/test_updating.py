"""Keeping a fixture up with a changed agent."""

import json
from difflib import ndiff

import pytest

import kernel
import projections
from projections.reruns.fixtures import file_name
from tests.projections.reruns.desk import TRANSCRIPT, Desk
from tests.projections.reruns.test_own_loop import Loop
from tests.provider import says


@pytest.fixture
def file(memory, provider, client, tmp_path):
    Desk(client, TRANSCRIPT).record(memory, provider)
    provider.requests.clear()
    projections.export(memory, "fixture", file=tmp_path / "desk.jsonl")
    return tmp_path / "desk.jsonl"


def again(file, desk, **options):
    with projections.rerun(file, **options) as rerun:
        list(map(desk.ask, rerun.inputs))
    return rerun


def renew(file, run):
    """Red, updated, green, and then nothing more to update. Gives the lines that changed."""
    before = file.read_text("utf-8").splitlines()
    with pytest.raises(kernel.Diverged):
        run()
    assert run(update=True).updated
    after = file.read_text("utf-8").splitlines()
    assert not run().changes and not run(update=True).updated
    assert "earlier prompt" in json.loads(after[0])["note"]
    return [json.loads(line[2:]) for line in ndiff(before[1:], after[1:]) if line[0] == "+"]


@pytest.mark.parametrize(
    ("change", "tag"),
    [
        ({"prompt": lambda text: text.replace("brief", "친절하게")}, "system"),
        ({"description": "Another tool."}, "settings"),
        ({"settings": {"model": "other", "temperature": 0.2}}, "settings"),
    ],
)
def test_an_update_changes_one_line(file, provider, client, change, tag):
    changed = renew(file, lambda **how: again(file, Desk(client, TRANSCRIPT, **change), **how))
    assert ([line["event"]["type"] for line in changed], provider.requests) == ([tag], [])
    with pytest.raises(kernel.Diverged):
        again(file, Desk(client, TRANSCRIPT))


class Reworded(Desk):
    def send(self, body):
        return super().send({**body, "messages": self.reword(body["messages"])})


def reworded(client, reword):
    desk = Reworded(client, TRANSCRIPT)
    desk.reword = reword
    return desk


def system(text):
    return {"role": "system", "content": text}


def test_a_prompt_may_go_come_back_and_begin_to_vary(file, client):
    for reword in (
        lambda messages: messages[1:],
        lambda messages: [system(f"Message {len(messages)}."), *messages[1:]],
        lambda messages: [system("Help."), *messages[1:]],
    ):
        renew(file, lambda reword=reword, **how: again(file, reworded(client, reword), **how))
    assert "overrides" not in file.read_text("utf-8")


@pytest.mark.parametrize(
    ("old", "new"),
    [([], [system("Help.")]), ([system("A"), system("B")], [system("A"), system("C")])],
    ids=["a first prompt", "a second prompt"],
)
def test_other_prompts(memory, provider, client, tmp_path, old, new):
    reworded(client, lambda messages: old + messages[1:]).record(memory, provider)
    projections.export(memory, "fixture", file=(file := tmp_path / "f"))
    renew(file, lambda **how: again(file, reworded(client, lambda m: new + m[1:]), **how))


@pytest.mark.parametrize(
    "change",
    [
        {"arguments": lambda given: {"id": "8"}},
        {"result": str.upper},
        {"question": str.upper},
        {"after_turn": Desk.complete},
    ],
    ids=lambda change: next(iter(change)),
)
def test_any_other_change_leaves_the_file_alone(file, client, change):
    before = file.read_bytes()
    with pytest.raises(kernel.Diverged):
        again(file, Desk(client, TRANSCRIPT, prompt=str.upper, **change), update=True)
    assert file.read_bytes() == before


def test_an_agent_that_stops_early_leaves_the_file_alone(file, client):
    before = file.read_bytes()
    with pytest.raises(kernel.Diverged), projections.rerun(file, update=True):
        Desk(client, TRANSCRIPT, prompt=str.upper).ask("Hello")
    with pytest.raises(ZeroDivisionError), projections.rerun(file, update=True) as rerun:
        list(map(Desk(client, TRANSCRIPT, prompt=str.upper).ask, rerun.inputs))
        raise ZeroDivisionError
    with pytest.raises(kernel.Diverged), projections.rerun(file, update=True, live=True):
        pass
    assert file.read_bytes() == before


def test_settings_that_vary_by_request_do_not_widen_the_diff(memory, provider, client, tmp_path):
    class Counting(Desk):
        def send(self, body):
            return super().send({**body, "max_tokens": 99 - len(body["messages"])})

    Counting(client, TRANSCRIPT).record(memory, provider)
    projections.export(memory, "fixture", file=(file := tmp_path / "f"))
    renew(file, lambda **how: again(file, Counting(client, TRANSCRIPT, description="New."), **how))
    assert "overrides" not in file.read_text("utf-8")


def test_a_secret_in_the_new_prompt_is_masked(file, client):
    change = {"prompt": lambda _: "Use sk-" + "a1" * 24}
    renew(file, lambda **how: again(file, Desk(client, TRANSCRIPT, **change), **how))
    assert "a1a1" not in file.read_text("utf-8")


def test_judges_that_differ_only_in_their_prompts_keep_their_replies(
    memory, provider, client, tmp_path
):
    def judge(prompt):
        messages = [system(prompt), {"role": "user", "content": "Is it good?"}]
        return client.chat.completions.create(model="m", messages=messages).choices[0].message

    provider.will("Too long.", "Polite.")
    with memory.capture():
        judge("Judge the length"), judge("Judge the tone")
    projections.export(memory, "fixture", file=tmp_path / "f")
    for update in (True, False):
        with projections.rerun(tmp_path / "f", update=update):
            said = judge("Judge the tone now").content, judge("Judge the length now").content
        assert said == ("Polite.", "Too long.")


def test_the_kernels_loop_is_updated_offline_and_live(memory, provider, client, tmp_path):
    def run(prompt, **how):
        with projections.rerun(file, **how) as rerun:
            Loop(rerun.chat, client.chat.completions.create, prompt, seed=3).ask(*rerun.inputs)
        return rerun

    provider.will(says(None, ("find", {"order": 7})), "Tea.")
    Loop(memory, client.chat.completions.create).ask("Find 7")
    projections.export(memory, "fixture", file=(file := tmp_path / "f"))
    changed = renew(file, lambda **how: run("Help more.", **how))
    assert [line["event"]["type"] for line in changed] == ["system", "settings"]
    provider.will(says(None, ("find", {"order": 7})), "Green tea.")
    assert run("Be exact.", live=True, update=True).updated
    assert (run("Be exact.").changes.new.answer, len(provider.requests)) == ("Green tea.", 4)


def test_a_longer_prompt_may_move_the_window_but_hides_no_other_change(memory, tmp_path):
    def agent(chat, model, texts, prompt, budget=300):
        chat.system(prompt)
        for text in texts:
            with chat.run(text):
                context = projections.context(chat, budget=budget)
                chat.record(model(**context.to("openai")), context=context)

    def run(edit=str, budget=300, **how):
        with projections.rerun(file, **how) as rerun:
            agent(rerun.chat, rerun.model, map(edit, rerun.inputs), "Be kind. " * 25, budget)
        return rerun

    texts = [f"Question {n}: " + "why " * 20 for n in range(8)]
    agent(memory, lambda messages: says("Because " * 20), texts, "Help.")
    projections.export(memory, "fixture", file=(file := tmp_path / "f"))
    for update in (True, False):
        for change in ({"budget": 250}, {"edit": lambda text: text.replace("7", "9")}):
            with pytest.raises(kernel.Diverged):
                run(**change, update=update)
        renew(file, run) if update else None
    assert "windows" in file.read_text("utf-8")


def test_a_live_update_stores_the_new_run(memory, provider, client, tmp_path):
    ran = []

    @kernel.tool
    def look_up(order: int) -> dict:
        ran.append(order)
        return {"boxes": order}

    def agent(prompt):
        look_up(1)
        messages = [system(prompt), {"role": "user", "content": "Order 7?"}]
        while True:
            reply = client.chat.completions.create(model="m", messages=messages).choices[0].message
            if not reply.tool_calls:
                return reply.content
            found = look_up(**json.loads(reply.tool_calls[0].function.arguments))
            result = {"tool_call_id": reply.tool_calls[0].id, "content": f"{found['boxes']} boxes"}
            messages += [reply, {"role": "tool", **result}]

    asks = says(None, ("look_up", {"order": 7}))
    provider.will(asks, "Seven.", asks, "일곱 개요.")
    with memory.capture():
        agent("Help.")
    projections.export(memory, "fixture", file=(file := tmp_path / "f"))
    for options in ({"live": True, "update": True}, {}):
        with projections.rerun(file, **options):
            assert agent("In Korean.") == "일곱 개요."
    assert (ran, len(provider.requests)) == ([1, 7], 4)
    assert "note" not in file.read_text("utf-8")


def test_only_a_whole_fixture_is_updated(file, memory):
    for source, options in ((memory, {}), (file, {"run": 1})):
        with pytest.raises(kernel.InvalidInput, match="whole fixture"):
            projections.rerun(source, update=True, **options)


def test_each_session_gets_a_file_name_of_its_own():
    ids = ["desk", "Desk", "a/b", "a-b", "../up", "con", "주문-7", "x" * 300, "x" * 301, "?"]
    names = list(map(file_name, ids))
    assert (names[0], names[6]) == ("desk.jsonl", "주문-7.jsonl")
    assert len({name.casefold() for name in names}) == len(ids)
    assert all(
        len(n) < 80 and n[:-6].replace("-", "").isalnum() and n != "con.jsonl" for n in names
    )


def child(seq, name, inside=None):
    return {"session": inside, "seq": seq, "event": {"type": "child", "session": name, "name": "x"}}


@pytest.mark.parametrize(
    "lines",
    [
        [{"seq": 1, "run": 2**70, "event": {"type": "user", "text": "Hi"}}],
        [{"seq": 1, "event": {"type": "tool_started", "call": 2**63}}],
        [{"seq": 1, "event": {"type": "reply", "text": "", "receipt": {"seen": 2**63}}}],
        [{"seq": 1, "event": {"type": "request", "format": "openai", "items": [[0, 2**62]]}}],
        [{"seq": 1, "event": {"type": "parent", "session": "s", "seq": 2}}],
        [child(1, "t"), child(1, "s", "t")],
        [child(1, str(n + 1), str(n) if n else None) for n in range(200)],
    ],
    ids=["run", "call", "receipt", "range", "own parent", "circle", "depth"],
)
def test_a_fixture_past_the_limits_is_refused(tmp_path, lines):
    text = "\n".join(map(json.dumps, [{"kernel_fixture": 1, "session": "s"}, *lines]))
    (tmp_path / "f").write_text(text)
    with pytest.raises(kernel.InvalidInput, match=r"Line \d+ of"):
        projections.rerun(tmp_path / "f")
