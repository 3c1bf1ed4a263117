import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import kernel
import projections
from kernel import Custom, Import, ToolCall, UserTurn
from kernel.log import journal_of
from kernel.upkeep.recover import recover
from tests import processes
from tests.kernel.upkeep.samples import PAGE, heard, holding, is_private, overwrite, tamper, varied

COUNT = 300


@pytest.fixture
def written(path):
    """Events that each fit a page, and say which they are."""
    with kernel.open(path, durability="normal") as log:
        chats = [log.session(f"s{n}", user=f"u{n}") for n in range(3)]
        return [chats[n % 3].append(Custom("n", f"<{n:04}>" + "x" * 90))[0] for n in range(COUNT)]


def on_disk(path, records):
    data = path.read_bytes()
    return [record for record in records if record.event.data.encode() in data]


def carried(path):
    with kernel.open(path) as log:
        assert log.verify().ok
        return [record for record in log.read() if not isinstance(record.event, Import)]


def zero(path, page):
    overwrite(path, page * PAGE, bytes(PAGE))


def page_of(path, text):
    return path.read_bytes().rindex(text) // PAGE


def root(path, name):
    with closing(sqlite3.connect(path)) as connection:
        query = "SELECT rootpage - 1 FROM sqlite_master WHERE name = ?"
        return connection.execute(query, [name]).fetchone()[0]


@pytest.mark.parametrize("harm", ["page zeroed", "tail cut", "tail cut inside a page"])
def test_the_events_on_intact_pages_come_back_and_the_rest_are_named(path, written, harm):
    page = page_of(path, b"<0150>")
    if harm == "page zeroed":
        zero(path, page)
    else:
        os.truncate(path, page * PAGE + (harm != "tail cut") * 100)
    intact, damaged = on_disk(path, written), path.read_bytes()
    done = recover(path)
    assert carried(path) == intact
    assert 100 < done.events == len(intact) < COUNT
    assert (intact[-1] == written[-1]) == (harm == "page zeroed")
    named = {(p.session, seq) for p in done.lost for seq in range(p.seq, p.last + 1)}
    assert named == {(r.session, r.seq) for r in written if r not in intact}
    assert Path(done.kept).read_bytes() == damaged
    assert is_private(path)


def test_the_fresh_log_works_as_any_other_and_still_shows_the_loss(path, written, tmp_path):
    zero(path, page_of(path, b"<0150>"))
    done = recover(path)
    with kernel.open(path) as log:
        chat = log.session("s0", user="u0")
        assert chat.user("again").seq == COUNT // 3 + 1
        assert projections.context(chat).to("openai")["messages"][-1]["content"] == "again"
        assert len(list(chat.events())) < COUNT // 3
        assert chat.fork(done.lost[0].seq).user("from the gap")
        assert log.erase(user="u1").events
        assert log.backup(tmp_path / "copy.db")
        assert log.verify().lost == done.lost != []
    assert recover(path).kept is None
    zero(path, 0)
    assert recover(path).lost == done.lost


@pytest.mark.parametrize("name", [None, "events", "events_by_session", "sessions"])
def test_no_event_is_lost_with_the_first_page_or_a_root(path, written, name):
    zero(path, root(path, name) if name else 0)
    done = recover(path)
    assert (carried(path), done.lost, done.ownerless) == (written, [], [])
    with kernel.open(path) as log:
        assert log.session("s1").user_id == "u1"


def test_forks_erasures_keys_and_long_events_survive_the_loss_of_every_head(path):
    written = varied(path)
    for page in [root(path, "sessions"), root(path, "sessions_by_user")]:
        zero(path, page)
    assert recover(path).ownerless == ["branch", "kim-1", "lee-1"]
    assert carried(path) == written
    with kernel.open(path) as log:
        assert [r.seq for r in log.session("branch").events()] == list(range(1, 18))
        assert (
            log.session("kim-1", user="kim").append(UserTurn("환불 0 0"), key="환불 0-0")[0].seq
            == 2
        )


def test_a_digest_outlives_a_recovery_that_lost_nothing(path, written):
    with kernel.open(path) as log:
        digest = log.verify().digest
    zero(path, 0)
    recover(path)
    with kernel.open(path) as log:
        assert log.verify(against=digest).ok


@pytest.mark.parametrize(("change", "lost"), [("key = 'forged'", [5]), ("hash = zeroblob(32)", [])])
def test_a_changed_event_is_not_passed_off_as_good(path, written, change, lost):
    tamper(path, f"UPDATE events SET {change} WHERE session = 's0' AND seq = 5")
    assert [problem.seq for problem in recover(path).lost] == lost


