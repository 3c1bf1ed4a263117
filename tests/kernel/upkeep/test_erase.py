import random
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import count
from types import SimpleNamespace

import msgspec
import pytest

import kernel
import projections
from kernel import Custom, Erased, Erasure, Note, Reply, Summary, ToolCall, UserTurn
from kernel.events import Wire
from kernel.folds.history import RESTATES
from kernel.formats import FORMATS
from kernel.log import journal_of, withdraw_note
from kernel.runs.notes import notebook
from kernel.store.sqlite import store as sqlite_store
from kernel.upkeep import erase
from kernel.upkeep.erase import expire
from tests import processes
from tests.kernel.upkeep.samples import converse, found_in, heard, holding, tamper

MARK = "zqmarker"
LONG_AGO = "2020-01-01"


def events(chat):
    return [record.event for record in chat.events()]


def erased(chat):
    return [record.seq for record in chat.events() if isinstance(record.event, Erased)]


def test_an_event_keeps_only_its_place_tag_and_call(log, chat):
    converse(chat, 1)
    report = log.erase(session="chat", seq=4)
    assert (report.events, report.sessions, report.dry_run) == (1, ["chat"], False)
    assert events(chat)[3] == Erased("tool_result", 3)
    assert events(chat)[-1] == Erasure(((4, 4),))
    assert chat.pending() == []
    log.erase(session="chat", seq=1)
    row = journal_of(log).store.rows_of("chat", 0, 1, 1)[0][1]
    assert (row.body, row.salt, row.key) == (None, None, None)
    assert (log.verify().ok, log.verify().erased) == (True, 2)


def test_equal_secrets_leave_different_digests(log, chat):
    chat.append(UserTurn("1234"), UserTurn("1234"))
    log.erase(session="chat")
    assert len({row.digest for _, row in journal_of(log).store.rows_of("chat", 0, 2, 2)}) == 2


def test_a_shared_event_goes_from_every_fork_with_the_summaries_that_cover_it(log, chat):
    converse(chat, 2)
    chat.append(Summary("first run", upto=5), Summary("both runs", upto=10))
    early, late = chat.fork(5, "early"), chat.fork(id="late")
    deep = late.fork(id="deep")
    deep.append(Summary("again", upto=10))
    report = log.erase(session="deep", seq=6)
    assert (report.events, report.summaries, report.sessions) == (3, 2, ["chat", "deep", "late"])
    assert [erased(s) for s in (chat, early, late, deep)] == [[6, 12], [], [6, 12], [6, 12, 15]]
    assert events(deep)[-1] == Erasure(((6, 6), (12, 12), (15, 15)))
    assert log.verify().ok


def test_a_summary_takes_with_it_those_made_from_it(log, chat):
    converse(chat, 2)
    chat.append(Summary("first run", upto=5), Summary("both runs", upto=10))
    log.erase(session="chat", seq=11)
    assert erased(chat) == [11, 12]


def test_erasing_a_fork_leaves_its_parent_and_says_so(log, chat):
    converse(chat, 1)
    chat.fork(id="branch").user("mine")
    report = log.erase(session="branch")
    assert (erased(chat), erased(log.session("branch"))) == ([], [7])
    assert 'belong to session "chat"' in report.remains[-1]


def test_nothing_undone_or_withdrawn_comes_back(log, chat):
    converse(chat, 2)
    chat.undo()
    withdraw_note(log, chat.note("Old rule.", scope="project").position)
    for seq in (11, 13):
        with pytest.raises(kernel.InvalidInput, match="has to stay"):
            log.erase(session="chat", seq=seq)
    log.erase(session="chat", seq=6)
    assert "question 1" not in projections.history(chat).transcript()


def test_a_claimed_call_stays_uncertain(log, chat):
    chat.append(UserTurn("pay"), ToolCall("pay", {}), kernel.ToolStarted(2, "key"))
    log.erase(session="chat", seq=3)
    with pytest.raises(kernel.UncertainCall):
        chat.run_tools({"pay": pytest.fail})


