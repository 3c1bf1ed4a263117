"""Real processes for tests, forked so that each starts at once."""

import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path


def start(work, *arguments):
    pid = os.fork()
    if pid:
        return pid
    try:
        work(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def wait(pid):
    """Its exit status, or minus the signal that ended it."""
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def in_a_new_interpreter(function, *paths):
    """Forking the test runner, with every SDK loaded, is too slow to do hundreds of times."""
    code = (
        "import pathlib, runpy, sys; "
        "runpy.run_path(sys.argv[1])[sys.argv[2]](*map(pathlib.Path, sys.argv[3:]))"
    )
    command = [sys.executable, "-c", code, function.__code__.co_filename, function.__name__, *paths]
    assert subprocess.run(command, cwd=Path(__file__).parents[1]).returncode == 0


def kill(pid=None):
    os.kill(pid or os.getpid(), signal.SIGKILL)
    return wait(pid)


def together(count, work):
    """Run `work(number)` in that many processes, released at one moment. Gives their statuses."""
    gate, opener = os.pipe()

    def after_gate(number):
        os.close(opener)
        os.read(gate, 1)
        work(number)

    pids = [start(after_gate, number) for number in range(count)]
    os.close(opener)
    os.close(gate)
    return [wait(pid) for pid in pids]


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)


def note(path, line):
    """A side effect that outlives the process."""
    with open(path, "a") as file:
        file.write(f"{line}\n")


def noted(path):
    return path.read_text().splitlines() if path.exists() else []
