import random
import shutil
from datetime import UTC, datetime

import pytest
from sqlalchemy import inspect

import kernel
import projections
from kernel import Reply, ToolCall, ToolResult, UserTurn
from kernel.files.whole_log import copy_log
from kernel.log import journal_of
from kernel.store.sqlite.derived import SQLiteDerived
from kernel.upkeep import erase
from kernel.upkeep.recover import recover
from projections.memory import index
from tests import processes
from tests.kernel.upkeep.samples import converse, holding, tamper

# No other term begins as it does, so an index that shares prefixes still spells it out.
MARK = "zqmark"
WORDS = ["crate", "pallet", "refund", "환불", "재고가", "order?", "bolt"]


def hits(log):
    return [projections.search(log, word, user=user) for word in WORDS for user in (None, "lee")]


def assert_as_rebuilt(log):
    kept = hits(log)
    journal_of(log).store.derived().drop()
    assert kept == hits(log)


def traces(log):
    """Where derived data holds the mark: in files, which also keep what was deleted."""
    derived = journal_of(log).store.derived()
    if isinstance(derived, SQLiteDerived):
        return holding(journal_of(log).store.files()[0].parent, MARK)
    with derived.writing() as connection:
        run = connection.connection.driver_connection.execute
        run("RESET ROLE; CHECKPOINT")
        files = run(
            "SELECT relname, pg_read_binary_file(pg_relation_filepath(oid)) FROM pg_class "
            "WHERE relnamespace = current_schema()::regnamespace"
        )
        found = [name for name, data in files if data and MARK.encode() in data]
        samples = run("SELECT s::text FROM pg_stats s WHERE schemaname = current_schema()")
        return found + [text for (text,) in samples if MARK in text]


@pytest.fixture
def indexed(monkeypatch):
    """The texts that are put into the index from now on."""
    texts, topic = [], index.topic_term
    monkeypatch.setattr(index, "topic_term", lambda text: texts.append(text) or topic(text))
    return texts


def fill(log):
    converse(log.session("gone", user=MARK), 3, f"{MARK} crate")
    converse(log.session("stays", user="lee"), 3, "pallet crate")
    assert projections.search(log, MARK)
    assert projections.runs(log).total == 6


@pytest.mark.parametrize("seed", [1])
def test_searches_after_erasures_give_what_a_rebuild_would(log, seed):
    chance = random.Random(seed)
    chats = [log.session(f"s{n}", user=["kim", "lee"][n % 2]) for n in range(4)]
    for round in range(4):
        for _ in range(12):
            chat = chance.choice(chats)
            one, two = (" ".join(chance.choices(WORDS, k=chance.randint(1, 6))) for _ in "12")
            day = datetime(2024, 1, chance.randint(1, 2), tzinfo=UTC)
            chat.append(UserTurn(one), ToolCall("f", {}, "c"), ToolResult(two, id="c"), at=day)
            chance.choice([chat.undo, lambda: 0, lambda c=chat, text=one: c.reply(text)])()
            if chance.random() < 0.3:
                hits(log)
        chats.append(chat.fork(id=f"fork{round}"))
        said = [r for r in log.read() if isinstance(r.event, UserTurn | ToolCall | Reply)]
        for record in chance.sample(said, 2):
            log.erase(session=record.session, seq=record.seq)
        if round == 2:
            log.erase(user="kim")
        assert_as_rebuilt(log)


def test_the_index_loses_every_trace_and_is_not_built_again(log, indexed):
    fill(log)
    with journal_of(log).store.derived().writing() as connection:
        connection.exec_driver_sql("ANALYZE search_terms")
    assert traces(log)
    indexed.clear()
    log.erase(user=MARK)
    assert traces(log) == []
    with journal_of(log).store.derived().reading() as connection:
        assert not [name for name in inspect(connection).get_table_names() if "report" in name]
    log.session("stays").user("one more crate")
    assert {hit.session for hit in projections.search(log, "crate")} == {"stays"}
    assert len(indexed) == 1
    assert projections.runs(log).total == 7
    assert_as_rebuilt(log)


def test_erasure_after_erasure_leaves_no_term_behind(log, chat):
    for number in range(6):
        chat.user("crate")
        (record,) = chat.append(Reply(f"{MARK}{number}"))
        hits(log)
        log.erase(session="chat", seq=record.seq)
        assert traces(log) == []


def test_a_search_between_the_commit_and_the_clean_up_leaves_no_trace(log, monkeypatch, indexed):
    fill(log)
    indexed.clear()
    clear = erase.clear_derived
    monkeypatch.setattr(erase, "clear_derived", lambda *stores: (hits(log), clear(*stores)))
    log.erase(user=MARK)
    assert (traces(log), indexed) == ([], [])
    assert_as_rebuilt(log)


@pytest.mark.parametrize("when", ["before the commit", "before the vacuum"])
def test_a_clean_up_that_is_killed_is_finished_by_the_next(path, when):
    def keep_only(self, connection, prefixes):
        if when == "before the vacuum":
            connection.exec_driver_sql("COMMIT")
        processes.kill()

    def die():
        SQLiteDerived.keep_only = keep_only
        kernel.open(path).erase(user=MARK)

    with kernel.open(path) as log:
        fill(log)
        assert processes.wait(processes.start(die)) == -9
        assert traces(log)
        log.erase(user=MARK)
        assert traces(log) == []
        assert_as_rebuilt(log)


def test_a_copy_keeps_its_index_and_no_trace(log, target, tmp_path, indexed):
    with kernel.open(tmp_path / "source.db") as source:
        fill(source)
        copy_log(source, target)
        assert projections.search(log, MARK)
        source.erase(user=MARK)
        source.erase(session="stays", seq=4)
        copy_log(source, target)
        indexed.clear()
        assert traces(log) == []
        assert (hits(log), indexed) == (hits(source), [])


def test_a_nameless_result_of_an_erased_memory_call_is_indexed_as_in_a_rebuild(log, chat):
    chat.append(UserTurn("go"), ToolCall("read_memory", {}), ToolResult("crate", call=2))
    assert not projections.search(log, "crate")
    log.erase(session="chat", seq=2)
    assert_as_rebuilt(log)


def test_an_erasure_event_that_erased_nothing_hides_nothing(log, chat):
    chat.user("crate")
    hits(log)
    chat.append(kernel.Erasure(((1, 1), (-5, 2**62))))
    assert projections.search(log, "crate")


@pytest.mark.parametrize("how", ["restored", "recovered"])
def test_an_index_that_has_events_which_the_log_lost_is_dropped(path, tmp_path, how):
    with kernel.open(path) as log:
        log.session("chat").user("hello")
    shutil.copy(path, tmp_path / "earlier")
    with kernel.open(path) as log:
        log.session("chat").append(Reply(MARK), UserTurn("crate"))
        hits(log)
    if how == "restored":
        shutil.copy(tmp_path / "earlier", path)
    else:
        tamper(path, "DELETE FROM events WHERE seq = 2")
        recover(path)
    with kernel.open(path) as log:
        log.erase(session="chat", seq=1)
    assert [file for file in holding(path.parent, MARK) if "derived" in file] == []
