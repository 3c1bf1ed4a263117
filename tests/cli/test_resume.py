import shlex
import ssl
import sys
from ast import literal_eval
from collections import deque
from pathlib import Path
from textwrap import dedent

import openai
import pytest
import typer

import kernel
import projections
from cli.main import app
from kernel.capture.http import tool_names
from projections.reruns import rerun, resume  # noqa: F401
from tests import processes
from tests.cli.test_kills import AGENTS, TOOLS, Model, inspect_and_settle
from tests.provider import Provider, says

SCRIPT = AGENTS / "on_the_sdk.py"
EFFECTS = [f"{name} {order}" for order in "78" for name in ("find", "refund", "notify")]
pytestmark = pytest.mark.skipif(not processes.FORKS, reason="forks the command")


class Desk:
    """Runs the command in a process of its own, against a model and a shop that outlive it."""

    def __init__(self, cli, path, folder, model):
        self.cli, self.path, self.folder, self.model = cli, path, folder, model

    def __call__(self, *words, command="capture", input=None):
        def work():
            tool_names.clear()  # The fork has the marks that other tests have made.
            ran = self.cli(command, "--log", self.path, *words, input=input)
            (self.folder / "ran").write_text(repr((ran.code, ran.out, ran.err)), "utf-8")

        self.model.victim = processes.start(work)
        if processes.wait(self.model.victim) == processes.KILLED:
            self.code = "killed"
        else:
            self.code, self.out, self.err = literal_eval((self.folder / "ran").read_text("utf-8"))
        return self.code

    def die(self, at, *words):
        if isinstance(at, str):
            (self.folder / f"die at {at}").touch()
        else:
            self.model.fatal = at
        assert self(*words) == "killed"

    def write(self, name, source):
        (file := self.folder / name).write_text(dedent(source), "utf-8")
        return file

    @property
    def effects(self):
        return processes.noted(self.folder / "effects")

    @property
    def runs(self):
        with kernel.open(self.path) as log:
            return [(run.session, run.status) for run in projections.runs(log).latest]


@pytest.fixture(scope="module")
def warm():
    """What each fork would otherwise build anew."""
    with Provider() as server, kernel.open(":memory:") as log, log.capture():
        client = openai.OpenAI(base_url=server.url, api_key="k")
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}])
        server.shutdown()
    return ssl.create_default_context(), typer.main.get_command(app)


@pytest.fixture
def desk(cli, path, tmp_path, monkeypatch, warm):
    monkeypatch.setattr(ssl, "create_default_context", lambda *_, **__: warm[0])
    monkeypatch.setattr(typer.main, "get_command", lambda _: warm[1])
    with Model() as model:
        monkeypatch.setenv("OPENAI_BASE_URL", model.url)
        monkeypatch.setenv("OPENAI_API_KEY", "k")
        monkeypatch.setenv("SHOP", str(tmp_path))
        monkeypatch.setattr(sys, "path", [str(AGENTS), *sys.path])
        yield Desk(cli, path, tmp_path, model)
        model.shutdown()


def test_it_goes_on_where_it_died_and_after_a_clean_end_starts_plainly(desk):
    desk.die(("8", 3), *TOOLS, SCRIPT)
    assert desk("--resume", *TOOLS, SCRIPT) == 0
    assert "Resumed: 5 model calls and 6 tool results came from the log.\n" in desk.err
    assert (desk.effects, desk.model.answered) == (EFFECTS, 6)
    with kernel.open(desk.path) as log:
        (crash,) = projections.failures(log)
        assert (crash.kind, crash.count, crash.recovered) == ("crashed", 1, 1)

    assert desk("--resume", *TOOLS, SCRIPT) == 0
    assert "Resumed" not in desk.err
    assert (desk.effects, len(dict(desk.runs))) == (EFFECTS * 2, 2)


def test_it_does_not_begin_after_a_tool_has_started_unless_told_how(desk):
    desk.die(("7", 0), *TOOLS, SCRIPT)
    desk.die("after refund 7", *TOOLS, SCRIPT)
    assert desk(*TOOLS, SCRIPT) == 1
    assert "--resume" in desk.err and "--fresh" in desk.err
    assert desk.effects == EFFECTS[:2]
    assert desk("--fresh", *TOOLS, SCRIPT) == 0
    assert desk(*TOOLS, SCRIPT) == 0


def test_a_run_that_is_started_over_waits_for_nobody_and_still_counts_as_a_crash(desk):
    desk.die(("8", 3), *TOOLS, SCRIPT)
    assert desk(command="status") == 1
    assert desk("--fresh", *TOOLS, SCRIPT) == 0
    assert desk(command="status") == 0
    with kernel.open(desk.path) as log:
        (crash,) = projections.failures(log)
        assert (crash.kind, crash.count, crash.recovered) == ("crashed", 1, 0)


