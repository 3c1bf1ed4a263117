import json
import os
import re
import shlex
import subprocess
import sys

import pytest
from rich.cells import cell_len

import kernel
from kernel import Failure, Reply, ToolCall, ToolResult, ToolStarted, UserTurn
from kernel.events import Child


@pytest.fixture
def shop(path, monkeypatch):
    monkeypatch.setenv("KERNEL_LOG", str(path))
    with kernel.open(path) as log:
        log.session("other").user("elsewhere")
        chat = log.session("support-42", user="kim")
        chat.append(
            UserTurn("4471 재고 있어?", {"prompt": "v7"}),
            Reply("", model="m-1", usage=kernel.Usage(1200, 30)),
            ToolCall("check", {"item": "4471"}),
            ToolCall("price", {}),
            ToolResult(error="Timeout: slow", traceback="File x.py", call=4, duration=5),
            ToolResult({"left": 3}, call=3, duration=0.012),
            Reply("3개 남았습니다."),
            UserTurn("Refund it"),
            ToolCall("refund", {"order": "B"}),
            ToolStarted(9, "key-1"),
            Failure("KeyboardInterrupt"),
            at="2026-03-01T09:00",
        )
        yield chat


def test_the_latest_session_is_drawn_with_each_call_beside_its_result(cli, shop):
    assert cli("replay").out == (
        "support-42  user kim\n"
        "\n"
        "Run 1  completed  2026-03-01 09:00:00 UTC · m-1 · 1,200 in, 30 out · prompt=v7\n"
        "  1  user       4471 재고 있어?\n"
        '  3  call       check(item="4471")\n'
        '  6  ✓ result   {"left": 3}  (12 ms)\n'
        "  4  call       price()\n"
        "  5  ✗ error    Timeout: slow  (5.0 s)\n"
        "  7  assistant  3개 남았습니다.\n"
        "\n"
        "Run 2  failed  2026-03-01 09:00:00 UTC\n"
        "  8  user       Refund it\n"
        '  9  call       refund(order="B")\n'
        "     ? unknown  no result: it may have run\n"
        " 11  ✗ failure  KeyboardInterrupt\n"
    )


def test_part_of_a_session_can_be_chosen_and_given_as_json(cli, shop):
    assert [line["seq"] for line in cli("replay", "--run", 2, "--json").lines] == [8, 9, 10, 11]
    (line,) = cli("replay", "--upto", 1, "--json").lines
    assert (line["event"]["type"], line["at"]) == ("user", "2026-03-01T09:00:00Z")
    assert len(cli("replay", "--run", 1, "--to", "anthropic").json["messages"]) == 4
    assert cli("replay", "--all", "--json").json["events"] == 12


def test_long_output_is_folded_unless_asked(cli, shop):
    shop.call(lambda: "row\n" * 500 + "the end")
    folded, full = cli("replay").out, cli("replay", "--full").out
    assert "more characters (--full)" in folded
    assert [(text in folded, text in full) for text in ("the end", "x.py")] == [(False, True)] * 2


def test_undone_runs_and_late_results_stay_visible(cli, shop):
    shop.settle(9, output="paid")
    shop.append(ToolResult("paid twice?", call=9, late=True))
    shop.undo()
    out = cli("replay").out
    assert "Run 2  undone" in out
    assert "late       not given to the model: paid twice?" in out


@pytest.mark.parametrize("command", [["replay"], ["tail"], ["replay", "--json"]])
def test_stored_text_takes_no_effect(cli, shop, command):
    shop.user("\x1b[2J [bold]x[/bold] \x9b\u202e \udce9")
    out = cli(*command).out
    assert "[bold]x[/bold]" in out
    assert not set(out) & set("\x1b\x9b\u202e")


def test_a_terminal_gets_colour_and_korean_that_fits(cli, shop, monkeypatch):
    from rich.text import Text

    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "60")
    shop.user("아주 긴 질문입니다 " * 12)
    out = cli("replay", "--run", 3).out
    wrapped = [line for line in Text.from_ansi(out).plain.splitlines() if "질문" in line]
    assert "\x1b[" in out
    assert len(wrapped) > 3
    assert all(cell_len(line) <= 60 and line[15] == " " != line[16] for line in wrapped)


@pytest.mark.parametrize(
    ("arguments", "code", "says"),
    [
        (["replay", "suport-42"], 1, "Did you mean support-42?"),
        (["replay", "--run", 9], 1, "no run 9"),
        (["replay", "--to", "klingon"], 2, "openai-responses"),
        (["replay", "x", "--all"], 2, "takes no session"),
        (["settle", "support-42", 9], 2, "one of"),
        (["settle", "support-42", 3, "--allow"], 1, "not an open call"),
        (["runs", "--since", "soon"], 2, "not a time"),
        (["nothing"], 2, "No such command"),
    ],
)
def test_an_error_is_one_line(cli, shop, arguments, code, says):
    printed = cli(*arguments)
    assert (printed.code, printed.out, printed.err.count("\n")) == (code, "", 1)
    assert says in printed.err


