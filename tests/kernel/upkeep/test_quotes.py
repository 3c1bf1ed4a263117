import tracemalloc

import pytest

import kernel
from kernel import Reply, ToolCall, ToolResult, UserTurn
from kernel.events import Late


@pytest.mark.parametrize(("seq", "quoted"), [(1, [3]), (3, [1, 4])])
def test_a_large_result_takes_little_more_room_than_its_own(seq, quoted):
    rows = "\n".join(f"{number} bolt{number * 31} in stock" for number in range(20_000))
    log = kernel.open(":memory:")
    asked, result = UserTurn("Where is bolt619969?"), ToolResult(rows, call=2)
    log.session("chat").append(asked, ToolCall("f", {}), result, Reply("bolt62"), Reply("Bye."))
    tracemalloc.start()
    try:
        report = log.erase(session="chat", seq=seq, dry_run=True)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [place.seq for place in report.quoted] == quoted
    assert peak < 10 * len(rows)


def test_a_phrase_is_found_wherever_a_long_text_is_cut():
    log, edge = kernel.open(":memory:"), 2**16
    replies = [Reply(" " * (edge - shift) + "the red door") for shift in range(14)]
    log.session("chat").append(UserTurn("by the red door"), *replies, Reply("the red cat"))
    assert [place.seq for place in log.erase(session="chat", seq=1).quoted] == list(range(2, 16))


def test_a_late_reply_that_quotes_the_text_is_pointed_out():
    log = kernel.open(":memory:")
    log.session("chat").append(UserTurn("pin 4471"), Late(1, Reply("4471")), Late(1, Reply("Hi.")))
    assert [place.seq for place in log.erase(session="chat", seq=1).quoted] == [2]
