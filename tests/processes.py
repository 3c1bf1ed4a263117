"""Real processes for tests: forked so that each starts at once, and spawned on Windows.

A spawned one inherits nothing, so a test whose work holds an open log is skipped there.
"""

import multiprocessing
import os
import pickle
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pytest

FORKS = hasattr(os, "fork")
KILLED = -9
"""What `wait` gives for a process that `kill` ended."""

_spawning = multiprocessing.get_context("spawn")
_spawned = {}


def start(work, *arguments):
    if not FORKS:
        return _spawn(lambda: work(*arguments))
    return os.fork() or _run(work, *arguments)


def _run(work, *arguments):
    try:
        work(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _spawn(work, gate=None):
    import cloudpickle

    try:
        pickled = cloudpickle.dumps(work)
    except (TypeError, pickle.PicklingError):
        pytest.skip("needs os.fork: the child process uses what its parent has open")
    process = _spawning.Process(target=_run, args=(_unpickle, pickled, gate), daemon=True)
    process.start()
    _spawned[process.pid] = process
    return process.pid


def _unpickle(pickled, gate):
    work = pickle.loads(pickled)
    if gate:
        gate.wait(60)
    work()


def wait(pid):
    """Its exit status, or minus the signal that ended it."""
    if FORKS:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    (process := _spawned.pop(pid)).join()
    return KILLED if process.exitcode == -KILLED else process.exitcode


def in_a_new_interpreter(function, *paths):
    """Forking the test runner, with every SDK loaded, is too slow to do hundreds of times."""
    code = (
        "import pathlib, runpy, sys; "
        "runpy.run_path(sys.argv[1])[sys.argv[2]](*map(pathlib.Path, sys.argv[3:]))"
    )
    command = [sys.executable, "-c", code, function.__code__.co_filename, function.__name__, *paths]
    assert subprocess.run(command, cwd=Path(__file__).parents[1]).returncode == 0


def kill(pid=None):
    os.kill(pid or os.getpid(), -KILLED)
    return wait(pid)


def together(count, work):
    """Run `work(number)` in that many processes, released at one moment. Gives their statuses."""
    if not FORKS:
        gate = _spawning.Barrier(count)
        pids = [_spawn(lambda n=number: work(n), gate) for number in range(count)]
        return [wait(pid) for pid in pids]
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
    with open(path, "a", encoding="utf-8") as file:
        file.write(f"{line}\n")


def noted(path):
    return path.read_text("utf-8").splitlines() if path.exists() else []
