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


@pytest.fixture
def orders(tmp_path, monkeypatch, cli):
    """Two fixtures of the order desk in a folder, and no log."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with kernel.open("gone.db") as log:
        for id, order in ("Kim/1", 7), ("lee", 12), ("park", 7):
            with log.session(id, user="other" if id == "park" else "kept").capture():
                order_agent.ask(f"Where is order {order}?")
    printed = cli("export", "--to", "fixture", "--user", "kept", "-o", "fx", "--log", "gone.db")
    assert printed.out == "Wrote 2 sessions to fx.\n"
    return lambda *more: cli("rerun", "examples.order_agent:again", *more)


def texts():
    return [file.read_text("utf-8") for file in sorted(Path("fx").iterdir())]


def test_a_new_prompt_is_red_then_updated_then_green(orders, monkeypatch):
    assert orders("--recording", "fx").out == "Reran 2 recordings: 2 the same.\n"
    mixed = ["--recording", "fx/lee.jsonl", "--recording", "park", "--log", "gone.db", "--json"]
    assert orders(*mixed).json["same"] == 2
    monkeypatch.setattr(order_agent, "PROMPT", "Be brief.")
    red = orders("--recording", "fx")
    assert red.code == 1 and "2×" in red.out and str(Path("fx/lee.jsonl")) in red.out
    printed = orders("--recording", "fx", "--update")
    assert (printed.code, printed.out) == (0, "Reran 2 recordings: 0 the same, 2 updated.\n")
    assert orders("--recording", "fx").code == 0


def test_an_update_leaves_a_fixture_with_another_result(orders, monkeypatch):
    monkeypatch.setattr(order_agent, "PROMPT", "Be brief.")
    monkeypatch.setitem(order_agent.ORDERS, "12", "lost")
    kim, lee = texts()
    printed = orders("--recording", "fx", "--update", "--live-tool", "find_order", "--json")
    assert (printed.code, printed.json["groups"][0]["field"]) == (1, "tool_result")
    assert (texts()[0] == kim, texts()[1] == lee) == (False, True)


def test_live_tells_what_changed_in_all_and_can_store_it(orders, monkeypatch):
    monkeypatch.setitem(order_agent.ORDERS, "12", "lost")
    live, before = ["--recording", "fx", "--live", "--live-tool", "find_order"], texts()
    printed = orders(*live)
    assert (printed.code, texts()) == (1, before)
    assert printed.out.splitlines()[-6:] == [
        "calls: 2 -> 2",
        "errors: 0 -> 0",
        "answers: 1 of 2 differ",
        "- It is packed.",
        "+ It is lost.",
        "tokens: 0 -> 0",
    ]
    assert orders(*live, "--update").code == 0
    assert texts()[0] == before[0] and "It is lost." in texts()[1]
    assert orders("--recording", "fx").code == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--update", "--log", "gone.db"], "never the log"),
        (["--recording", "fx", "--user", "kim"], "filters choose sessions"),
        (["--recording", "fx", "--run", "1"], "name the session or file"),
        (["--recording", "missing.jsonl"], "Cannot read the fixture"),
        (["--recording", "fx/none"], "neither a file"),
    ],
)
def test_a_wrong_recording_is_named(orders, arguments, words):
    printed = orders(*arguments)
    assert printed.code and words in printed.err


def test_many_fixtures_need_a_folder(orders, cli):
    for more in ([], ["-o", "all.jsonl"]):
        printed = cli("export", "--to", "fixture", "--log", "gone.db", *more)
        assert printed.code == 2 and "name a folder" in printed.err