def test_other_arguments_or_another_user_resume_nothing(desk):
    desk.die(("8", 0), "--user", "kim", *TOOLS, SCRIPT)
    for words in (["--user", "lee", SCRIPT], ["--user", "kim", SCRIPT, "other"]):
        assert desk("--resume", *TOOLS, *words) == 0
        assert "Resumed" not in desk.err


def test_a_named_session_is_not_handed_to_another_user(desk):
    desk.die(("8", 0), "--session", "desk", "--user", "kim", *TOOLS, SCRIPT)
    assert desk("--resume", "--session", "desk", "--user", "lee", *TOOLS, SCRIPT) == 1
    assert "another user" in desk.err and not desk.out


def test_concurrent_conversations_resume_on_each_backend(desk, target):
    desk.path, script = (
        target,
        desk.write("tickets.py", TICKETS.replace("Executor(1)", "Executor(4)")),
    )
    words = ["--resume", *TOOLS, script, *"123456"]
    desk.die(("3", 1), *words)
    while desk(*words) == 1:
        inspect_and_settle(desk.folder, target)
    assert sorted(desk.effects) == sorted(e[:-1] + n for e in EFFECTS[:3] for n in "123456")
    assert [status for _, status in desk.runs] == ["completed"] * 6


def test_a_tools_own_check_settles_it_with_nobody_watching(desk):
    script = desk.write(
        "checked.py",
        """
        import asyncio, kernel, shop

        @kernel.tool(check=lambda call: "found at the bank")
        async def pay(order):
            return shop.refund(order)

        print(asyncio.run(pay("7")))
        """,
    )
    desk.die("after refund 7", script)
    assert desk("--resume", "--tool", "pay", script) == 0
    assert (desk.out, desk.effects) == ("found at the bank\n", ["refund 7"])


def test_it_stops_at_an_uncertain_call_with_the_command_that_settles_it(desk, cli):
    desk.die("after refund 7", "--session", "desk", *TOOLS, SCRIPT)
    assert desk("--session", "desk", *TOOLS, SCRIPT) == 1
    assert desk.err.count("\n") == 1
    settle = shlex.split(desk.err.split("`")[1].replace("RESULT", "'refund 7 is done'"))
    assert cli(*settle[1:]).code == 0
    assert desk("--session", "desk", *TOOLS, SCRIPT) == 0
    assert (desk.effects, desk.model.answered) == (EFFECTS, 6)


def test_it_stops_before_a_reply_whose_unmarked_tool_may_have_run(desk):
    desk.die(("8", 0), "--tool", "refund", SCRIPT)
    assert desk("--resume", "--tool", "refund", SCRIPT) == 1
    assert "--tool find" in desk.err and desk.effects == EFFECTS[:3]
    assert desk("--resume", *TOOLS[2:], "--live-tool", "find", SCRIPT) == 0
    assert desk.effects == [*EFFECTS[:3], "find 7", *EFFECTS[3:]]


def test_nothing_gets_through_after_a_stop_that_the_program_swallowed(desk):
    script = desk.write(
        "stubborn.py",
        """
        import contextlib, openai, shop
        turn = {"role": "user", "content": "Refund order 7, please."}
        ask = lambda: openai.OpenAI().chat.completions.create(model="m", messages=[turn])
        for step in (lambda: shop.refund("7"), ask, lambda: shop.notify("7")):
            with contextlib.suppress(Exception):
                step()
        """,
    )
    desk.die("after refund 7", *TOOLS, script)
    assert desk("--resume", *TOOLS, script) == 1
    assert (desk.effects, desk.model.requests) == (["refund 7"], [])


@pytest.mark.parametrize("how", [["--resume"], ["--session", "desk"]])
def test_with_a_clock_in_the_prompt_the_model_is_asked_and_no_tool_runs_again(
    desk, monkeypatch, how
):
    for minute, death in enumerate([("8", 3), ("7", 1), ("8", 1), None]):
        monkeypatch.setenv("CLOCK", f" It is 10:0{minute}.")
        desk.die(death, *how, *TOOLS, SCRIPT) if death else desk(*how, *TOOLS, SCRIPT)
    assert (desk.code, desk.effects) == (0, EFFECTS)
    assert len(dict(desk.runs)) == 1


TICKETS = """
    import json, sys, openai, shop
    from concurrent.futures import ThreadPoolExecutor

    def serve(order):
        messages = [{"role": "user", "content": f"Refund order {order}, please."}]
        while True:
            reply = client.chat.completions.create(model="m", messages=messages).choices[0].message
            messages.append(reply.model_dump(exclude_none=True))
            for call in reply.tool_calls or ():
                result = getattr(shop, call.function.name)(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            if not reply.tool_calls:
                return reply.content

    client = openai.OpenAI()
    print(*ThreadPoolExecutor(1).map(serve, sys.argv[1:]))
"""


