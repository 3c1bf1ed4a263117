import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

import kernel
from kernel.log import journal_of
from tests import processes

WORKER = """
import sys, kernel
from kernel.log import journal_of
with journal_of(kernel.open(sys.argv[1])).store.mark("chat", 0, sys.argv[2] == "True") as got:
    print(got, flush=True)
    sys.stdin.read()
"""


def mark(log, shared=False, seq=0):
    return journal_of(log).store.mark("chat", seq, shared=shared)


def free(log, seq=0):
    """Whether the mark can be had shared, and whether alone."""
    with mark(log, True, seq) as shared:
        pass
    with mark(log, False, seq) as alone:
        return shared, alone


@contextmanager
def worker(target, shared):
    """Another process, which asks for the mark and is killed at the end. Gives its answer."""
    command = [sys.executable, "-c", WORKER, target, str(shared)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield {b"True": True, b"False": False}[process.stdout.readline().strip()]
        finally:
            process.kill()


@pytest.mark.parametrize("shared", [True, False])
def test_only_shared_holders_admit_each_other(log, target, shared):
    with kernel.open(target) as other, kernel.open(":memory:") as memory:
        for holder, asker in ((log, log), (log, other), (memory, memory)):
            with mark(holder, shared) as got:
                assert (got, free(asker), free(asker, 1)) == (True, (shared, False), (True, True))
            assert free(asker) == (True, True)


@pytest.mark.parametrize("shared", [True, False])
def test_a_mark_holds_between_processes_and_dies_with_its_worker(log, target, shared):
    with worker(target, shared) as got:
        assert (got, free(log), free(log, 1)) == (True, (shared, False), (True, True))
    processes.until(lambda: free(log) == (True, True))


def test_a_shared_mark_outlasts_other_holders_and_their_logs(log, target):
    with mark(log, True):
        with kernel.open(target) as other, mark(other, True), mark(log, True), mark(other, seq=1):
            pass
        with worker(target, False) as got:
            assert not got


def test_one_who_was_refused_holds_nothing(log, target):
    with ExitStack() as refused:
        with kernel.open(target) as other, mark(other):
            assert not refused.enter_context(mark(log, True))
        assert free(log) == (True, True)


def test_many_marks_are_held_at_once_and_left_on_another_thread(target):
    with kernel.open(target, timeout=2) as log, kernel.open(target) as other:
        marks = [mark(log, True, number % 30) for number in range(60)]
        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(lambda each: each.__enter__(), marks))
        log.session("chat").user("There is still a connection for this.")
        assert {free(other, seq) for seq in range(30)} == {(True, False)}
        for each in marks:
            each.__exit__(None, None, None)
        assert {free(other, seq) for seq in range(30)} == {(True, True)}


@pytest.mark.posix("os.fork")
@pytest.mark.parametrize("shared", [True, False])
def test_a_forked_child_neither_has_nor_releases_its_parents_mark(log, shared):
    def child():
        held.close()
        assert free(log) == (shared, False)

    def after_the_parent():
        processes.until(lambda: free(log) == (True, True), 10)

    with ExitStack() as held:
        held.enter_context(mark(log, shared))
        assert [processes.wait(processes.start(child)) for _ in range(2)] == [0, 0]
        waiting = processes.start(after_the_parent)
    assert processes.wait(waiting) == 0