@pytest.mark.parametrize("command", ["replay", "tail", "sessions", "runs", "failures", "pending"])
def test_reading_never_creates_a_log(cli, path, command):
    printed = cli(command, "--log", path)
    assert (printed.code, "no log at" in printed.err, path.parent.exists()) == (1, True, False)


def test_tail_shows_the_last_events_and_follows(cli, shop):
    assert [line["seq"] for line in cli("tail", "-n", 2, "--json").lines] == [10, 11]
    assert "elsewhere" in cli("tail", "other").out
    command = [sys.executable, "-c", "from cli.main import main; main()", "tail", "-fn1", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as follower:
        try:
            assert json.loads(follower.stdout.readline())["seq"] == 11
            shop.user("new")
            assert json.loads(follower.stdout.readline())["event"]["text"] == "new"
        finally:
            follower.kill()


def test_a_person_finds_settles_and_forks(cli, shop):
    assert [(c["seq"], c["uncertain"]) for c in cli("pending", "--json").json] == [(9, True)]
    assert 'may have run  key-1            refund(order="B")' in cli("pending").out
    assert cli("settle", "support-42", 9, "--output", "it was paid").code == 0
    assert cli("pending", "support-42", "--json").json == []
    assert cli("fork", "support-42", "--upto", 7, "--id", "retry", "--json").json["upto"] == 7
    assert "Refund it" not in cli("replay", "retry").out


def test_what_follows_an_undo_is_shown_under_the_run_that_goes_on(cli, path):
    with kernel.open(path) as log:
        chat = log.session()
        chat.user("first")
        chat.user("second")
        chat.undo()
        chat.reply("to the first")
    undone, continued = cli("replay", "--log", path).out.split("Run 1  continued")
    assert "took back" in undone
    assert "to the first" in continued


@pytest.mark.posix("preexec_fn, to close it")
def test_a_closed_output_is_one_line_of_error():
    command = [sys.executable, "-c", "from kernel_cli.main import main; main()", "tail"]
    done = subprocess.run(command, preexec_fn=lambda: os.close(1), stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr.count(b"\n")) == (1, 1)


def test_the_command_that_pending_offers_settles_the_call_only_once_it_is_completed(cli, path):
    with kernel.open(path) as log:
        log.session("-주문").append(kernel.UserTurn("Go."), kernel.ToolCall("pay", {}))
    offered = cli("pending", "--log", path).out.splitlines()[-2]
    assert cli(*shlex.split(offered)[1:]).code == 2
    assert cli("settle", "--deny", *shlex.split(offered)[2:]).code == 0
    assert cli("pending", "--log", path, "--json").json == []


def test_what_came_later_is_drawn_under_its_call_or_in_its_run(cli, shop):
    shop.append(UserTurn("Again"), ToolCall("refund", {"note": "one\ntwo"}))
    shop.append(ToolResult("paid", call=13, repeats=kernel.events.CallRef(shop.id, 9)))
    shop.settle(9, output="paid")
    shop.append(Child("pricer", "agent", run=1, call=4), Child("stray", "agent", run=2))
    for options in [], ["--run", 1]:
        assert re.search(r"price\(\)\n +16  child .*pricer\n +5  ✗", cli("replay", *options).out)
    second, third = (cli("replay", "--run", run).out for run in (2, 3))
    assert re.search(r"15  ✓ result +paid  \(came during run 3\)\n.*\n +17  child .*stray", second)
    assert "paid  (not run again: the result of call 9)" in third and "child" not in third
    assert re.search(r'note="""\n +one\n +two\n +"""', third)
    assert "1,200 in, 30 out · prompt=v7 · only a part" in cli("replay", "--from", 5).out


def test_a_call_is_running_and_then_allowed_but_not_uncertain(cli, shop):
    shop.user("Look")
    out = shop.call(lambda: cli("replay", "--run", 3).out + cli("pending", shop.id).out)
    assert "… open     running" in out and "may have run" not in out.partition("session ")[0]
    shop.settle(9, allow=True)
    assert "allowed: it runs when" in cli("replay", "--run", 2).out


def test_a_result_that_came_during_a_later_run_is_masked_under_its_call(cli, shop):
    key = "sk-proj-" + "a1B2c3D4" * 5
    shop.append(UserTurn("Well?"), ToolResult(f"refunded with {key}", call=9))
    assert "refunded with [REDACTED]" in cli("replay", "--run", 2).out
    assert key in cli("replay", "--run", 2, "--secrets").out
