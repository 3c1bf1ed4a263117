import os
import random
import shutil
import signal
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

import kernel
from kernel import Custom
from kernel.log import journal_of
from kernel.store.disk import holding
from kernel.store.sqlite.database import has_wal_reset_bug
from tests import processes


def snapshot(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_log_is_found_by_argument_then_variable_then_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kernel.open().close()
    monkeypatch.setenv("KERNEL_LOG", "variable.db")
    kernel.open().close()
    kernel.open("sqlite:///url.db").close()
    kernel.open(odd := "한글 ?#%.db" if os.name == "posix" else "한글 #%.db").close()
    found = {file.relative_to(tmp_path).as_posix() for file in tmp_path.rglob("*.db")}
    assert found == {"agent_data/log.db", "variable.db", "url.db", odd}


@pytest.mark.posix("file modes")
def test_what_we_create_is_private(tmp_path):
    with kernel.open(tmp_path / "a" / "b" / "log.db") as log:
        log.session().user("hi")
        with journal_of(log).store.derived().writing() as derived:
            derived.exec_driver_sql("CREATE TABLE t (a)")
        assert {place.stat().st_mode & 0o077 for place in tmp_path.rglob("*")} == {0}


@pytest.mark.parametrize(("durability", "synchronous"), [("full", 2), ("normal", 1)])
def test_commits_are_synced_as_asked_and_claims_always(path, durability, synchronous):
    with kernel.open(path, durability=durability) as log:
        with journal_of(log).store.locked() as writer:
            assert writer.execute("PRAGMA journal_mode").fetchone() == ("wal",)
        statements = []
        writer.set_trace_callback(statements.append)
        log.session().call(lambda: statements.append("the tool runs"))
        before_tool = statements[: statements.index("the tool runs")]
        assert ("PRAGMA synchronous=FULL" in before_tool) == (durability == "normal")
        assert writer.execute("PRAGMA synchronous").fetchone() == (synchronous,)


def test_the_wal_stays_short_until_large_batches_come(path):
    with kernel.open(path) as log:
        chat, wal = log.session(), Path(f"{path}-wal")
        for _ in range(250):
            chat.user("word " * 2000)
        assert wal.stat().st_size < 2_500_000 < path.stat().st_size + wal.stat().st_size
        for _ in range(5):
            chat.append(*[kernel.Reply("word " * 2000)] * 100)
        assert wal.stat().st_size > 5_000_000


@pytest.mark.parametrize(
    "sql",
    [
        "REPLACE INTO events SELECT * FROM events",
        "REPLACE INTO events (position, session, seq, run, at, tag, version, hash, crc) "
        "VALUES (1, 'other', 1, 0, '', '', 1, '', 0)",
        "REPLACE INTO events (session, seq, key, run, at, tag, version, hash, crc) "
        "VALUES ('default', 2, 'k', 0, '', '', 1, '', 0)",
    ],
)
def test_replace_is_refused(path, sql):
    with kernel.open(path) as log:
        log.session().append(Custom("kept"), key="k")
    with closing(sqlite3.connect(path)) as raw, pytest.raises(sqlite3.Error, match="append-only"):
        raw.execute(sql)


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("kind", ["text", "database", "wal database", "newer"])
def test_a_file_that_is_not_ours_or_is_newer_is_refused_untouched(tmp_path, kind, read_only):
    path = tmp_path / "file"
    if kind == "text":
        path.write_text('[{"role": "user", "content": "hi"}]' * 50)
    else:
        if kind == "newer":
            kernel.open(path).close()
        with closing(sqlite3.connect(path)) as raw:
            raw.execute("PRAGMA journal_mode=" + ("DELETE" if kind == "database" else "WAL"))
            raw.executescript("CREATE TABLE theirs (a); PRAGMA user_version=2")
    before = snapshot(tmp_path)
    with pytest.raises(kernel.UnsupportedLog, match="Upgrade" if kind == "newer" else "not a"):
        kernel.open(path, read_only=read_only)
    assert path.read_bytes() == before["file"]
    assert kind == "newer" or snapshot(tmp_path) == before


def test_an_empty_file_becomes_a_log(tmp_path):
    (tmp_path / "log.db").touch()
    with kernel.open(tmp_path / "log.db") as log:
        assert log.session().user("hi").seq == 1


@pytest.mark.parametrize("holder", ["sqlite", "kernel"])
def test_a_lock_held_too_long_is_named_and_the_log_goes_on(path, holder):
    with kernel.open(path, timeout=0.05) as log, closing(sqlite3.connect(path)) as raw:
        chat = log.session()
        chat.user("one")
        if holder == "sqlite":
            raw.execute("BEGIN IMMEDIATE")
        with holding(Path(f"{path}-lock" if holder == "kernel" else f"{path}-other"), 1):
            with pytest.raises(kernel.LockTimeout):
                chat.user("refused")
            assert len(list(chat.events())) == 1
        raw.rollback()
        assert chat.user("two").seq == 2


@pytest.mark.posix("a limit on file size")
def test_a_full_disk_is_named_and_the_log_is_whole(path):
    import resource

    def fill():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        chat, returned = kernel.open(path).session(), 0
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, resource.RLIM_INFINITY))
        with pytest.raises(kernel.DiskFull):
            while True:
                returned += len(chat.append(Custom("a", "x" * 9000), Custom("b", "x" * 9000)))
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert chat.user("room again").seq == returned + 1 > 1
        assert chat.log.verify().ok

    assert processes.wait(processes.start(fill)) == 0