def test_a_context_built_before_an_erasure_cannot_be_answered(log, chat):
    chat.user("my secret")
    branch = chat.fork()
    context = projections.context(branch)
    log.erase(session="chat", seq=1)
    with pytest.raises(kernel.Conflict):
        branch.record({"role": "assistant", "content": "your secret"}, context=context)


@pytest.mark.parametrize("seq", [1, 2, 3, 4, 5, 6, 10, None])
def test_what_remains_is_a_valid_request(rules, seq):
    log = kernel.open(":memory:")
    converse(chat := log.session("chat"), 2)
    log.erase(session="chat", seq=seq)
    chat.user("and now?")
    for format in FORMATS:
        for conversation in projections.history(chat), projections.context(chat, budget=4000):
            assert rules.problems(format, conversation.to(format)) == []


def test_events_that_quote_the_text_are_pointed_out(log, chat):
    chat.append(Reply("4471 came earlier"), UserTurn("비밀번호는 4471입니다"), Reply("Noted."))
    chat.append(ToolCall("unlock", {"pin": 4471}), kernel.ToolResult("ok", call=4))
    chat.fork(3, "branch").reply("So 4471 it is.")
    quoted = log.erase(session="chat", seq=2).quoted
    assert [(place.session, place.seq) for place in quoted] == [
        ("chat", 1),
        ("chat", 4),
        ("branch", 5),
    ]


def test_the_memory_calls_that_repeat_an_erased_note_go_with_it_and_no_others(log, chat):
    def use(session, tool, **arguments):
        session.append(UserTurn("go"), ToolCall(tool, arguments))
        session.run_tools(projections.memory_tools(session, approve=True))

    use(chat, "append_memory", scope="project", text=f"Ask {MARK}")
    chat.append(Summary("Nothing but small talk", upto=5), UserTurn("Nothing but small talk"))
    use(log.session("other", user="lee"), "read_memory", scope="project")
    (note,) = projections.notes(log, "project")
    report = log.erase(session="chat", seq=note.seq)
    assert (erased(chat), erased(log.session("other"))) == ([2, note.seq, 6], [4])
    assert (report.summaries, report.quoted) == (1, [])


@pytest.mark.parametrize(("session", "seq"), [("chat", 1), ("chat", 4), ("branch", 7)])
def test_an_event_goes_with_the_copies_that_an_adapter_restated(log, chat, session, seq):
    again = UserTurn(MARK, wire=Wire("langchain", {RESTATES: 1}))
    chat.append(UserTurn(MARK), Reply("ok"), kernel.Retraction(1, 2), again)
    branch = chat.fork(id="branch")
    branch.append(kernel.Retraction(4, 4), again)
    chat.user(MARK)
    report = log.erase(session=session, seq=seq)
    assert (erased(chat), erased(branch)) == ([1, 4], [1, 4, 7])
    assert [(place.session, place.seq) for place in report.quoted] == [("chat", 5)]
    assert log.verify().ok


def test_a_summary_or_the_review_of_a_note_does_not_keep_a_session_alive(log, chat):
    notes = Note("Uses uv", "project", held=True), Note("Uses pip", "project")
    _, held, wrong = chat.append(UserTurn("hi"), *notes, at=LONG_AGO)
    chat.append(Summary("A greeting.", upto=1))
    kernel.approve_note(log, held.position)
    withdraw_note(log, wrong.position)
    log.erase(before="90d")
    assert erased(chat) == [1, 3, 4]
    assert [note.text for note in projections.notes(log, "project")] == ["Uses uv"]


def test_a_reply_that_was_shown_an_erased_note_is_pointed_out(log, chat):
    log.session("kim-1", user="kim").note("The door code is 4471.", scope="project")
    chat.user("Code?")
    chat.record({"role": "assistant", "content": "4471."}, context=projections.context(chat))
    assert [(place.session, place.seq) for place in log.erase(user="kim").quoted] == [("chat", 2)]


