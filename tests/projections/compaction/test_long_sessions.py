from itertools import pairwise

import pytest

from benchmarks.context import play
from kernel import Reply, UserTurn
from projections import context
from tests.projections.compaction.sessions import OK, ask, fill, said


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
    rows, read = [], memory._store.read_session

    def counted(*arguments):
        rows.extend(found := read(*arguments))
        return found

    def measure(chat, **options):
        rows.clear()
        context(chat, **options)
        return len(rows)

    monkeypatch.setattr(memory._store, "read_session", counted)
    return measure


def test_it_reads_the_window_and_not_the_past(talk, rows_read):
    talk.append(UserTurn("My order number is A-7731."), Reply("Noted."))
    fill(talk, 1000)
    assert rows_read(talk, turns=3, summary=False) < 200
    for options in {"budget": 2000}, {"budget": 2000, "summary": False}, {"turns": 3}:
        assert rows_read(talk, **options) < 1800
    summary = said(ask(talk, budget=2000)[0])[1]
    assert "A-7731" in summary and "are not summarised" in summary
    assert rows_read(talk, budget=2000) < 150


def test_a_budget_that_holds_a_long_session_gets_all_of_it(talk):
    fill(talk, 300)
    assert said(context(talk, budget=100_000))[1] == "Question 1?"