@pytest.mark.posix("file modes")
def test_a_read_only_folder_refuses_writers_and_serves_readers():
    folder = Path(tempfile.mkdtemp())
    with kernel.open(folder / "log.db") as log:
        record = log.session().user("hi")
    for place in (*folder.iterdir(), folder):
        place.chmod(0o555)

    def as_a_guest():
        if os.geteuid() == 0:
            os.setuid(65534)
        for name in ("log.db", "new.db", "sub/new.db"):
            with pytest.raises(kernel.ReadOnlyLog):
                kernel.open(folder / name).session().user("no")
        with kernel.open(folder / "log.db", read_only=True) as log:
            assert list(log.read()) == [record]

    try:
        assert processes.wait(processes.start(as_a_guest)) == 0
    finally:
        folder.chmod(0o700)
        shutil.rmtree(folder)


def test_100_kills_lose_no_returned_append_and_leave_no_half_batch(path, tmp_path):
    chance, returned = random.Random(2), tmp_path / "returned"

    def write():
        chat = kernel.open(path).session()
        while True:
            records = chat.append(*(Custom("part", [part, "x" * 500]) for part in range(5)))
            processes.note(returned, records[-1].seq)

    checked = 0
    # Without fork, each takes seconds to start.
    for number in range(100 if processes.FORKS else 16):
        acknowledged = len(processes.noted(returned))
        child = processes.start(write)
        # The first few die while creating or opening the log.
        if number >= 10:
            processes.until(lambda n=acknowledged: len(processes.noted(returned)) > n)
        time.sleep(chance.uniform(0, 0.01))
        assert processes.kill(child) == processes.KILLED
        with kernel.open(path) as log:
            parts = [record.event.data[0] for record in log.session().events(after=checked)]
        assert parts == [0, 1, 2, 3, 4] * (len(parts) // 5)
        checked += len(parts)
        assert checked >= max(map(int, processes.noted(returned)), default=0)
    with kernel.open(path) as log:
        assert log.verify().ok


def test_versions_with_the_wal_reset_bug_are_known():
    assert all(map(has_wal_reset_bug, [(3, 40, 1), (3, 45, 0), (3, 50, 6), (3, 51, 2)]))
    assert not any(map(has_wal_reset_bug, [(3, 44, 6), (3, 50, 7), (3, 51, 3), (3, 55, 0)]))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("~no-such-user/log.db", marks=pytest.mark.posix("~ to know the users")),
        pytest.param("\ud800.db", marks=pytest.mark.posix("names to be encoded")),
        "sqlite://a:b/log.db",
    ],
)
def test_a_name_that_no_file_can_have_is_refused(name):
    with pytest.raises(kernel.InvalidInput):
        kernel.open(name)
