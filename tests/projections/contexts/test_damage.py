import json

import pytest

import kernel
import projections
from kernel import Reply, ToolCall, ToolResult, UserTurn
from kernel.formats import FORMATS
from tests.kernel.upkeep.samples import tamper

pytestmark = pytest.mark.filterwarnings("ignore::kernel.DamageWarning")


def damaged(path, seq):
    with kernel.open(path) as log:
        for number in range(8):
            log.session().append(
                UserTurn(f"Pay bill {number}. " + "It is overdue. " * 9),
                Reply("Paying."),
                ToolCall("pay", {"bill": number}, f"c{number}"),
                ToolResult("Paid.", id=f"c{number}"),
                Reply("Done."),
            )
        log.session().user("Go on.")
    tamper(path, f"UPDATE events SET crc = 0 WHERE seq = {seq}")
    return kernel.open(path)


@pytest.mark.parametrize("seq", range(36, 42))
def test_the_model_is_told_where_an_event_is_missing(path, seq):
    with damaged(path, seq) as log:
        for options in {}, {"past_tools": False}, {"budget": 700}:
            context = projections.context(log.session(), **options)
            assert context.tokens <= options.get("budget", context.tokens)
            for format in FORMATS:
                assert json.dumps(context.to(format)).count("is missing here") == 1
        messages = context.to("openai")["messages"]
    for message, following in zip(messages, [*messages[1:], {}], strict=True):
        assert ("tool_calls" in message) == (following.get("role") == "tool")


def test_settling_a_call_whose_result_is_lost_leaves_no_request_that_ends_on_a_reply(path):
    with kernel.open(path) as log:
        steps = Reply("Paying."), ToolCall("pay", {}, "c"), ToolResult("Paid.", id="c")
        log.session().append(UserTurn("Pay."), *steps, Reply("Done."))
    tamper(path, "UPDATE events SET crc = 0 WHERE seq = 4")
    with kernel.open(path) as log:
        (chat := log.session()).settle(3, output="Paid.")
        messages = projections.context(chat).to("openai")["messages"]
    assert [m["content"] for m in messages if m["role"] == "tool"] == ["Paid."]
    assert messages[-1]["role"] == "user"


def test_a_summary_says_so_too(path):
    with damaged(path, 11) as log:
        assert "missing" in projections.compact(log.session(), over=300).event.text
