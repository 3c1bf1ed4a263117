import json
import random
import unicodedata
from datetime import UTC, date, datetime, timedelta
from statistics import mean

import pytest

import kernel
from benchmarks import recall
from kernel import (
    Failure,
    Note,
    Reply,
    ToolCall,
    ToolResult,
    UserTurn,
    approve_note,
    correct_note,
    withdraw_note,
)
from kernel.log import journal_of
from projections import memory_tools, search
from projections.memory.ranking import named_period


def texts(source, query, **options):
    return [hit.text for hit in search(source, query, **options)]


def marked(hit):
    return [hit.text[start:end] for start, end in hit.matches]


def nfd(text):
    return unicodedata.normalize("NFD", text)


FOUND = [
    ("재고", "남은 재고가 없습니다", "재고가"),
    ("재고를", "재고는 열두 상자", "재고는"),
    ("재고", "창고재고현황 보고", "창고재고현황"),
    ("4471", "품번 4471은 단종", "4471"),
    ("4471은", "SKU-4471 shipped", "4471"),
    ("4471", "see item4471", "item4471"),
    (nfd("환불"), "환불을 원해요", "환불을"),
    ("환불했나요", nfd("어제 환불이 됐다"), nfd("환불이")),
    ("차", "새 차를 샀다", "차를"),
    ("회의", "정기회의 일정", "정기회의"),
    ("uv", "우리는 UV를 쓴다", "UV"),
    ("refunds", "It was refunded.", "refunded"),
    ("buy", "Kim bought it", "bought"),
    ("cafe", nfd("Le Café"), nfd("Café")),
    ("kim", "Kim’s order", "Kim’s"),
    ("20000", "costs 20,000 won", "20,000"),
    ("ａｂｃ", "abc", "abc"),
    ("在庫", "倉庫の在庫を確認", "在庫"),
    ("склад", "Наш СКЛАД", "СКЛАД"),
    ("हिन्दी", "मुझे हिन्दी पसंद", "हिन्दी"),
    ("who", "The Who", "Who"),
    ("needle", "a\0 \ud800needle", "needle"),
]


def test_words_are_found_as_people_type_them(log):
    for number, (query, text, word) in enumerate(FOUND):
        chat = log.session(f"s{number}")
        chat.append(UserTurn(text), Reply("Nothing to see. 상관없는 말입니다."))
        assert [(hit.text, marked(hit)) for hit in search(chat, query)] == [(text, [word])], query


def test_a_shared_ending_is_no_match(chat):
    chat.user("배송했습니다")
    assert texts(chat, "환불했습니다") == []


def test_any_query_is_safe(chat):
    chat.user("don't use a-b")
    pieces = [*"\"'*^-+:(){}\\%_&|!<>\0\ud800 ", "AND", "NEAR(", "İ", "ﷺ", "½", "ͺ", "\u0301", "ㅤ"]
    pieces += ["ﹰ", "ﾞ", "ำ", "⑴", "⒈", "🄂", "ŉ", "2023-13-45", "0월", "31 Feb", "x" * 3000]
    chance = random.Random(7)
    queries = ["".join(chance.choices(pieces, k=chance.randrange(6))) for _ in range(60)] + pieces
    for query in [*queries, " ".join(map(str, range(100, 5000)))]:
        assert texts(chat.log, f"{query} b") == ["don't use a-b"]
    chat.log.session("odd").user(" ".join(queries))
    assert texts(chat, "don't") == texts(chat, "a-b") == ["don't use a-b"]
    assert texts(chat, "") == texts(chat, "?!") == []


def test_it_searches_a_session_a_user_or_the_log(log):
    for session, user in [("a", "kim"), ("b", "kim"), ("c", "lee"), ("kim", None)]:
        log.session(session, user=user).user("the refund")

    def found(source, **options):
        return sorted(hit.session for hit in search(source, "refund", **options))

    assert found(log.session("a")) == ["a"]
    assert found(log.session("kim")) == ["kim"]
    assert found(log, user="kim") == ["a", "b"]
    assert found(log) == ["a", "b", "c", "kim"]
    assert found(log, user="nobody") == found(log.session("new")) == found(log, limit=0) == []
    assert found(log, limit=1) == ["kim"]
    with pytest.raises(kernel.WrongUser):
        found(log.session("a"), user="lee")


@pytest.mark.parametrize(
    "wrong", [{"query": None}, {"limit": -1}, {"user": ""}, {"log_or_chat": 1}]
)
def test_wrong_arguments_are_refused(wrong):
    with kernel.open(":memory:") as log, pytest.raises(kernel.InvalidInput):
        search(**{"log_or_chat": log, "query": "a", **wrong})


def test_results_are_found_as_they_read(chat):
    chat.append(ToolCall("look", {}, id="1"), ToolResult({"text": "first\nsecond"}, id="1"))
    chat.append(ToolCall("look", {}, id="2"), ToolResult(json.dumps({"품목": "볼트"}), id="2"))
    assert [(hit.seq, hit.kind) for hit in search(chat, "second")] == [(2, "result")]
    assert texts(chat, "볼트") == ['{"품목": "볼트"}']


def test_a_long_text_gives_the_stretch_that_matches_best(chat):
    filler = " ".join(f"word{number}" for number in range(5000))
    chat.user(f"the pallet {filler} the blue pallet is in Busan {filler}")
    (hit,) = search(chat, "blue pallet")
    assert "the blue pallet is in Busan" in hit.text and len(hit.text) <= 1002
    assert marked(hit) == ["blue", "pallet"]
    assert len(search(chat.log, "word4999")) == 1


