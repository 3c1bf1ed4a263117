import pytest

from kernel import (
    Custom,
    Decision,
    Fork,
    Instructions,
    Reply,
    Retraction,
    Summary,
    ToolCall,
    ToolResult,
    UserTurn,
)
from kernel.folds.history import history, outdates, runs, undo_of, visible, voids

ASK, SAY, CALL = UserTurn("Go."), Reply("Done."), ToolCall("pay", {})


def seqs(records):
    return [record.seq for record in records]


def left(records):
    return seqs(visible(reversed(records)))[::-1]


def test_an_undo_hides_its_range_and_itself(given):
    assert left(given(ASK, SAY, ASK, SAY, Retraction(3, 4, run=1), ASK)) == [1, 2, 6]


def test_a_later_undo_hides_what_lies_between_earlier_ones(given):
    records = given(ASK, SAY, ASK, Retraction(3, 3, run=1), ASK, Retraction(2, 5, run=1))
    assert left(records) == [1]


def test_withdrawing_a_note_hides_nothing(given):
    assert left(given(ASK, SAY, Retraction(2, 2, scope="user"))) == [1, 2, 3]


def test_undoing_a_run_spares_the_result_of_an_earlier_runs_call(given):
    records = given(ASK, CALL, ASK, ToolResult("ok", call=2), SAY, Retraction(3, 5, run=1))
    assert left(records) == [1, 2, 4]


def test_no_undo_hides_a_branch_point(given):
    assert left(given(ASK, CALL, ASK, Fork("other", 3), Retraction(3, 4, run=1))) == [1, 2, 4]


def test_the_history_leaves_out_what_is_not_said(given):
    aside = Instructions("Be brief."), Custom("noise"), Decision(1, True, "user")
    assert seqs(history(given(*aside, ASK, Instructions("Now!", inline=True), SAY))) == [4, 5, 6]


def test_a_call_has_one_result_and_no_late_one(given):
    late, result = ToolResult("a", call=2, late=True), ToolResult("b", call=2)
    assert seqs(history(given(ASK, CALL, late, result, result))) == [1, 2, 4]


def test_calls_inside_a_tool_are_there_only_if_asked_for(given):
    inner = ToolCall("fetch", {}, direct=True, parent=2)
    records = given(ASK, CALL, inner, ToolResult("in", call=3), ToolResult("out", call=2))
    assert seqs(history(records)) == [1, 2, 5]
    assert seqs(history(records, nested=True)) == [1, 2, 3, 4, 5]


def test_runs_come_newest_first_and_then_what_precedes_them(given):
    records = given(Instructions("Be brief."), ASK, SAY, ASK)
    assert [seqs(run) for run in runs(reversed(records))] == [[4], [2, 3], [1]]


@pytest.mark.parametrize(("first", "run"), [(4, None), (3, 1), (1, 0)])
def test_an_undo_names_the_run_that_it_leaves_current(given, first, run):
    assert undo_of(reversed(given(ASK, SAY, ASK, SAY)), first, 4) == Retraction(first, 4, run=run)


def test_a_summary_is_void_once_part_of_it_is_undone():
    assert voids(Retraction(4, 9), Summary("So far.", upto=4))
    assert not voids(Retraction(5, 9), Summary("So far.", upto=4))


def test_what_makes_a_models_answer_out_of_date():
    assert all(map(outdates, [ASK, SAY, Retraction(1, 2)]))
    assert not any(map(outdates, [Custom("noise"), ToolResult("ok"), Summary("So far.", 2)]))
