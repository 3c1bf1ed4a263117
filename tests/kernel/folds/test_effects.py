import pytest

from kernel import Erased, Reply, Retraction, ToolCall, ToolResult, ToolStarted, UserTurn
from kernel.folds.effects import Ledger, comparable, equal_to, precedent

ASK, SAY, CALL = UserTurn("Pay."), Reply(""), ToolCall("pay", {"order": 7})
# The first call is at seq 3.
CLAIMED = [ASK, SAY, CALL, ToolStarted(3, "key")]


@pytest.fixture
def effects(given):
    """The effects that a ledger keeps of these events. With `tries`, it keeps them all."""

    def of(*events, tries=(range(99),)):
        return Ledger("s", 1, tries).followed_by(given(*events), len(events), 1).effects

    return of


@pytest.mark.parametrize(
    ("then", "state"),
    [
        ([], "uncertain"),
        ([Retraction(1, 4, run=0)], "uncertain"),
        ([Erased("tool_result", 3)], "uncertain"),
        ([ToolResult(error="Unknown.", call=3, error_type="UncertainCall")], "uncertain"),
        ([ToolResult(error="No funds.", call=3)], "failed"),
        ([ToolResult("paid", call=3)], "succeeded"),
        ([ToolResult("paid", call=3), Retraction(1, 5, run=0)], "succeeded"),
    ],
)
def test_what_became_of_a_claimed_call(effects, then, state):
    assert effects(*CLAIMED, *then)[3].state == state


def test_an_undone_call_that_never_started_is_forgotten(effects):
    assert effects(ASK, SAY, CALL, Retraction(1, 3, run=0)) == {}


def test_a_success_is_kept_only_if_the_model_spoke_before_it_came(effects):
    assert list(effects(*CLAIMED, ToolResult("paid", call=3), tries=())) == []
    assert list(effects(*CLAIMED, SAY, ToolResult("paid", call=3), tries=())) == [3]


@pytest.mark.parametrize(
    ("again", "identity", "is_equal"),
    [
        (ToolCall("pay", {"order": "7"}), None, True),
        (ToolCall("pay", {"order": 7.0, "currency": "KRW"}), None, True),
        (ToolCall("pay", {"order": 7, "currency": "USD"}), None, False),
        (ToolCall("pay", {"order": 7, "reason": "late"}), ["order"], True),
        (ToolCall("pay", {"order": 8}), ["order"], False),
        (ToolCall("refund", {"order": 7}), None, False),
    ],
)
def test_which_calls_are_equal(effects, again, identity, is_equal):
    first, new = effects(*CLAIMED, SAY, again).values()
    assert equal_to(new, [first], identity, lambda: {"currency": "KRW"}) == [first] * is_equal


def test_calls_of_one_reply_are_not_compared(effects):
    first, new = effects(ASK, SAY, CALL, CALL).values()
    assert equal_to(new, [first], None, dict) == []


def test_an_objects_address_does_not_tell_calls_apart():
    assert comparable(["<Card at 0x7f01>"]) == comparable(["<Card at 0x7f02>"])


def test_a_success_decides_only_if_the_caller_has_not_seen_it(effects):
    paid = effects(*CLAIMED, ToolResult("paid", call=3))[3]
    assert precedent([paid], unseen={paid.place}, spare_keys=()) == paid
    assert precedent([paid], unseen=(), spare_keys={paid.place}) is None


def test_a_doubt_always_decides_and_a_failure_lends_its_key_once(effects):
    doubted, failed = effects(*CLAIMED)[3], effects(*CLAIMED, ToolResult(error="No.", call=3))[3]
    assert precedent([failed, doubted], (), {failed.place}) == doubted
    assert precedent([failed], (), {failed.place}) == failed
    assert precedent([failed], (), ()) is None