def test_an_erased_event_stays_erased_when_the_record_of_that_is_lost(path):
    varied(path)
    tamper(path, "DELETE FROM events WHERE tag = 'erasure'")
    assert [(p.session, p.seq) for p in recover(path).lost] == [("lee-1", 22)]
    assert kernel.Erased("user") in [record.event for record in carried(path)]


def test_half_an_append_shows_that_more_was_lost(path):
    with kernel.open(path) as log:
        log.session().append(Custom("one"), Custom("two"))
    tamper(path, "DELETE FROM events WHERE seq = 2; DELETE FROM sessions")
    assert [problem.seq for problem in recover(path).lost] == [2]


def test_a_key_that_a_damaged_index_let_in_twice_stays_with_the_first(path):
    with kernel.open(path) as log:
        log.session().append(Custom("first"), key="k")
    tamper(path, "DROP INDEX events_by_key")
    with kernel.open(path) as log:
        journal_of(log).store.execute("DROP TRIGGER events_no_replace", [{}])
        chat = log.session()
        chat.user("hi")
        chat.append(Custom("second"), key="k")
    assert recover(path).events == 3
    with kernel.open(path) as log:
        assert log.session().append(Custom("first"), key="k")[0].seq == 1


def crash_after(path, work):
    def child():
        work(log := kernel.open(path))
        processes.kill()
        log.close()

    assert processes.wait(processes.start(child)) == -9


def late_events(log):
    log.session("s0").append(Custom("late", "y" * 9000))
    log.session("new", user="kim").user("only in the WAL")


@pytest.mark.parametrize("left", [0, 8 * PAGE])
def test_commits_that_are_only_in_the_wal_come_back(path, written, left):
    crash_after(path, late_events)
    wal = Path(f"{path}-wal").read_bytes()
    os.truncate(path, left)
    done = recover(path)
    assert [r.event for r in carried(path)[-2:]] == [
        Custom("late", "y" * 9000),
        UserTurn("only in the WAL"),
    ]
    assert Path(f"{done.kept}-wal").read_bytes() == wal


@pytest.mark.parametrize("way_on", ["put it back", "recover", "delete the WAL"])
def test_a_wal_is_kept_when_its_file_is_moved_away(path, written, way_on):
    crash_after(path, late_events)
    aside, wal = path.rename(path.with_name("aside.db")), Path(f"{path}-wal")
    before = wal.read_bytes()
    for read_only in (False, True):
        with pytest.raises(kernel.CorruptLog, match="missing or empty"):
            kernel.open(path, read_only=read_only)
    assert (path.exists(), wal.read_bytes()) == (False, before)
    if way_on == "put it back":
        aside.rename(path)
        assert len(carried(path)) == COUNT + 2
    elif way_on == "recover":
        kept = recover(path).kept
        assert (Path(kept).exists(), Path(f"{kept}-wal").read_bytes()) == (True, before)
        assert carried(path)[-1].event == UserTurn("only in the WAL")
    else:
        wal.unlink()
        assert carried(path) == []


@pytest.mark.parametrize("place", [3, 20, 32 + 4120 * 9 + 9, 32 + 4120 * 9 + 2000])
def test_a_damaged_wal_does_not_silently_drop_the_commits_after_it(path, written, place):
    crash_after(path, lambda log: [log.session("s0").user(f"late {n}") for n in range(10)])
    kernel.open(path, read_only=True).close()
    wal = Path(f"{path}-wal")
    overwrite(wal, place, bytes([wal.read_bytes()[place] ^ 1]))
    with pytest.raises(kernel.CorruptLog, match="WAL"):
        kernel.open(path)
    recover(path)
    assert [r.event.text for r in carried(path)[COUNT:]] == [f"late {n}" for n in range(10)]


def test_workers_that_restart_at_once_all_see_the_hole_in_a_wal(path, written):
    def start(_):
        with heard(), kernel.open(path, recover=True) as log:
            assert len(list(log.session("new").events())) == 10

    crash_after(path, lambda log: [log.session("new").user(f"late {n}") for n in range(10)])
    overwrite(Path(f"{path}-wal"), 0, bytes(32))
    assert processes.together(3, start) == [0, 0, 0]


def test_a_last_commit_that_was_torn_is_no_damage(path, written):
    crash_after(path, late_events)
    wal = Path(f"{path}-wal")
    overwrite(wal, wal.stat().st_size - PAGE - 100, b"torn")
    assert carried(path)[-1].event.name == "late"


