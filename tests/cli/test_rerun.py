import shlex
import sys
from pathlib import Path

import pytest

import kernel
from examples import order_agent, stock_agent

AGENT = "examples.stock_agent:again"


@pytest.fixture
def stock(path, monkeypatch):
    monkeypatch.setenv("KERNEL_LOG", str(path))
    monkeypatch.chdir(Path(__file__).parents[2])
    monkeypatch.setattr(sys, "path", list(sys.path))
    with kernel.open() as log:
        for id, question in ("a", "Any 4471?"), ("b", "Any 5820?"), ("c", "Hello"):
            stock_agent.answer(log.session(id, user=id), [question], stock_agent.scripted_model)


def shouting(rerun):
    stock_agent.answer(rerun.chat, [t.replace("Any", "ANY") for t in rerun.inputs], rerun.model)


async def broken(rerun):
    raise ValueError("oops")


def test_an_unchanged_agent_is_the_same(stock, cli):
    printed = cli("rerun", AGENT, "--json")
    assert (printed.code, printed.json) == (0, {"total": 3, "same": 3, "groups": []})
    assert cli("rerun", AGENT, "--user", "a").out == "Reran 1 recording: 1 the same.\n"
    assert cli("rerun", AGENT, "b", "--run", "1", "--json").json["same"] == 1
    assert "No recording" in cli("rerun", AGENT, "--until", "2001-01-01").out


def test_recordings_are_grouped_by_first_difference(stock, cli, monkeypatch):
    monkeypatch.setattr(stock_agent, "shouting", shouting, raising=False)
    monkeypatch.setattr(stock_agent, "broken", broken, raising=False)
    printed = cli("rerun", "examples.stock_agent:shouting", "--since", "7d")
    assert (printed.code, printed.out.splitlines()) == (
        1,
        [
            "Reran 3 recordings: 1 the same, 2 diverged.",
            "",
            '2×  Diverged at event 3 of session "a": a user message differs.',
            "    - Any 4471?",
            "    + ANY 4471?",
            "    also in b",
        ],
    )
    assert cli("rerun", "examples.stock_agent:shouting", "--ignore", "(?i)any").code == 0
    (group,) = cli("rerun", "examples.stock_agent:broken", "--json").json["groups"]
    assert (group["field"], group["count"], group["diff"]) == ("exception", 3, "+ ValueError: oops")


def test_a_live_tool_that_no_recording_calls_is_named(stock, cli):
    printed = cli("rerun", AGENT, "--live-tool", "check_stock", "--live-tool", "chek", "--json")
    assert (printed.code, printed.json["same"]) == (0, 3)
    assert "'chek'" in printed.err and "'check_stock'" not in printed.err
    assert "'check_stock'" in cli("rerun", AGENT, "c", "--live-tool", "check_stock").err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["agent"], "not MODULE:FUNCTION"),
        (["no_such_module:f"], "cannot be imported"),
        (["examples.stock_agent:nothing"], "has no function"),
        ([AGENT, "--run", "1"], "name the session"),
    ],
)
def test_a_wrong_argument_is_named(stock, cli, arguments, words):
    printed = cli("rerun", *arguments)
    assert printed.code == 2 and words in printed.err


def test_a_failure_becomes_a_red_test_and_then_a_green_one(tmp_path, monkeypatch, cli, capsys):
    monkeypatch.chdir(tmp_path)
    order_agent.main()
    (hint,) = [line for line in cli("failures").out.splitlines() if "--to fixture" in line]
    assert cli(*shlex.split(hint)[1:]).code == 0
    with pytest.raises(AssertionError, match="KeyError"):
        order_agent.check_the_fix("fixture.jsonl")
    monkeypatch.setenv("FIXED", "1")
    order_agent.check_the_fix("fixture.jsonl")
    assert "- I cannot find it.\n+ It is packed." in capsys.readouterr().out
