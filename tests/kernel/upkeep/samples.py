"""A log with a bit of everything, and ways to damage it from outside."""

import os
import sqlite3
import subprocess
import sys
import warnings
from contextlib import closing, contextmanager
from pathlib import Path

import kernel
from kernel import Custom, Summary, ToolCall, ToolResult

PAGE = 4096


def converse(chat, runs, text="question"):
    for number in range(runs):
        chat.append(kernel.UserTurn(f"{text} {number}"), key=f"{text}-{number}")
        _, call = chat.append(
            kernel.Reply(""), ToolCall("look_up", {"about": f"{text} {number}"}, f"c{number}")
        )
        chat.append(ToolResult({"found": f"{text} " * 12}, call=call.seq))
        chat.reply(f"answer to {text} {number}")


def varied(path, runs=4):
    with kernel.open(path, durability="normal") as log:
        kim, lee = log.session("kim-1", user="kim"), log.session("lee-1", user="lee")
        kim.system("Be brief.")
        for number in range(runs):
            converse(kim, 1, f"환불 {number}")
            converse(lee, 1, f"stock {number}")
        kim.note("Kim prefers mail.", scope="user")
        kim.append(Summary("So far: refunds.", upto=6), Custom("long", "x" * 6000))
        converse(kim.fork(11, "branch"), 1, "instead")
        lee.undo()
        log.erase(session="lee-1", seq=1)
        return list(log.read())


@contextmanager
def outside(path):
    """The file as someone who takes the guards off, and puts them back, would have it."""
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        guards = connection.execute("SELECT name, sql FROM sqlite_master WHERE type = 'trigger'")
        guards = guards.fetchall()
        for name, _ in guards:
            connection.execute(f"DROP TRIGGER {name}")
        yield connection
        for _, sql in guards:
            connection.execute(sql)


def tamper(path, script):
    with outside(path) as connection:
        connection.executescript(script)


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


@contextmanager
def heard():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", kernel.DamageWarning)
        yield caught


def holding(folder, marker):
    """The files that hold `marker`. Read by a child, so that this process keeps its locks."""
    if os.name != "posix":
        # There a lock outlasts other handles, and bars them from the files that hold only locks.
        files = [f for f in Path(folder).rglob("*") if f.is_file()]
        files = [f for f in files if not f.name.endswith(("-shm", "-live", "-calls"))]
        return [str(f) for f in files if marker.encode().lower() in f.read_bytes().lower()]
    found = subprocess.run(["grep", "-rlaiF", marker, folder], capture_output=True, text=True)
    assert found.returncode in (0, 1), found.stderr
    return found.stdout.split()


def found_in(folder, pattern):
    """Every match in any byte of the files that hold more than locks. Read by a child, too."""
    code = (
        "import pathlib, re, sys\n"
        "for f in pathlib.Path(sys.argv[1]).iterdir():\n"
        "    if not f.name.endswith(('-shm', '-live', '-calls', '-lock')):\n"
        "        print(*set(re.findall(sys.argv[2], f.read_bytes().decode('latin-1'))))"
    )
    command = [sys.executable, "-IS", "-c", code, folder, pattern]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def is_private(path):
    """Windows has no such modes, and nothing is promised there."""
    return os.name != "posix" or path.stat().st_mode & 0o7777 == (0o700 if path.is_dir() else 0o600)
