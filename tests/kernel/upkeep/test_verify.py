import threading

import pytest

import kernel
from kernel.log import journal_of
from kernel.store.chain import GENESIS, Row, checksum, hash_after, header
from tests import processes
from tests.kernel.upkeep.samples import converse, outside, overwrite, tamper, varied

KIM = "session = 'kim-1'"


def found(path, **options):
    with kernel.open(path, read_only=True) as log:
        result = log.verify(**options)
    assert result.ok == (not result.problems) == bool(result)
    return [(p.kind, p.session, p.seq, p.last) for p in result.problems]


def test_a_sound_log_passes_with_its_counts(log, chat):
    assert log.verify().ok
    converse(chat, 2)
    chat.fork(3).user("other")
    result = log.verify()
    assert (result.ok, result.events, result.sessions, result.problems) == (True, 12, 2, [])


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        *[
            (f"UPDATE events SET {change} WHERE {KIM} AND seq = 2", [("changed", "kim-1", 2, 2)])
            for change in (
                "body = replace(body, '0', '9')",
                "key = 'other'",
                "salt = zeroblob(16)",
                "salt = 'text'",
                "hash = zeroblob(32)",
                "at = '2020-01-01T00:00:00.000000Z'",
                "tag = 'reply'",
                "body = NULL",
            )
        ],
        (f"DELETE FROM events WHERE {KIM} AND seq IN (3, 4)", [("missing", "kim-1", 3, 4)]),
        (f"DELETE FROM events WHERE {KIM} AND seq > 22", [("cut_off", "kim-1", 23, 24)]),
        ("DELETE FROM events WHERE session = 'branch'", [("vanished", "branch", 12, 17)]),
        ("DELETE FROM sessions WHERE id = 'lee-1'", [("head", "lee-1", None, None)]),
        (
            "DELETE FROM events WHERE session = 'lee-1'; DELETE FROM sessions WHERE id = 'lee-1'",
            [("vanished", None, None, None)],
        ),
        ("UPDATE sessions SET user_id = 'eve' WHERE id = 'kim-1'", [("head", "kim-1", None, None)]),
        ("UPDATE sessions SET seq = 5 WHERE id = 'kim-1'", [("changed", "kim-1", 5, 5)]),
        (
            "UPDATE events SET position = -position WHERE position IN (2, 3);"
            "UPDATE events SET position = 5 + position WHERE position < 0",
            [("reordered", "kim-1", 3, 3)],
        ),
        (
            f"UPDATE events SET seq = -seq WHERE {KIM} AND seq IN (2, 3);"
            "UPDATE events SET seq = 5 + seq WHERE seq < 0",
            [("changed", "kim-1", 2, 3), ("reordered", "kim-1", 3, 3)],
        ),
        ("DROP INDEX events_by_key", [("database", None, None, None)]),
    ],
)
def test_each_kind_of_change_is_named(path, script, expected):
    varied(path)
    tamper(path, script)
    assert sorted(found(path)) == expected


def rewrite(path, session, old, new, rechain):
    with outside(path) as connection:
        previous = GENESIS
        rows = connection.execute("SELECT * FROM events WHERE session = ?", [session]).fetchall()
        for position, *fields, body in rows:
            row = Row(*fields, body.replace(old, new).encode())
            previous = hash_after(previous, row) if rechain else row.hash
            connection.execute(
                "UPDATE events SET body = ?, crc = ?, hash = ? WHERE position = ?",
                [row.body.decode(), checksum(header(*row[:9]), row.body), previous, position],
            )
        connection.execute("UPDATE sessions SET hash = ? WHERE id = ?", [previous, session])


@pytest.mark.parametrize("rechain", [False, True])
def test_a_kept_digest_catches_even_a_rewritten_chain(path, rechain):
    with kernel.open(path) as log:
        log.session("pay").append(*[kernel.Custom("paid", n) for n in (10, 20, 30)])
        digest = log.verify().digest
    rewrite(path, "pay", "20", "90", rechain)
    assert found(path) == ([] if rechain else [("changed", "pay", 2, 2)])
    assert found(path, against=digest)[0][0] == ("digest" if rechain else "changed")


def test_a_digest_holds_as_the_log_grows_and_is_erased(log, chat):
    empty = log.verify().digest
    converse(chat, 1)
    digest = log.verify().digest
    converse(chat, 1, "more")
    log.erase(session="chat")
    assert log.verify(against=f" {digest.upper()}\n").ok
    assert log.verify(against=empty).ok


def test_an_older_copy_fails_a_later_digest(log, chat, tmp_path):
    chat.user("one")
    log.backup(tmp_path / "old.db")
    chat.reply("two")
    assert found(tmp_path / "old.db", against=log.verify().digest) == [("digest", None, None, None)]


@pytest.mark.parametrize("against", ["", "abc", "3-" + "0" * 63, 7])
def test_what_is_not_a_digest_is_refused(against):
    with pytest.raises(kernel.InvalidInput, match="not a digest"):
        kernel.open(":memory:").verify(against=against)


def test_a_row_that_was_blanked_without_an_erasure_is_named(log, chat):
    converse(chat, 1)
    log.erase(session="chat", seq=1)
    store = journal_of(log).store
    with store.exclusive(None):
        store.blank([row for _, row in store.rows_of("chat", 4, 5, 1)])
    assert [(p.kind, p.seq) for p in log.verify().problems] == [("changed", 5)]


def test_a_guard_that_was_taken_off_is_named(path):
    with kernel.open(path) as log:
        journal_of(log).store.execute("DROP TRIGGER events_no_delete", [{}])
        assert [p.message for p in log.verify().problems] == [
            "The trigger events_no_delete is missing."
        ]


def test_damage_is_seen_by_a_process_that_read_the_page_before(path):
    varied(path)
    offset = path.read_bytes().index(b"Be brief")
    gate = path.parent / "go"

    def damage():
        processes.until(gate.exists)
        overwrite(path, offset, b"X")

    child = processes.start(damage)
    with kernel.open(path) as log:
        assert log.verify().ok
        gate.touch()
        processes.wait(child)
        assert [(p.session, p.seq) for p in log.verify().problems] == [("kim-1", 1)]


def test_appends_forks_and_erasures_meanwhile_raise_no_false_alarm(log):
    def write():
        for number in range(8):
            chat = log.session(f"s{number}")
            converse(chat, 2)
            chat.fork(4)
            if number % 4 == 0:
                log.erase(session=chat.id, seq=1)

    writer = threading.Thread(target=write)
    writer.start()
    problems = []
    while writer.is_alive():
        problems += log.verify().problems
    assert problems == []
    assert log.verify().sessions == 16
