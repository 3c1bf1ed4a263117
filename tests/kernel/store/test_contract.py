"""What every backend must do."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone
from itertools import islice

import pytest

import kernel
import projections
from kernel import Custom, Reply, Summary, UserTurn
from kernel.log import journal_of, stream_of
from kernel.store import chain
from tests import processes


def test_records_come_back_as_append_returned_them(target):
    with kernel.open(target) as log:
        written = log.session("a").append(UserTurn("안녕"), Reply("hello"))
        written += log.session("b").append(Custom("paid", {"order": 7}))
    with kernel.open(target, read_only=True) as log:
        assert list(log.read()) == written
        assert list(log.session("a").events()) == written[:2]
    assert [(r.session, r.seq, r.run) for r in written] == [("a", 1, 1), ("a", 2, 1), ("b", 1, 0)]
    assert written[0].position < written[1].position < written[2].position


def test_a_session_exists_from_its_first_event(log):
    assert list(log.session("new", user="kim").events()) == []
    assert log.session("new").append() == []
    assert log.session("new", user="lee").user("hi").seq == 1


def test_reads_start_after_a_place_or_keep_the_last(log, chat):
    records = chat.append(*(Custom("n", n) for n in range(3000)))
    assert list(chat.events(after=2990)) == records[2990:]
    assert list(chat.events(last=1500)) == records[1500:]
    assert list(chat.events(after=2998, last=5)) == records[2998:]
    assert list(chat.events(last=0)) == list(chat.events(after=5000)) == []
    assert list(log.read(after=records[9].position)) == records[10:]


def test_a_retry_with_the_same_key_appends_once(log, chat):
    events = UserTurn("pay"), Custom("paid", {"order": 7})
    first = chat.append(*events, key="order-7", expect=0)
    chat.user("later")
    for retrying in (chat, log.session("chat")):
        assert retrying.append(*events, key="order-7", expect=0) == first
        for other in ([Custom("other")], events[:1], [events[0], Custom("paid", {"order": 8})]):
            with pytest.raises(kernel.InvalidInput, match="for other content"):
                retrying.append(*other, key="order-7")
    assert len(list(chat.events())) == 3
    assert log.session("other").append(Custom("paid"), key="order-7")[0].session == "other"


def test_expect_refuses_when_the_session_has_moved(log, chat):
    chat.user("one")
    log.session("chat").reply("two")
    for stale in (0, 1, 3):
        with pytest.raises(kernel.Conflict, match=f"at event 2, not {stale}") as caught:
            chat.append(Reply("mine"), expect=stale)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.session, copy.expected, copy.actual) == ("chat", 3, 2)
    assert chat.append(Reply("mine"), expect=2)[0].seq == 3


def test_a_summary_is_no_conflict(chat):
    chat.append(UserTurn("one"), Summary("they said one", upto=1))
    assert chat.append(Reply("two"), expect=1)[0].seq == 3


def test_a_batch_with_one_bad_event_writes_nothing(chat):
    with pytest.raises(kernel.InvalidInput):
        chat.append(UserTurn("fine"), UserTurn(7))
    assert list(chat.events()) == []


@pytest.mark.parametrize(
    "at",
    [
        datetime(2026, 3, 1, 9, tzinfo=timezone(timedelta(hours=9))),
        datetime(2026, 3, 1),
        "2026-03-01",
    ],
)
def test_a_given_time_is_stored_in_utc(chat, at):
    chat.append(Custom("x"), at=at)
    (record,) = chat.events()
    assert (record.at, record.at.utcoffset()) == (datetime(2026, 3, 1, tzinfo=UTC), timedelta(0))


def test_a_session_keeps_its_user(log):
    early = log.session("s", user="lee")
    log.session("s", user="kim").user("mine")
    assert log.session("s").user_id == "kim"
    for attempt in (lambda: log.session("s", user="lee"), lambda: early.user("x")):
        with pytest.raises(kernel.WrongUser):
            attempt()
    with pytest.raises(kernel.WrongUser):
        list(early.events())
    log.session("anonymous").user("hi")
    with pytest.raises(kernel.WrongUser, match="without a user"):
        log.session("anonymous", user="kim")


@pytest.mark.parametrize(
    "text", ["", "a\0b", "\udce9", "\ud83d\ude00", "\\udce9\ud800", "😀\u2028"]
)
def test_any_text_comes_back_exactly(chat, text):
    chat.append(UserTurn(text), Custom(text, {text: [text]}))
    assert [r.event for r in chat.events()] == [UserTurn(text), Custom(text, {text: [text]})]


@pytest.mark.parametrize(
    "sql", ["UPDATE events SET tag = 'x'", "DELETE FROM events", "DELETE FROM sessions"]
)
def test_the_database_refuses_changes(log, chat, sql):
    record = chat.user("kept")
    store = journal_of(log).store
    schema = getattr(store, "schema", None)
    for table in ("events", "sessions") if schema else ():
        sql = sql.replace(table, f"{schema}.{table}")
    with pytest.raises(kernel.StorageError, match="append-only"), store.exclusive(None):
        store.execute(sql, [{}])
    assert list(chat.events()) == [record]


@pytest.mark.parametrize(("tag", "version"), [("hologram", 1), ("user", 2)])
def test_an_event_from_a_later_release_is_kept_and_passed_over(log, chat, tag, version):
    chat.user("before")
    body, salt = b'{"type":"%b","text":"new"}' % tag.encode(), bytes(16)
    fields = ("chat", 2, 1, "2030-01-01T00:00:00.000000Z", tag, version, None, None, 1)
    label = chain.header(*fields)
    hash = chain.next_hash(
        stream_of(chat).head().hash, chain.content_digest(salt, body, None), label
    )
    journal_of(log).store.insert(
        [chain.Row(*fields, None, salt, None, hash, chain.checksum(label, body), body)]
    )
    chat.reply("after")
    unknown = kernel.Unknown(tag, version, {"type": tag, "text": "new"})
    assert [r.event for r in chat.events()] == [UserTurn("before"), unknown, Reply("after")]
    assert list(log.read()) == list(chat.events())
    assert projections.history(chat).transcript() == "User: before\nAssistant: after"
    assert log.verify().ok


def test_a_read_only_log_refuses_writes(target, chat):
    chat.user("hi")
    with kernel.open(target, read_only=True) as log, pytest.raises(kernel.ReadOnlyLog):
        log.session("chat").user("no")


def test_reading_creates_no_log(target):
    for _ in range(2):
        with pytest.raises(kernel.NotFound):
            kernel.open(target, read_only=True)


def test_a_closed_log_says_so(log, chat):
    chat.user("hi")
    log.close()
    for attempt in (lambda: chat.user("x"), lambda: list(chat.events())):
        with pytest.raises(kernel.StorageError, match="closed"):
            attempt()


def test_a_follower_sees_old_and_new_and_ends_with_the_log(log, chat):
    old = chat.user("old")
    follower = log.follow()
    assert next(follower) == old
    with ThreadPoolExecutor() as pool:
        seen = pool.submit(lambda: list(islice(follower, 50)))
        new = [log.session(f"s{n % 3}").user("new") for n in range(50)]
        assert seen.result(60) == new
        rest = pool.submit(list, follower)
        log.close()
        assert rest.result(60) == []


def write_300(log, number):
    chat = log.session("shared")
    for count in range(300):
        chat.append(Custom(str(number), count))


def assert_all_2400(target):
    with kernel.open(target) as log:
        records = list(log.read())
        assert list(log.session("shared").events()) == records
        assert log.verify().ok
    assert [record.seq for record in records] == list(range(1, 2401))
    for number in range(8):
        assert [r.event.data for r in records if r.event.name == str(number)] == list(range(300))


def test_eight_processes_create_one_log_and_share_a_session(target):
    assert processes.together(8, lambda number: write_300(kernel.open(target), number)) == [0] * 8
    assert_all_2400(target)


def test_eight_threads_create_one_log_and_share_a_session(target):
    gate, shared = threading.Barrier(8), []

    def work(number):
        gate.wait()
        shared.append(kernel.open(target))
        write_300(shared[number % 2 and -1], number)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    for log in shared:
        log.close()
    assert_all_2400(target)


def test_forked_children_go_on_after_their_parent_has_closed_the_log(target, log):
    assert list(log.read()) == []
    children = [processes.start(write_300, log, number) for number in range(8)]
    log.close()
    assert [processes.wait(child) for child in children] == [0] * 8
    assert_all_2400(target)


def test_one_of_many_racing_writers_wins_a_key_or_a_seq(log):
    def race(number):
        chat = log.session("race")
        try:
            won = bool(chat.append(Custom("first", number), expect=0))
        except kernel.Conflict:
            won = False
        try:
            return won, chat.append(Custom("keyed", number), key="k")[0].event.data == number
        except kernel.InvalidInput:
            return won, False

    with ThreadPoolExecutor(8) as pool:
        wins, keyed = zip(*pool.map(race, range(8)), strict=True)
    assert (sum(wins), sum(keyed), len(list(log.read()))) == (1, 1, 2)