def test_a_dry_run_says_the_same_and_changes_nothing(log, chat):
    converse(chat, 1)
    digest, plan = log.verify().digest, log.erase(session="chat", dry_run=True)
    assert (log.verify().digest, erased(chat)) == (digest, [])
    assert log.erase(session="chat") == msgspec.structs.replace(plan, dry_run=False)
    assert log.erase(session="chat").events == 0


@pytest.mark.parametrize(
    "wrong",
    [
        {},
        {"seq": 1},
        {"seq": 1, "user": "kim"},
        {"session": ""},
        {"user": ""},
        {"user": 0},
        {"before": ""},
        {"before": 0},
        {"before": True},
        {"before": "90"},
        {"before": "2999-01-01"},
        {"session": "chat", "seq": 0},
        {"session": "chat", "seq": "1"},
        {"session": "chat", "seq": 9},
        {"session": "cha"},
        {"session": "chat", "user": "lee"},
    ],
)
def test_a_slip_erases_nothing(wrong):
    log = kernel.open(":memory:")
    log.session("chat", user="kim").user("keep me")
    with pytest.raises((kernel.InvalidInput, kernel.NotFound)):
        log.erase(**wrong)
    assert log.erase(user="kin").events == 0
    assert events(log.session("chat")) == [UserTurn("keep me")]


def test_idle_sessions_go_but_for_notes_in_force_and_what_a_live_fork_builds_on(log):
    old, live = log.session("old", user="kim"), log.session("live")
    notes = [Note("Kept.", "user"), Note("Withdrawn.", "user"), kernel.Retraction(4, 4, "user")]
    old.append(UserTurn("shared"), Reply("not shared"), *notes, at=LONG_AGO)
    old.fork(1, "branch")
    live.user("today")
    live.append(Custom("backdated"), at=LONG_AGO)
    report = log.erase(before="30d")
    assert (report.events, report.spared, report.sessions) == (2, 2, ["old"])
    assert (erased(old), erased(live), old.user_id) == ([2, 4], [], "kim")
    assert [note.text for note in projections.notes(log, "user", user="kim")] == ["Kept."]
    # The record of an erasure does not make a session live again.
    assert log.erase(before=datetime.now(UTC) + timedelta(seconds=1), user="kim").events == 1
    assert (erased(old), erased(live)) == ([1, 2, 4], [])


def test_a_score_does_not_put_off_retention(log):
    old = log.session("old")
    old.append(UserTurn("a"), Reply("b"), at=LONG_AGO)
    old.score("judge", 1, comment="about a")
    log.erase(before="30d")
    assert erased(old) == [1, 2, 3]


def test_retention_with_nothing_to_erase_keeps_derived_data(path):
    with kernel.open(path) as log:
        log.session().user(MARK)
        projections.runs(log)
        derived = path.with_name("log.db-derived")
        assert (expire(journal_of(log), "30d").events, derived.exists()) == (0, True)
        assert (expire(journal_of(log), "30d", unfinished=True).events, derived.exists()) == (
            0,
            False,
        )


def test_masked_arguments_are_forgotten_too():
    log = kernel.open(":memory:", redact=True)
    log.session("chat").append(ToolCall("log_in", {"password": "hunter2hunter2"}))
    assert journal_of(log).unmasked
    log.erase(session="chat")
    assert not journal_of(log).unmasked


def two_users(log, runs):
    """Interleaved, so that their rows share pages and the indexes split."""
    for number in range(runs):
        gone = log.session(f"a{number % 5}", user=f"{MARK}@example.com")
        converse(gone, 1, f"{MARK} {number} " * (1 + number % 9))
        converse(log.session(f"b{number % 5}", user="lee"), 1, f"stock {number}")
    gone.append(UserTurn(f"{MARK} " * 3000, tags={"who": MARK}), kernel.State("app", MARK, MARK))
    gone.note(f"Likes {MARK}.", scope="user")
    notebook(journal_of(log), gone.user_id).append(kernel.Note(f"Born in {MARK}.", "user"))
    branch = gone.fork(5, "branch")
    converse(branch, 2, f"{MARK} instead")
    assert projections.compact(branch, over=1, summarize=lambda *_, **__: f"All {MARK}")
    assert projections.search(log, MARK)
    assert projections.runs(log).total