def test_undone_turns_are_not_found(chat):
    chat.append(UserTurn("ship to Busan"), Reply("Busan it is"))
    assert len(texts(chat, "busan")) == 2
    chat.undo()
    chat.user("not Busan")
    assert texts(chat, "busan") == texts(chat.log, "busan") == ["not Busan"]


def test_a_fork_finds_the_past_that_it_shares_and_has_its_own_undos(chat):
    chat.append(UserTurn("crate one"), UserTurn("crate two"))
    fork = chat.fork()
    undoing = fork.fork()
    undoing.undo()
    chat.undo(2)
    chat.user("crate three")
    assert sorted(texts(fork, "crate")) == ["crate one", "crate two"]
    assert texts(undoing, "crate") == ["crate one"]
    assert texts(chat, "crate") == ["crate three"]


def test_only_notes_in_force_are_found(chat):
    log = chat.log
    (held,) = chat.append(Note("deploy with make", "project", held=True))
    fork = chat.fork()
    assert texts(log, "deploy") == texts(fork, "deploy") == []
    approve_note(log, held.position)
    assert texts(log, "deploy") == texts(fork, "deploy") == ["deploy with make"]
    corrected = correct_note(log, held.position, "deploy with just")
    assert (texts(log, "deploy"), texts(fork, "deploy")) == (["deploy with just"], [])
    withdraw_note(log, corrected.position)
    assert texts(log, "deploy") == []


def test_what_was_erased_is_not_found(chat):
    chat.user("crate one")
    note = chat.note("crate two", scope="project")
    assert len(texts(chat, "crate")) == 2
    chat.log.erase(session=chat.id, seq=note.seq)
    assert texts(chat, "crate") == ["crate one"]


def test_a_rare_word_and_a_matching_question_lift_a_text(chat):
    for number in range(5):
        chat.append(UserTurn(f"the order {number} is fine"), Reply("good"))
    chat.append(UserTurn("which carrier takes it?"), Reply("the order goes by Hanjin"))
    for number in range(5):
        chat.append(UserTurn("next"), Reply(f"the order {number} is packed"))
    assert set(texts(chat, "carrier order", limit=2)) == {
        "which carrier takes it?",
        "the order goes by Hanjin",
    }


@pytest.mark.parametrize("when", ["in May", "on 8 May 2023", "May 8th", "2023-05", "5월 8일에"])
def test_a_named_date_lifts_the_texts_of_that_time(when):
    with kernel.open(":memory:") as log:
        for month in (3, 5, 7):
            log.session().append(UserTurn("a refund"), at=datetime(2023, month, 8, tzinfo=UTC))
        assert search(log, f"refund {when}")[0].at.month == 5
        assert search(log, "may I get a refund")[0].at.month == 7


@pytest.mark.parametrize(
    ("words", "first", "days"),
    [("last month", (2, 1), 29), ("지난주에", (3, 4), 7), ("어제", (3, 12), 1)],
)
def test_a_relative_date_is_counted_from_today(words, first, days):
    period = named_period(words, date(2024, 3, 13))
    assert (period.first, period.last - period.first) == (date(2024, *first), timedelta(days - 1))


def test_catching_up_in_steps_ranks_as_a_rebuild_does(log):
    chance, words = random.Random(3), ["crate", "pallet", "busan", "재고가", "why?"]
    for _ in range(40):
        chat = log.session(chance.choice("ab"))
        chat.user(" ".join(chance.choices(words, k=3)))
        if chance.random() < 0.2:
            chat.undo()
        if chance.random() < 0.3:
            search(log, "crate")
    stepwise = search(log, "crate 재고", limit=50)
    journal_of(log).store.derived().drop()
    assert stepwise and search(log, "crate 재고", limit=50) == stepwise


def test_search_reads_a_read_only_log(path):
    with kernel.open(path) as log:
        log.session().user("crate")
    with kernel.open(path, read_only=True) as log:
        assert texts(log, "crate") == ["crate"]


def test_the_held_out_conversations_give_most_of_their_evidence(corpus):
    held_out = json.loads((corpus / "data" / "locomo.json").read_bytes())[recall.TUNED_ON :]
    assert mean(share for each in held_out for share in recall.evidence_found(each)) >= 0.87


def test_calls_and_failures_are_found_by_a_person_and_not_recalled_to_a_model(log):
    chat = log.session("shop", user="kim")
    chat.append(
        UserTurn("Where is it?"),
        *(ToolCall("find", {"order": 1018, "memo": "문\n앞"}), ToolResult("ok", name="find")),
        ToolCall("append_memory", {"text": "order 1018"}),
        Failure("no carrier for 1018"),
    )
    assert {hit.kind: marked(hit) for hit in search(log, "1018")} == {
        "call": ["1018"],
        "failure": ["1018"],
    }
    assert [hit.seq for hit in search(log, "1018 앞")] == [2, 5]
    later = memory_tools(log.session("later", user="kim"))
    assert later.search_memory("1018").startswith("Nothing found")
    log.erase(session="shop", seq=2)
    assert texts(log, "1018") == ["no carrier for 1018"]
    chat.undo()
    assert texts(log, "1018") == []
