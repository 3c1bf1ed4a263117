import sqlite3
from contextlib import closing

import pytest

import kernel
import projections
from kernel.files.whole_log import copy_log
from kernel.log import journal_of
from kernel.upkeep import copy as copying


@pytest.fixture
def other(target, tmp_path, request):
    """A new place on the backend that `target` is not on."""
    return str(tmp_path / "copy.db") if "://" in target else request.getfixturevalue("postgres_url")


@pytest.fixture
def filled(log):
    kim, lee = log.session("kim-1", user="kim"), log.session("lee-1", user="lee")
    for number in range(5):
        kim.append(
            kernel.UserTurn(f"환불 {number}\0\ud800"), kernel.Reply("SECRET"), key=f"k{number}"
        )
        lee.user("hello")
    kim.fork(4, "kim-2").user("and then?")
    return log


def contents(place):
    with kernel.open(place, read_only=True) as log:
        rows = [row for _, row in journal_of(log).store.rows_after(0, 10_000)]
        return rows, sorted(journal_of(log).store.sessions(), key=lambda head: head.id)


def stop_after(calls):
    seen = []

    def progress(done, total):
        seen.append(done)
        if len(seen) == calls:
            raise KeyboardInterrupt

    return progress


def test_a_copy_has_the_same_rows_and_can_be_written_to(filled, target, other):
    done = copy_log(target, other)
    assert (done.events, done.added, done.digest) == (17, 17, filled.verify().digest)
    assert contents(other) == contents(target)
    with kernel.open(other) as moved:
        chat = moved.session("kim-1", user="kim")
        assert (
            chat.append(kernel.UserTurn("환불 4\0\ud800"), kernel.Reply("SECRET"), key="k4")[-1].seq
            == 10
        )
        assert chat.user("next").run == 6
        assert moved.verify(against=done.digest).ok


def test_an_interrupted_copy_is_sound_and_resumes(filled, target, other, monkeypatch):
    monkeypatch.setattr(copying, "_ROWS_AT_ONCE", 4)
    with pytest.raises(KeyboardInterrupt):
        copy_log(filled, other, progress=stop_after(1))
    with kernel.open(other) as half:
        assert (half.verify().ok, half.verify().events) == (True, 5)
    assert copy_log(filled, other).added == 12
    assert copy_log(filled, other).added == 0
    assert contents(other) == contents(target)


def test_copying_again_carries_erasures(filled, target, other):
    copy_log(filled, other)
    with kernel.open(other) as copy:
        assert projections.search(copy, "SECRET")
    erased = filled.erase(user="kim")
    assert copy_log(filled, other).erased == erased.events
    assert contents(other) == contents(target)
    with kernel.open(other) as copy:
        assert not projections.search(copy, "SECRET")


def test_an_erasure_during_the_copy_is_carried(filled, target, other, monkeypatch):
    monkeypatch.setattr(copying, "_ROWS_AT_ONCE", 4)
    pending = [lambda: filled.erase(user="kim")]
    copy_log(target, other, progress=lambda *_: pending and pending.pop()())
    assert contents(other) == contents(target)
    assert not any(b"SECRET" in (row.body or b"") for row in contents(other)[0])


@pytest.mark.parametrize("source_too", [False, True])
def test_a_target_that_went_its_own_way_is_refused(filled, other, source_too):
    copy_log(filled, other)
    with kernel.open(other) as copy:
        copy.session("lee-1").user("only here")
    if source_too:
        filled.session("lee-1").user("only there")
    before = contents(other)
    with pytest.raises(kernel.InvalidInput, match='event 6 of session "lee-1"'):
        copy_log(filled, other)
    assert contents(other) == before


def test_a_second_writer_on_the_target_stops_the_copy(filled, other, monkeypatch):
    monkeypatch.setattr(copying, "_ROWS_AT_ONCE", 4)
    with kernel.open(other) as copy, pytest.raises(kernel.InvalidInput, match="else is writing"):
        copy_log(filled, other, progress=lambda *_: copy.session("new").user("hi"))


def test_a_damaged_source_is_not_copied(path, tmp_path):
    with kernel.open(path) as log:
        log.session().user("hello")
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("DROP TRIGGER events_no_update; UPDATE events SET body = '{}'")
    with pytest.raises(kernel.CorruptLog):
        copy_log(path, tmp_path / "copy.db")
    assert not (tmp_path / "copy.db").exists()


def test_the_target_must_be_another_lasting_place(filled, target):
    for place in (target, ":memory:", "", None):
        with pytest.raises(kernel.InvalidInput):
            copy_log(target, place)


def test_the_command_says_what_it_copied(cli, filled, target, other):
    first = cli("copy", target, other)
    assert first.code == 0
    assert "17 new events" in first.out
    assert first.out.splitlines()[-1] == f"Digest: {filled.verify().digest}"
    filled.session("lee-1").user("more")
    again = cli("copy", target, other, "--json").json
    assert (again["events"], again["added"]) == (18, 1)


def test_a_missing_source_creates_nothing(cli, tmp_path):
    assert cli("copy", tmp_path / "none.db", tmp_path / "copy.db").code == 1
    assert not list(tmp_path.iterdir())