def others(log):
    return [list(log.session(f"b{number}").events()) for number in range(5)]


def test_an_erased_user_is_gone_and_others_are_unchanged(log):
    two_users(log, runs=5)
    before = others(log)
    assert log.erase(user=f"{MARK}@example.com").notes == 2
    assert MARK not in repr(
        [journal_of(log).store.sessions(), journal_of(log).store.rows_after(0, 1000)]
    )
    assert (others(log), log.verify().ok) == (before, True)
    assert not projections.search(log, MARK)
    assert projections.search(log, "stock")
    log.session("a0", user="next").user("The id is free again.")


def test_no_byte_of_an_erased_user_is_left_while_another_process_has_the_log_open(path, tmp_path):
    def agent():
        with kernel.open(path) as log:
            assert projections.search(log, MARK)
            (tmp_path / "ready").touch()
            processes.until((tmp_path / "erased").exists)
            assert not projections.search(log, MARK)
            log.session("b0").user("still writing")

    with kernel.open(path, durability="normal") as log:
        two_users(log, runs=60)
        before, other = others(log), processes.start(agent)
        processes.until((tmp_path / "ready").exists)
        assert len(holding(path.parent, MARK)) >= 2
        log.erase(user=f"{MARK}@example.com")
        left, after = holding(path.parent, MARK), others(log)
        (tmp_path / "erased").touch()
        assert (processes.wait(other), left, after) == (0, [], before)
        assert holding(path.parent, MARK) == []


def test_no_trace_stays_in_pages_that_were_split(path):
    chance = random.Random(1)
    with kernel.open(path, durability="normal") as log:
        for _ in range(600):
            user = chance.choice([MARK, "lee"])
            chat = log.session(str(chance.random()), user=user)
            chat.append(UserTurn(user), key=user + "k" * chance.randrange(100))
        log.erase(user=MARK)
        assert holding(path.parent, MARK) == []


@pytest.mark.parametrize("seed", [1, 2])
def test_appends_forks_and_erasures_in_any_order_leave_no_byte(path, seed, monkeypatch):
    monkeypatch.setattr(erase, "_ROWS", 40)
    chance, numbers = random.Random(seed), count()
    users, chats, texts = [], [], {}

    def marker():
        return f"zq{next(numbers):05}x"

    def grow():
        if len(users) < 4:
            users.append(marker())
        if not chats or chance.random() < 0.2:
            chats.append(log.session(str(chance.random()), user=chance.choice(users)))
        elif chance.random() < 0.1:
            chats.append(chance.choice(chats).fork(id=str(chance.random())))
        chat = chats[-1] if not any(chats[-1].events(last=1)) else chance.choice(chats)
        mark, size = marker(), chance.choice([1, 3, 20, 100, 900])
        (record,) = chat.append(UserTurn(f"{mark} " * size), key=mark * chance.randint(1, 12))
        texts[mark] = (chat.id, record.seq, chat.user_id)

    with kernel.open(path, durability="normal") as log:
        for _ in range(12):
            for _ in range(70):
                grow()
            id, seq, user = chance.choice(list(texts.values()))
            wanted, width = chance.choice(
                [({"session": id, "seq": seq}, slice(2)), ({"session": id}, slice(1))]
                + [({"user": user}, slice(2, 3))] * 2
            )
            log.erase(**wanted)
            texts = {mark: at for mark, at in texts.items() if at[width] != (id, seq, user)[width]}
            if "user" in wanted:
                users.remove(user)
                chats = [chat for chat in chats if chat.user_id not in (user, None)]
            assert found_in(path.parent, "zq[0-9]{5}x") - set(users) == set(texts)
        assert log.verify().ok