def test_old_copies_of_pages_do_not_undo_an_erasure(path, written):
    def erase(log):
        journal_of(log).store.derived().drop = processes.kill
        log.erase(user="u1")

    with kernel.open(path) as log:
        log.session("other").append(*[Custom("filler", "z" * 3000)] * 5, Custom("hit", "<hit>"))
        log.session("other").append(*[Custom("filler", "z" * 3000)] * 5)
    crash_after(path, erase)
    overwrite(path, path.read_bytes().index(b"<hit>"), b"#")
    done = recover(path)
    assert holding(path.parent, "<0001>") == [done.kept]
    with kernel.open(path) as log:
        assert log.session("s1").user_id is None
        assert done.kept in " ".join(log.erase(user="u1").remains)


def test_every_open_call_is_uncertain_afterwards(path):
    with kernel.open(path) as log:
        log.session("chat").append(UserTurn("pay"), ToolCall("pay", {}))
    zero(path, 0)
    with pytest.warns(kernel.DamageWarning, match="2 events were recovered"):
        log = kernel.open(path, recover=True)
    with log, pytest.raises(kernel.UncertainCall):
        log.session("chat").run_tools({"pay": pytest.fail})


def test_recover_true_leaves_a_new_or_sound_log_alone(target, tmp_path):
    for count in (1, 2):
        with kernel.open(target, recover=True) as log:
            assert log.session().user("hi").seq == count
    assert not list(tmp_path.rglob("*damaged*"))


def test_what_is_not_a_log_is_left_untouched(tmp_path):
    (other := tmp_path / "notes.txt").write_text("not a log " * 500)
    with pytest.raises(kernel.UnsupportedLog):
        kernel.open(other, recover=True)
    with pytest.raises(kernel.NotFound):
        recover(tmp_path / "absent.db")
    assert list(tmp_path.iterdir()) == [other]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("kernel.upkeep.recover._WAIT_FOR_VISITORS", 0.02)


def test_the_file_is_not_swapped_under_an_open_log(path, written, impatient):
    zero(path, page_of(path, b"<0150>"))
    with kernel.open(path, read_only=True):
        with pytest.raises(kernel.LockTimeout, match="open elsewhere"):
            recover(path)
        with pytest.warns(kernel.DamageWarning, match="open elsewhere"):
            kernel.open(path, recover=True).close()
    assert not list(path.parent.glob("*damaged*"))
    assert recover(path).kept


@pytest.mark.parametrize("connect", [kernel.open, lambda path: sqlite3.connect(path).cursor()])
def test_the_file_is_not_swapped_under_another_process(path, written, impatient, connect):
    def hold():
        held = connect(path)
        if isinstance(held, sqlite3.Cursor):
            held.execute("SELECT * FROM sessions").fetchall()
        ready.touch()
        processes.until(lambda: False)

    ready = path.parent / "ready"
    zero(path, page_of(path, b"<0150>"))
    holder = processes.start(hold)
    try:
        processes.until(ready.exists)
        with pytest.raises(kernel.LockTimeout, match="open elsewhere"):
            recover(path)
    finally:
        processes.kill(holder)
    assert recover(path).kept


@pytest.mark.parametrize("renames", range(1, 7))
def test_a_recovery_that_is_killed_is_finished_by_the_next(path, renames):
    def die_in_recovery():
        replace, steps = os.replace, iter(range(1, 100))

        def fatal(*paths):
            if next(steps) == renames:
                processes.kill()
            replace(*paths)

        os.replace = fatal
        Path.unlink = lambda *_, **__: processes.kill()
        recover(path)

    varied(path, runs=3)
    crash_after(path, late_events)
    overwrite(path, path.read_bytes().index(b"answer to stock 0"), b"#")
    assert processes.wait(processes.start(die_in_recovery)) == -9
    if renames > 1:
        with pytest.raises(kernel.CorruptLog, match="interrupted"):
            kernel.open(path)
    done = recover(path)
    assert [(p.session, p.seq) for p in done.lost] == [("lee-1", 5)]
    assert carried(path)[-1].event == UserTurn("only in the WAL")
    assert holding(path.parent, "#nswer") == [done.kept]
    assert Path(f"{done.kept}-wal").stat().st_size
    assert not list(path.parent.glob("*-recovering"))


def test_processes_that_recover_at_once_share_one_fresh_log(path, written):
    def start(number):
        with heard(), kernel.open(path, recover=True) as log:
            log.session(f"worker{number}").user("here")

    zero(path, 0)
    assert processes.together(3, start) == [0, 0, 0]
    assert len(carried(path)) == COUNT + 3
    assert len(list(path.parent.glob("*damaged*Z"))) == 1
