import pytest

from kernel import Decision, Done, Failure, Reply, ToolCall, ToolResult, UserTurn
from kernel.folds.state import fold

ASK, SAY, CALL = UserTurn("Go."), Reply("Done."), ToolCall("pay", {})
RESULT, BOOM = ToolResult("ok", call=3), Failure("boom")


@pytest.mark.parametrize(
    ("steps", "status", "done"),
    [
        ([], "unfinished", False),
        ([SAY], "completed", True),
        ([SAY, CALL], "unfinished", False),
        ([SAY, CALL, RESULT], "unfinished", False),
        ([SAY, CALL, RESULT, SAY], "completed", True),
        ([SAY, CALL, RESULT, Done()], "completed", True),
        ([SAY, CALL, SAY], "unfinished", False),
        ([Reply("", stop="paused")], "unfinished", False),
        ([Reply("", stop="error")], "failed", True),
        ([Reply("No.", stop="refusal"), CALL], "completed", True),
        ([BOOM], "failed", False),
        ([BOOM, SAY], "completed", True),
        ([SAY, BOOM], "completed", True),
        ([SAY, Failure("refused", overrules=True)], "failed", True),
        ([SAY, ToolCall("mail", {}, direct=True, afterwards=True), RESULT], "completed", True),
    ],
)
def test_the_status_of_a_run(given, steps, status, done):
    state = fold(given(ASK, *steps))
    assert (state.status, state.done) == (status, done)


def test_a_user_turn_begins_afresh(given):
    state = fold(given(ASK, SAY, CALL, BOOM, ASK))
    assert (state.turn, state.run, state.status, state.unanswered) == (5, 2, "unfinished", [])


def test_allowing_an_earlier_runs_call_reopens_this_one_until_the_model_has_answered(given):
    records = given(ASK, SAY, CALL, ASK, SAY, Decision(3, True, due=True), RESULT, SAY)
    assert [fold(records[:upto]).done for upto in (5, 6, 7, 8)] == [True, False, False, True]


def test_folding_in_parts_gives_the_same_and_leaves_the_first_state_alone(given):
    records = given(ASK, SAY, CALL, RESULT, SAY)
    first = fold(records[:3])
    assert fold(records[3:], first) == fold(records)
    assert first == fold(records[:3])
