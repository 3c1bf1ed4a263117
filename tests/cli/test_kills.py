"""Unedited agents, killed at seeded points and resumed, end as if nothing had happened.

`KERNEL_KILLS=1000` asks for that many kills in all.
"""

import asyncio
import gc
import json
import os
import random
import re
import ssl
import sys
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import cache
from io import StringIO
from itertools import count
from pathlib import Path

import pytest
import typer

import kernel
import projections
from cli.main import run
from kernel.journal.pages import log_records
from kernel.journal.stream import Stream
from kernel.log import journal_of
from projections.reruns import resume  # noqa: F401
from tests import processes
from tests.provider import Provider, says

AGENTS = Path(__file__).with_name("agents")
KINDS = ["the_sdk", "openai_agents", "langgraph", "pydantic_ai"]
KILLS = int(os.environ.get("KERNEL_KILLS", "8"))
TOOLS = ["--tool", "find", "--tool", "refund", "--tool", "notify"]
pytestmark = pytest.mark.skipif(not processes.FORKS, reason="forks from a warm process")


class Model(Provider):
    """It finds the order, refunds it and notifies at once, and then repeats the results.

    It kills the process `victim` in the request that is `fatal`, instead of answering.
    """

    victim = fatal = None

    def __init__(self):
        super().__init__()
        self.script, self.answered = self, 0

    def popleft(self):
        body = self.requests[-1]
        items = body.get("messages") or body["input"]
        turn = max(at for at, item in enumerate(items) if item.get("role") == "user")
        order = re.search(r"\d", json.dumps(items[turn], ensure_ascii=False))[0]
        results = sorted(re.findall(r"\w+ \d is done", json.dumps(items[turn:])))
        if self.fatal == (order, len(results)):
            self.fatal = None
            os.kill(self.victim, -processes.KILLED)
            return 500
        self.answered += 1
        names = {0: ["find"], 1: ["refund", "notify"]}.get(len(results), [])
        calls = ((name, {"order": order}) for name in names)
        return says(None, *calls) if names else ", ".join(results)


def command(folder, arguments, at_write=None):
    """The real command. It dies just before or just after one of its writes to the log."""
    os.environ["SHOP"], writes, commit = str(folder), count(), Stream._commit  # noqa: SLF001

    def fatal(*given, **named):
        if next(writes) == at_write:
            processes.kill()
        records = commit(*given, **named)
        if next(writes) == at_write:
            processes.kill()
        return records

    Stream._commit = fatal  # noqa: SLF001
    sys.stdout, sys.stderr = ((folder / name).open("w", 1, "utf-8") for name in ("out", "err"))
    os._exit(run([str(word) for word in arguments]))


def inspect_and_settle(folder, target):
    """As a person would: by asking the shop whether each uncertain call took effect."""
    with kernel.open(target) as log:
        calls = projections.status(log).uncertain
        assert calls, folder
        for call in calls:
            effect, chat = f"{call.name} {call.arguments['order']}", log.session(call.session)
            if effect in processes.noted(folder / "effects"):
                chat.settle(call.seq, output=f"{effect} is done")
            else:
                chat.settle(call.seq, allow=True)


def ending(folder):
    with kernel.open(folder / "log.db") as log:
        runs, usage = projections.runs(log, limit=None).latest, projections.usage(log)
        assert not projections.status(log).needs_a_person
        return (
            (folder / "out").read_text("utf-8"),
            sorted(processes.noted(folder / "effects")),
            (len({run.session for run in runs}), [run.status for run in runs]),
            (usage.input, usage.output),
        )


def survive(agent, folder):
    """Runs in an interpreter of its own, which is warmed once and forked for each start."""
    script, chance = AGENTS / f"on_{agent.name}.py", random.Random(agent.name)
    model, kills = Model(), Counter()
    os.environ.update(OPENAI_BASE_URL=model.url, OPENAI_API_KEY="k", LANGSMITH_TRACING="false")
    warm_up(script, folder / "warm")

    def start(folder, *options, at_write=None):
        words = ["capture", "--log", folder / "log.db", *TOOLS, *options, script]
        model.victim = processes.start(command, folder, words, at_write)
        return processes.wait(model.victim)

    (whole := folder / "whole").mkdir()
    assert start(whole) == 0, (whole / "err").read_text()
    expected = ending(whole)
    assert (len(expected[1]), expected[2:]) == (6, ((1, ["completed"] * 2), (60, 12)))
    for trial in count():
        if kills.total() >= KILLS / len(KINDS):
            break
        (here := folder / str(trial)).mkdir()
        options = chance.choice([["--resume"], ["--resume"], ["--session", "desk"]])
        model.answered, lost, to_die = 0, 0, chance.randint(1, 3)
        for _ in range(20):
            where = chance.choice(["model", "tool", "write", "write"]) if to_die else None
            order, tool = chance.choice("78"), chance.choice(["find", "refund", "notify"])
            model.fatal = (order, chance.choice([0, 1, 3])) if where == "model" else None
            plan = here / f"die at {chance.choice(['before', 'after'])} {tool} {order}"
            plan.touch() if where == "tool" else None
            code = start(
                here, *options, at_write=chance.randrange(50) if where == "write" else None
            )
            plan.unlink(missing_ok=True)
            if code == processes.KILLED:
                kills[where] += 1
                to_die, lost = to_die - 1, lost + (where == "write")
                if has_ended(here):
                    break
            elif code:
                inspect_and_settle(here, here / "log.db")
            else:
                break
        assert ending(here) == expected, here
        # Only a reply that was on its way into the log may have been asked for twice.
        assert 6 <= model.answered <= 6 + lost, here
    print(agent.name, dict(kills), file=sys.stderr)

    words = ["rerun", "--log", whole / "log.db", *TOOLS, script]
    model.requests.clear()
    assert processes.wait(processes.start(command, whole, words)) == 0, (whole / "out").read_text()
    assert (model.requests, sorted(processes.noted(whole / "effects"))) == ([], expected[1])


def has_ended(folder):
    """Whether the process was killed only after it had noted its own clean end."""
    with suppress(kernel.NotFound), kernel.open(folder / "log.db") as log:
        last = [record.event for record in log_records(journal_of(log).store, 0)][-1:]
        return any("ended" in (getattr(event, "data", None) or ()) for event in last)


def warm_up(script, folder):
    """Libraries import and build much at their first use, which no fork should have to repeat."""
    context = ssl.create_default_context()
    ssl.create_default_context = lambda *_, **__: context  # Loading certificates is slow.
    typer.main.get_command = cache(typer.main.get_command)
    folder.mkdir()
    os.environ["SHOP"] = str(folder)
    words = ["--log", str(folder / "log.db"), *TOOLS, str(script)]
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        codes = [run([name, *words]) for name in ("capture", "rerun")]
    assert codes == [0, 0]
    # A fork has none of the threads that this one's event loop has started.
    asyncio.set_event_loop_policy(None)
    del sys.modules["shop"]
    gc.freeze()


@pytest.mark.parametrize("agent", KINDS)
def test_an_agent_that_is_killed_and_resumed_ends_as_if_it_had_not_been(agent, tmp_path):
    processes.in_a_new_interpreter(survive, agent, tmp_path)