def test_every_conversation_of_a_batch_is_resumed_and_rerun(desk):
    words = [*TOOLS, desk.write("tickets.py", TICKETS), "7", "8", "9"]
    desk.die(("8", 1), *words)
    assert desk("--resume", *words) == 0
    assert desk.effects == [*EFFECTS, "find 9", "refund 9", "notify 9"]
    assert (desk.model.answered, [*dict(desk.runs).values()]) == (9, ["completed"] * 3)
    assert desk(*words, command="rerun") == 0
    assert (len(desk.effects), desk.model.answered) == (9, 9)
    assert "1 the same" in desk.out


def test_a_rerun_of_a_program_with_unmarked_tools_names_the_option(desk):
    program = [desk.write("tickets.py", TICKETS), "7"]
    assert desk(*TOOLS, *program) == 0
    effects = list(desk.effects)
    assert desk(*program, command="rerun") == 1
    assert "with --tool" in desk.err and desk.effects == effects


def test_a_named_session_whose_program_asks_something_else_is_not_resumed(desk):
    words = ["--session", "desk", *TOOLS, desk.write("tickets.py", TICKETS)]
    desk.die(("7", 3), *words, "7")
    assert desk(*words, "8") == 0
    assert "Resumed" not in desk.err and desk.effects == EFFECTS


def test_an_error_that_ended_the_program_is_not_given_to_it_again(desk):
    desk.model.script = deque([says(None, ("refund", {"order": "7"})), 503, 503, 503, "Done."])
    desk.model.script += [400, "Done too."]
    assert [desk("--resume", *TOOLS, SCRIPT) for _ in range(3)] == [1, 1, 0]
    assert (desk.out, desk.effects) == ("Done.\nDone too.\n", ["refund 7"])
    assert [status for _, status in desk.runs] == ["completed"] * 2


def test_a_streamed_reply_is_streamed_again_from_the_log(desk):
    script = desk.write(
        "streaming.py",
        """
        import openai, shop
        turn = {"role": "user", "content": "Refund order 7, please."}
        create = openai.OpenAI().chat.completions.create
        for chunk in create(model="m", messages=[turn], stream=True):
            for call in chunk.choices[0].delta.tool_calls or ():
                if call.function.arguments:
                    print(shop.refund("7"))
        shop.moment("the end")
        """,
    )
    (call,) = says(None, ("refund", {"order": "7"}))["tool_calls"]
    choices = [{"delta": {"tool_calls": [{"index": 0, **call}]}}]
    choices += [{"delta": {}, "finish_reason": "tool_calls"}]
    desk.model.script = deque([[{"id": "r", "choices": [{"index": 0, **c}]} for c in choices]])
    words = ["--session", "desk", *TOOLS, script]
    desk.die("the end", *words)
    assert (desk(*words), desk.out) == (0, "refund 7 is done\n")
    assert (desk.effects, len(desk.model.requests)) == (["refund 7"], 1)


def test_a_run_stops_at_its_limit_and_goes_on_under_a_higher_one(desk):
    assert desk("--max-steps", 2, *TOOLS, SCRIPT) == 1
    assert desk.err.startswith("error: Run 1 ") and desk.model.answered == 2
    assert desk("--resume", "--max-steps", 3, *TOOLS, SCRIPT) == 0
    assert (desk.effects, desk.model.answered) == (EFFECTS, 6)


def test_an_erased_capture_is_not_handed_back(desk):
    desk.die(("8", 0), "--user", "kim", *TOOLS, SCRIPT)
    with kernel.open(desk.path) as log:
        log.erase(user="kim")
    assert desk("--resume", "--user", "kim", *TOOLS, SCRIPT) == 1
    assert "erased" in desk.err and desk.effects == EFFECTS[:3]


def test_a_module_is_captured_and_rerun_with_the_recorded_turns_as_its_input(desk, monkeypatch):
    monkeypatch.chdir(desk.folder)
    Path("desk").mkdir()
    desk.write(
        "desk/__main__.py",
        """
        import openai, sys
        for line in sys.stdin:
            turn = {"role": "user", "content": line.strip()}
            openai.OpenAI().chat.completions.create(model=sys.argv[2], messages=[turn])
        """,
    )
    desk.model.script = deque()
    assert desk("--session", "s", "-m", "desk", "--log", "m", input="안녕하세요\nBye\n") == 0
    assert desk("-m", "desk", "--log", "m", command="rerun") == 0
    assert desk("--recording", "s", "-m", "desk", "--log", "other", command="rerun") == 1
    assert '"model" differs' in desk.out and len(desk.model.requests) == 2


@pytest.mark.parametrize("command", ["capture", "rerun"])
@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--tool", "refnud", SCRIPT], "refnud"),
        (["-m", "no_such"], "no_such"),
        (["no.py"], "no.py"),
    ],
)
def test_a_name_that_matches_nothing_is_an_error_before_anything_runs(desk, command, words, named):
    kernel.open(desk.path).close()
    assert desk(*words, command=command) == 2
    assert named in desk.err and not desk.model.requests
