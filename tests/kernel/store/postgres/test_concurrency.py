import random
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain

import pytest

import kernel
import projections
from kernel.journal.stream import Stream
from kernel.log import journal_of
from tests import processes


class RolledBack(Exception):
    pass


@pytest.fixture
def log(postgres_url):
    with kernel.open(postgres_url) as opened:
        yield opened


@contextmanager
def held_open(chat, *events):
    """An append whose rows have their positions, and which commits or not when the block ends."""
    stream = Stream(journal_of(chat.log), chat.id)
    with stream.store.exclusive(chat.id):
        assert stream.append(*events, head=stream.head())
        yield


def texts(records):
    return [record.event.text for record in records]


def test_a_follower_sees_each_of_20000_events_once_and_in_order(log):
    def write(number):
        chance, chat = random.Random(number), log.session(f"s{number}")
        chat.reply("0")
        written = 1
        while written < 2500:
            size = min(chance.choice([1, 1, 1, 30]), 2500 - written)
            batch = [kernel.Reply(str(written + offset)) for offset in range(size)]
            if (luck := chance.random()) < 0.05:
                with suppress(RolledBack), held_open(chat, kernel.Reply("never")):
                    time.sleep(0.02 * chance.random())
                    raise RolledBack
            if luck > 0.95:
                with held_open(chat, *batch):
                    time.sleep(0.05 * chance.random())
            else:
                chat.append(*batch)
            written += size

    def write_all():
        statuses = processes.together(8, write)
        log.session("end").reply(str(statuses))

    writers = processes.start(write_all)
    seen = defaultdict(list)
    for record in log.follow():
        seen[record.session].append(record.event.text)
        if record.session == "end":
            break
    assert processes.wait(writers) == 0
    assert seen.pop("end") == [str([0] * 8)]
    assert seen == {f"s{number}": [str(n) for n in range(2500)] for number in range(8)}
    assert record.position > 20_001


def test_an_open_append_holds_back_readers_and_its_own_session_only(log, postgres_url):
    slow = log.session("slow")
    slow.user("first")
    with kernel.open(postgres_url, timeout=0.05) as hasty, ThreadPoolExecutor(1) as pool:
        same, other = hasty.session("slow"), hasty.session("other")
        same.user("second")
        with held_open(slow, kernel.Reply("slow")):
            other.user("quick")
            reading = pool.submit(lambda: texts(log.read()))
            with pytest.raises(kernel.LockTimeout):
                same.reply("from a cached head")
            other.user("quick, while a reader waits")
            assert not reading.done()
        assert reading.result()[:4] == ["first", "second", "slow", "quick"]


def test_a_reader_gives_up_on_an_append_that_never_ends(log, postgres_url):
    log.session("slow").user("first")
    with (
        kernel.open(postgres_url, timeout=0) as hasty,
        held_open(log.session("slow"), kernel.Reply("slow")),
    ):
        hasty.session("other").user("quick")
        with pytest.raises(kernel.LockTimeout, match="has been open"):
            list(hasty.read())


def test_the_applications_long_transaction_holds_no_report_back(log, postgres):
    chat = log.session("chat")
    with postgres.connect() as application, application.transaction(force_rollback=True):
        application.execute("CREATE TABLE orders AS SELECT 1 AS id")
        chat.user("one")
        with suppress(RolledBack), held_open(chat, kernel.Reply("never")):
            raise RolledBack
        chat.user("two")
        assert projections.runs(log).total == 2


def test_an_inner_transaction_can_fail_alone(log):
    chat, other = log.session("chat"), log.session("other")
    for _ in range(4):
        chat.user("before")
    other.user("before")
    with held_open(chat, kernel.Reply("outer")):
        with suppress(RolledBack), held_open(other, kernel.Reply("never")):
            raise RolledBack
        other.reply("inner")
    chat.reply("after")
    chat.reply("from a cached head")
    assert texts(log.read())[5:] == ["outer", "inner", "after", "from a cached head"]


def test_more_threads_than_connections_take_turns(log):
    def write(number):
        chat = log.session(f"s{number}")
        return [chat.user("hi").seq for _ in range(3)]

    with ThreadPoolExecutor(25) as pool:
        assert list(pool.map(write, range(25))) == [[1, 2, 3]] * 25


def test_a_strict_default_isolation_changes_nothing(postgres_url):
    strict = "&options=-c%20default_transaction_isolation%3Dserializable"

    def write(_):
        chat = log.session("chat")
        return [chat.reply("hi").seq for _ in range(20)]

    with kernel.open(postgres_url + strict) as log, ThreadPoolExecutor(4) as pool:
        assert sorted(chain(*pool.map(write, range(4)))) == list(range(1, 81))


def test_a_fork_leaves_another_threads_transaction_alone(log):
    chat, inside, forked = log.session("chat"), threading.Event(), threading.Event()
    chat.user("first")

    def slowly():
        with held_open(chat, kernel.Reply("parent")):
            inside.set()
            forked.wait()

    def child():
        log.session("child").user("hi")
        log.close()

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(slowly)
        inside.wait()
        status = processes.wait(processes.start(child))
        forked.set()
        writing.result()
    assert (status, texts(log.read())) == (0, ["first", "parent", "hi"])


def test_a_mark_lasts_as_long_as_its_worker(log, tmp_path):
    def work():
        with journal_of(log).store.mark("chat", 2):
            processes.note(tmp_path / "marked", "yes")
            time.sleep(60)

    def free(seq):
        with journal_of(log).store.mark("chat", seq) as mine:
            return mine

    worker = processes.start(work)
    processes.until(lambda: processes.noted(tmp_path / "marked"))
    while_alive = free(2), free(3)
    processes.kill(worker)
    assert while_alive == (False, True)
    processes.until(lambda: free(2))


def test_marks_hold_back_no_erasure(postgres_url):
    with (
        kernel.open(postgres_url, timeout=2) as log,
        journal_of(log).store.mark("chat", 2) as mine,
    ):
        log.session("other").user("hi")
        assert mine and log.erase(session="other").events == 1
