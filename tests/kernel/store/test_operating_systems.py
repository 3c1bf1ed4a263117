"""What differs between operating systems, and between builds of SQLite."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import Engine, event

import kernel
import projections
from kernel import export_log
from kernel.log import journal_of
from kernel.store.disk import FileLock, sync
from kernel.upkeep.backup import rotate
from kernel.upkeep.recover import recover
from tests.kernel.upkeep.samples import PAGE, overwrite

windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


def test_a_shared_lock_admits_sharers_and_keeps_out_the_rest(tmp_path):
    first, second, alone = (FileLock(tmp_path / "lock") for _ in range(3))
    with closing(first), closing(second), closing(alone):
        first.acquire(0, shared=True)
        second.acquire(0, shared=True)
        for holder in (first, second):
            with pytest.raises(kernel.LockTimeout):
                alone.acquire(0)
            holder.release()
        alone.acquire(0)
        with pytest.raises(kernel.LockTimeout):
            first.acquire(0, shared=True)


def test_closing_a_log_closes_every_file(path):
    with kernel.open(path) as log:
        chat = log.session("chat")
        chat.user("refund")
        chat.call(kernel.repeatable(lambda: 1))
        assert projections.search(log, "refund") and projections.runs(log) and log.verify()
        log.backup(path.with_name("copy.db"))
        export_log(log, path.with_name("all.jsonl"))
        kernel.import_files(log, path.with_name("all.jsonl"))
        log.erase(session="chat")
    if sys.platform == "linux":
        held = [os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir()]
        assert [name for name in held if str(path.parent) in name] == []
    # Windows would refuse this for an open file.
    shutil.rmtree(path.parent)


@windows
def test_a_long_path_names_the_same_log(path):
    long = Path(rf"\\?\{path}")
    with kernel.open(long) as log, kernel.open(path) as same:
        record = log.session().user("refund")
        assert list(same.read()) == [record] and projections.search(log, "refund")
        assert log.backup(long.with_name("copy.db")).events == 1
        with journal_of(log).store.mark("a", 0), journal_of(same).store.mark("a", 0) as got:
            assert not got
    overwrite(path, 0, bytes(PAGE))
    assert recover(long).events == 1


@windows
def test_a_file_that_another_program_has_open_is_named_and_left_whole(path, tmp_path):
    with kernel.open(path) as log:
        log.session().user("hi")
        old = Path(rotate(journal_of(log).store, tmp_path / "backups").path)
        with old.open("rb"), pytest.raises(kernel.StorageError, match="has it open"):
            rotate(journal_of(log).store, old.parent, keep=1)
        with open(tmp_path / "out", "w"), pytest.raises(kernel.StorageError, match="has it open"):
            export_log(log, tmp_path / "out")
    overwrite(path, 0, bytes(PAGE))
    with path.open("rb"), pytest.raises(kernel.LockTimeout, match="open elsewhere"):
        recover(path)
    assert not list(path.parent.glob("*-recovery")) and not list(tmp_path.glob(".export*"))


@pytest.mark.parametrize("words", [["replay"], ["replay", "--json"], ["export"], ["sessions"]])
def test_a_reader_that_stops_early_is_no_error(path, words):
    with kernel.open(path) as log:
        log.session().user("x" * 100_000)
    command = [sys.executable, "-c", "from cli.main import main; main()", *words, "--log", path]
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        command, stdout=writer, stderr=subprocess.PIPE, cwd=Path(__file__).parents[3]
    )
    os.close(writer)
    assert done.stderr == b""


def test_syncing_changes_no_byte(tmp_path):
    (file := tmp_path / "file").write_bytes(b"ends in Ctrl+Z \x1a")
    sync(file)
    assert file.read_bytes() == b"ends in Ctrl+Z \x1a"


@pytest.mark.posix("fcntl")
@pytest.mark.parametrize("supported", [True, False])
def test_macos_is_asked_to_flush_the_drive(path, monkeypatch, supported):
    def control(_, command):
        calls.append(command)
        if not supported:
            raise OSError(45, "Operation not supported")

    calls = []
    with kernel.open(path) as log:
        log.session().user("hi")
        monkeypatch.setattr(sys, "platform", "darwin")
        monkeypatch.setattr("fcntl.F_FULLFSYNC", "full", raising=False)
        monkeypatch.setattr("fcntl.fcntl", control)
        monkeypatch.setattr(os, "fsync", lambda _: calls.append("plain"))
        log.backup(path.with_name("copy.db"))
    # Once for the file, and once for its name.
    assert calls == (["full"] if supported else ["full", "plain"]) * 2


def test_without_fts5_search_says_so_and_the_rest_works(path):
    def without(connection, cursor, sql, parameters, *_):
        return sql.replace("USING fts5", "USING fts5_left_out"), parameters

    event.listen(Engine, "before_cursor_execute", without, retval=True)
    try:
        with kernel.open(path) as log:
            log.session("chat").user("refund")
            before = projections.refresh(log)
            with pytest.raises(kernel.StorageError, match="FTS5") as refusal:
                projections.search(log, "refund")
            assert not isinstance(refusal.value, kernel.CorruptLog)
            assert projections.refresh(log, progress=lambda *_: pytest.fail("rebuilt")) == before
            assert log.erase(session="chat").events == 1
    finally:
        event.remove(Engine, "before_cursor_execute", without)


@pytest.mark.parametrize(
    ("version", "said"), [((3, 26, 0), "3.27 or later"), ((3, 27, 0), "syntax")]
)
def test_sql_that_sqlite_refuses_is_not_called_damage(path, monkeypatch, version, said):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", version)
    with kernel.open(path) as log, pytest.raises(kernel.StorageError, match=said) as refusal:
        journal_of(log).store.fetch("VACUUM ONTO 'somewhere'", {})
    assert not isinstance(refusal.value, kernel.CorruptLog)