def test_pages_that_agents_write_during_the_clean_up_are_cleaned_too(path, monkeypatch):
    chance, sweep = random.Random(1), sqlite_store.zero_unused

    def write(users, sessions=100):
        for _ in range(sessions):
            user = chance.choice(users)
            chat = other.session(str(chance.random()), user=user)
            chat.append(UserTurn(user), key=user + "k" * chance.randrange(100))

    def sweep_after_writes(file, size, numbers):
        if isinstance(numbers, range):
            write(["lee"])
            with closing(sqlite3.connect(path)) as outsider:
                _, waiting, moved = outsider.execute("PRAGMA wal_checkpoint").fetchone()
            assert (waiting > 0, moved) == (True, 0)
        sweep(file, size, numbers)

    with kernel.open(path) as log, kernel.open(path, durability="normal", timeout=1) as other:
        write([MARK, "lee"], 1000)
        monkeypatch.setattr(sqlite_store, "zero_unused", sweep_after_writes)
        log.erase(user=MARK)
        assert holding(path.parent, MARK) == []
        write(["lee"])
        assert (holding(path.parent, MARK), log.verify().ok) == ([], True)


@pytest.mark.posix("POSIX locks")
def test_an_erasure_leaves_this_process_its_locks_on_the_file(path):
    with kernel.open(path) as agent:
        agent.session("chat").user(MARK)
        with kernel.open(path) as log:
            log.erase(session="chat")
        # SQLite's last connection to a file deletes the WAL.
        last = (
            "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.execute('ANALYZE sessions')"
        )
        subprocess.run([sys.executable, "-c", f"{last}; c.close()", path], check=True)
        assert path.with_name("log.db-wal").exists()


@pytest.fixture
def between_batches(monkeypatch):
    """Erasures take two rows at a time. Each function in this list is called in one pause."""
    steps = []
    monkeypatch.setattr(erase, "_ROWS", 2)
    pause = SimpleNamespace(sleep=lambda _: steps and steps.pop(0)())
    monkeypatch.setattr(erase, "time", pause)
    return steps


def test_what_a_user_adds_between_batches_goes_too_and_no_key_is_forgotten(log, between_batches):
    chat = log.session("chat", user="kim")
    converse(chat, 2, MARK)
    between_batches += [
        lambda: chat.fork(9, "branch").append(Summary(MARK, upto=9)),
        lambda: log.session("new", user="kim").user(MARK),
        lambda: log.session("other", user="lee").user("stays"),
    ]
    report = log.erase(user="kim")
    assert (between_batches, report.sessions) == ([], ["branch", "chat", "new"])
    assert (MARK in repr(list(log.read())), log.verify().ok) == (False, True)
    assert events(log.session("other")) == [UserTurn("stays")]
    for number in range(2):
        with pytest.raises(kernel.Conflict, match="has been erased"):
            chat.append(UserTurn(f"{MARK} {number}"), key=f"{MARK}-{number}")


def test_a_summary_that_a_new_fork_makes_between_batches_goes(log, chat, between_batches):
    converse(chat, 1, MARK)
    between_batches.append(lambda: chat.fork(5, "branch").append(Summary(MARK, upto=5)))
    log.erase(session="chat")
    assert MARK not in repr(list(log.read()))


def test_retention_spares_a_session_that_comes_back_into_use_meanwhile(log, between_batches):
    chats = [log.session(name) for name in "abcd"]
    for chat in chats:
        chat.append(UserTurn("old"), Reply("old"), at=LONG_AGO)
    between_batches += [lambda: (chats[0].user("new"), chats[1].user("new"), chats[2].fork())]
    assert log.erase(before="30d").sessions == ["a", "d"]
    assert [erased(chat) for chat in chats] == [[1, 2], [], [], [1, 2]]


