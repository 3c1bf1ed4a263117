import os
import threading
from pathlib import Path

import pytest

import kernel
import projections
from kernel.log import journal_of
from kernel.upkeep.backup import rotate
from tests.kernel.upkeep.samples import converse, is_private, tamper, varied


def contents(log):
    return [(r.session, r.seq, r.at, r.event) for r in log.read()]


def test_a_backup_is_one_private_file_and_itself_a_log(log, chat, tmp_path):
    converse(chat, 2)
    chat.fork(3, "branch")
    name = "백업 #1?.db" if os.name == "posix" else "백업 #1.db"
    made = log.backup(copy := tmp_path / "new folder" / name)
    assert (made.path, made.events, made.digest) == (str(copy), 11, log.verify().digest)
    assert set(copy.parent.iterdir()) == {copy, copy.parent / ".gitignore"}
    assert is_private(copy) and is_private(copy.parent)
    with kernel.open(copy, read_only=True) as restored:
        assert contents(restored) == contents(log)
    with pytest.raises(kernel.ReadOnlyLog, match="kernel restore"):
        kernel.open(copy)
    assert [file for file in copy.parent.iterdir() if file.name != ".gitignore"] == [copy]


def test_a_log_in_memory_can_be_backed_up(tmp_path):
    with kernel.open(":memory:") as log:
        log.session().user("hi")
        with kernel.open(log.backup(tmp_path).path, read_only=True) as restored:
            assert contents(restored) == contents(log)


def test_a_backup_made_while_agents_write_holds_whole_batches(log, chat, tmp_path):
    stop = threading.Event()

    def write():
        while not stop.wait(0.001):
            chat.append(*[kernel.Custom("part")] * 3)

    writer = threading.Thread(target=write)
    writer.start()
    try:
        made = [log.backup(tmp_path / f"{number}.db") for number in range(4)]
    finally:
        stop.set()
        writer.join()
    assert all(copy.events % 3 == 0 and log.verify(against=copy.digest) for copy in made)


def test_a_backup_replaces_nothing(path, tmp_path):
    (taken := tmp_path / "taken.db").write_text("precious")
    with kernel.open(path) as log:
        for place in (taken, path, f"{path}-derived", "", ":memory:", "postgresql:///db", None):
            with pytest.raises(kernel.InvalidInput):
                log.backup(place)
        with pytest.raises(kernel.StorageError, match="Choose another place"):
            log.backup(taken / "inside.db")
    assert taken.read_text() == "precious"


def test_a_damaged_log_gives_no_backup_and_costs_no_older_one(path, tmp_path):
    varied(path)
    with kernel.open(path) as log:
        good = rotate(journal_of(log).store, tmp_path / "backups", keep=1)
    tamper(path, "UPDATE events SET body = '{}' WHERE position = 2")
    with kernel.open(path) as log, pytest.raises(kernel.CorruptLog, match='"kim-1", event 2'):
        rotate(journal_of(log).store, tmp_path / "backups", keep=1)
    assert set(os.listdir(tmp_path / "backups")) == {Path(good.path).name, ".gitignore"}


def test_rotation_keeps_the_latest_and_touches_nothing_else(log, tmp_path):
    folder = tmp_path / "backups"
    with kernel.open(tmp_path / "other" / "log.db") as other:
        others = rotate(journal_of(other).store, folder, keep=1).path
    made = [rotate(journal_of(log).store, folder, keep=2).path]
    with kernel.open(made[0], read_only=True) as opened:
        projections.runs(opened)
    made += [rotate(journal_of(log).store, folder, keep=2).path for _ in range(3)]
    assert {str(file) for file in folder.iterdir()} == {
        others,
        str(folder / ".gitignore"),
        *made[-2:],
    }
