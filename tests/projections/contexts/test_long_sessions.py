from itertools import pairwise

import pytest

from benchmarks.context import play
from kernel import Reply, ToolCall, ToolResult, UserTurn
from kernel.log import journal_of
from projections import context
from tests.projections.contexts.sessions import OK, ask, fill, said


def test_over_500_turns_most_requests_begin_with_the_one_before(talk):
    talk.append(UserTurn("I am allergic to peanuts. 제 주문번호는 A-7731입니다."), Reply("Noted."))
    played = play(talk, 500, budget=8000)
    assert played.repeats >= 0.85 and max(played.tokens) <= 8000
    remembered = said(ask(talk, budget=8000)[0])[1]
    assert "allergic to peanuts" in remembered and "주문번호는 A-7731" in remembered


@pytest.mark.parametrize("summary", [True, False])
def test_the_start_holds_even_when_no_receipt_is_stored(talk, summary):
    fill(talk, 40)
    requests = []
    for number in range(40):
        talk.user(f"Question {number}?")
        requests.append(said(context(talk, budget=1500, summary=summary)))
        talk.record(OK)
    assert sum(b[: len(a)] == a for a, b in pairwise(requests)) >= 34


@pytest.fixture
def rows_read(memory, monkeypatch):
    """How many rows one context reads."""
    rows, read = [], journal_of(memory).store.fetch

    def counted(*arguments):
        rows.extend(found := read(*arguments))
        return found

    def measure(chat, **options):
        rows.clear()
        context(chat, **options)
        return len(rows)

    monkeypatch.setattr(journal_of(memory).store, "fetch", counted)
    return measure


def test_it_reads_the_window_and_not_the_past(talk, rows_read):
    talk.append(UserTurn("My order number is A-7731."), Reply("Noted."))
    talk.append(*[UserTurn("Well?"), Reply("Wait.")] * 4100)
    fill(talk, 10)
    assert rows_read(talk, turns=3, summary=False) < 200
    for options in {"budget": 2000}, {"budget": 2000, "summary": False}, {"turns": 3}:
        assert rows_read(talk, **options) < 2800
    summary = said(ask(talk, budget=2000)[0])[1]
    assert "A-7731" in summary and "are not summarised" in summary
    assert rows_read(talk, budget=2000) < 150


def test_the_first_summary_of_a_long_session_takes_in_its_middle(talk):
    chatter = [UserTurn("Well?"), Reply("Wait.")]
    talk.append(*chatter * 50, UserTurn("제 주문번호는 ZX-99812입니다."), *chatter * 700)
    summary = said(ask(talk, budget=2000)[0])[1]
    assert "ZX-99812" in summary and "not summarised" not in summary


def use_tools(chat, runs, rows, budget):
    """Each request of that many runs, whose tool lists that many orders."""
    for number in range(runs):
        chat.user(f"Page {number}?")
        yield said(context(chat, budget=budget))
        orders = [{"order": f"OR{number}x{row}", "sku": f"S{row}y{number}"} for row in range(rows)]
        chat.append(
            Reply(""), ToolCall("orders", {"page": number}, "c"), ToolResult(orders, id="c")
        )
        yield said(built := context(chat, budget=budget))
        chat.record(OK, context=built)


def test_many_ids_do_not_crowd_out_what_the_user_asked_for(talk):
    wishes = ["Hello.", "Book only aisle seats.", "기프트카드는 절대 쓰지 마세요."]
    talk.append(*(event for wish in wishes for event in (UserTurn(wish), Reply("Noted."))))
    *_, last = use_tools(talk, 15, rows=12, budget=1000)
    assert all(wish in last[1] for wish in wishes[1:])


def test_a_result_that_fills_the_budget_leaves_room_for_the_next_question(talk):
    fill(talk, 60)
    _, squeezed, after, _ = use_tools(talk, 2, rows=150, budget=2000)
    assert "[shortened" in squeezed[-1] and after[: len(squeezed)] == squeezed


def test_a_budget_that_holds_a_long_session_gets_all_of_it(talk):
    fill(talk, 300)
    assert said(context(talk, budget=100_000))[1] == "Question 1?"
