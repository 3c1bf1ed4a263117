import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, suppress

import pytest

from cli import output
from cli.main import run
from tests.kernel.upkeep.samples import varied

pytestmark = pytest.mark.posix("a pseudo-terminal")

STAGES = {
    "verify": ["Checking the database", "Reading the log", "Checking the chains"],
    "backup copy.db": ["Copying", "Checking the chains"],
    "restore monday.db": ["Copying", "Looking for later calls"],
    "erase --user kim --yes": ["Finding what to erase", "Erasing", "Clearing the traces"],
    "copy {log} copy.db": ["Checking the chains", "Copying"],
    "runs": ["Reading the log for reports"],
    "search refund": ["Reading the log for search"],
}


class AtOnce:
    """In place of the timer that shows a bar, so that every stage counts as a long one."""

    def __init__(self, seconds, function):
        self.start = function

    def cancel(self):
        pass

    join = cancel


@pytest.fixture(autouse=True)
def log_here(path, tmp_path, monkeypatch):
    varied(path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERNEL_LOG", str(path))
    monkeypatch.setenv("TERM", "xterm")
    assert run(["backup", "monday.db"]) == 0


def on_a_terminal(command):
    """What the command writes to a terminal that is its stderr."""

    def read():
        shown = b""
        with suppress(OSError):
            while part := os.read(screen, 65536):
                shown += part
        return shown.decode()

    screen, terminal = os.openpty()
    with ThreadPoolExecutor(1) as pool:
        shown = pool.submit(read)
        with open(terminal, "w", encoding="utf-8") as stderr, redirect_stderr(stderr):
            assert run(command) == 0
            assert sys.stderr is stderr
    os.close(screen)
    return shown.result()


@pytest.mark.parametrize("command", STAGES)
def test_long_work_shows_on_a_terminal_and_not_in_the_answer(command, path, capsys, monkeypatch):
    monkeypatch.setattr(output, "Timer", AtOnce)
    capsys.readouterr()
    shown = on_a_terminal([*(word.format(log=path) for word in command.split()), "--json"])
    assert [stage for stage in STAGES[command] if stage not in shown] == []
    assert "100%" in shown
    printed = capsys.readouterr().out
    assert printed[0] in "[{" and "\x1b" not in printed


def test_short_work_shows_nothing(monkeypatch):
    monkeypatch.setattr(output, "_SECONDS_BEFORE_A_BAR", 600)
    assert on_a_terminal(["verify"]) == ""


def test_a_pipe_gets_no_bar_even_if_colour_is_forced(cli, monkeypatch):
    monkeypatch.setattr(output, "Timer", AtOnce)
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert cli("verify").err == ""
