import random

import pytest

from kernel import Erased, Media, Reply, ToolCall, ToolResult, UserTurn
from kernel.events import Wire
from kernel.folds.alignment import Index, align, as_ranges, fingerprint

FIND = ToolCall("find", {"order": 7, "full": True}, "c1")
HISTORY = [
    UserTurn("Order 7?"),
    Reply(""),
    FIND,
    ToolResult("packed", call=3, id="c1"),
    Reply("Packed."),
    UserTurn("yes"),
    Reply("ok"),
    UserTurn("yes"),
    Reply("ok"),
]


def indexed(events, **options):
    index = Index(**options)
    for seq, event in enumerate(events, 1):
        index.add(seq, event)
    return index


def test_a_fingerprint_leaves_out_what_programs_change():
    sent_back = ToolCall("find", {"full": True, "order": 7}, "other", wire=Wire("gemini", {}))
    assert fingerprint(sent_back) == fingerprint(FIND)
    assert fingerprint(Reply(" 네\n", model="m", id="r1")) == fingerprint(Reply("네"))
    pictures = [UserTurn("", media=(Media("image", data=data),)) for data in "ab"]
    others = [Reply("네"), UserTurn("네"), FIND, ToolCall("find", {"order": 8}), *pictures]
    assert len(set(map(fingerprint, others))) == len(others)


def test_what_follows_the_whole_history_is_new_although_it_was_said_before():
    found = align(indexed(HISTORY), [*HISTORY, UserTurn("yes"), Reply("ok")])
    assert (found.seqs, list(found.new)) == ([*range(1, 10), 0, 0], [9, 10])


@pytest.mark.parametrize(
    ("given", "seqs"),
    [
        (HISTORY[7:], [8, 9]),
        ([UserTurn("A summary."), *HISTORY[5:]], [0, 6, 7, 8, 9]),
        ([HISTORY[0], *HISTORY[4:]], [1, 5, 6, 7, 8, 9]),
        ([Reply("Looking."), FIND, ToolResult("[cut]", id="c1"), HISTORY[4]], [2, 3, 4, 5]),
        ([Reply(""), ToolCall("find", {}, "c1")], [2, 3]),
        ([Reply(""), ToolCall("refund", {}, "c1"), ToolResult("paid", id="c1")], [0, 0, 0]),
    ],
    ids=["window", "summary", "answers only", "edited", "edited call", "another's call"],
)
def test_a_shortened_or_edited_history_is_found(given, seqs):
    found = align(index := indexed(HISTORY), [*given, None])
    assert found.seqs == [*seqs, 0]
    assert found.dropped(index) == sorted({*range(1, 10)} - {*seqs})


def test_new_results_name_their_calls_by_id_or_in_order():
    calls = [ToolCall("find", {"order": 7}), ToolCall("find", {"order": 8}), FIND]
    results = [ToolResult("a", name="find"), ToolResult("b", name="find"), ToolResult("c", id="c1")]
    stored = [UserTurn("All?"), Reply(""), *calls]
    assert align(indexed(stored), stored + results).answers == {5: 3, 6: 4, 7: 5}
    assert align(indexed(stored), results[2:]).answers == {0: 5}


def test_an_erased_event_is_the_message_in_its_place():
    stored = [Erased("user"), *HISTORY[1:]]
    assert align(indexed(stored), HISTORY).seqs == list(range(1, 10))


def test_a_framework_can_go_by_its_ids():
    index = indexed([Reply("same", id="a"), Reply("same", id="b")], key=lambda event: event.id)
    assert align(index, [Reply("edited", id="a"), Reply("same", id="c")]).seqs == [1, 0]


def test_ranges_give_the_list_back():
    assert as_ranges("abcabd", "xabcabdy") == ["x", range(6), "y"]
    rng = random.Random(0)
    for _ in range(200):
        before, after = ("".join(rng.choices("abcd", k=rng.randrange(9))) for _ in range(2))
        parts = as_ranges(before, after)
        assert "".join(p if type(p) is str else before[p.start : p.stop] for p in parts) == after