def test_agents_append_while_a_user_is_erased(log, target):
    converse(log.session("gone", user=MARK), 20, MARK)
    stop = threading.Event()

    def write(name):
        with kernel.open(target) as own:
            chat, written = own.session(name), 0
            while not stop.wait(0.002):
                written = chat.user("stock").seq
            return written

    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(write, name) for name in "ab"]
        try:
            processes.until(lambda: all(events(log.session(name)) for name in "ab"))
            assert [log.erase(user=MARK).events for _ in range(3)] == [100, 0, 0]
        finally:
            stop.set()
    assert [len(events(log.session(name))) for name in "ab"] == [w.result() for w in writers]
    assert log.verify().ok


def test_a_long_chain_of_sub_agents_is_erased():
    with kernel.open(":memory:") as log:
        chat = log.session("top")
        for _ in range(sys.getrecursionlimit()):
            chat = chat.child("helper")
        chat.user(MARK)
        log.erase(session="top")
        assert erased(chat) == [2]


def test_a_search_result_goes_with_what_it_showed_and_no_other(log):
    def search(name, user, query):
        chat = log.session(name, user=user)
        chat.append(UserTurn("go"), ToolCall("search_memory", {"query": query}))
        (result,) = chat.run_tools(projections.memory_tools(chat))
        assert query in result.event.text
        chat.append(Summary(result.event.text, upto=result.seq))
        return chat

    long = " ".join(f"filler{n}" for n in range(400))
    log.session("monday", user="kim").append(UserTurn(f"{long} crate {long}"), Reply("Yes"))
    log.session("sunday", user="kim").user("Yes, a pallet")
    log.session("lees", user="lee").user(f"{long} crate {long}")
    chats = search("a", "kim", "crate"), search("b", "kim", "pallet"), search("c", "lee", "crate")
    log.erase(session="monday")
    assert [erased(chat) for chat in chats] == [[4, 5], [], []]


def test_a_result_goes_with_the_copy_that_an_equal_call_was_given(log, chat):
    for _ in range(2):
        chat.append(UserTurn("pay"), ToolCall("pay", {}))
        (result,) = chat.run_tools({"pay": lambda: MARK})
    assert result.event.repeats.seq == 2
    log.erase(session="chat", seq=4)
    assert erased(chat) == [4, result.seq]


def test_a_reader_in_the_way_is_reported_and_erasing_again_finishes(path):
    with kernel.open(path, timeout=0.1) as log:
        log.session("chat", user=MARK).user(MARK)
        with closing(sqlite3.connect(path, isolation_level=None)) as reader:
            reader.executescript("BEGIN; SELECT * FROM events")
            with pytest.raises(kernel.ErasureIncomplete, match="reader"):
                log.erase(user=MARK)
        assert holding(path.parent, MARK)
        log.erase(user=MARK)
        assert holding(path.parent, MARK) == []


@pytest.mark.parametrize("step", ["_record", "_clean_up"])
def test_an_erasure_that_is_killed_is_finished_by_the_next(path, step):
    def die():
        setattr(kernel.upkeep.erase, step, lambda *_: processes.kill())
        kernel.open(path).erase(user=MARK)

    with kernel.open(path) as log:
        log.session("chat", user=MARK).user(MARK)
        projections.search(log, MARK)
        assert processes.wait(processes.start(die)) == -9
        assert log.verify().ok
        assert holding(path.parent, MARK)
        log.erase(user=MARK)
        assert holding(path.parent, MARK) == []
        assert events(log.session("chat")) == [Erased("user"), Erasure(((1, 1),))]


def test_rows_that_cannot_be_reached_stop_an_erasure(path):
    with kernel.open(path) as log:
        converse(log.session("chat"), 1)
    tamper(path, "UPDATE events SET session = 'chaX' WHERE seq = 3")
    with kernel.open(path) as log, heard(), pytest.raises(kernel.CorruptLog, match="nothing was"):
        log.erase(session="chat")


def test_a_read_only_log_is_not_erased(target, log, chat):
    chat.user("keep me")
    with kernel.open(target, read_only=True) as reader, pytest.raises(kernel.ReadOnlyLog):
        reader.erase(session="chat")
