import json

import pytest

from kernel import InvalidInput, import_files
from tests.kernel.files.samples import (
    STOCK,
    as_json,
    as_lines,
    imported,
    said,
    save,
    talk,
    texts,
)

# The call's input holds something that looks like a message, and must never be taken for one.
FORWARD = {"type": "tool_use", "id": "t", "name": "send", "input": {"to": [said("user", "inner")]}}
MESSAGES = [said("user", 'a "{" 가'), said("assistant", [FORWARD]), said("user", "b ]}")]
LAYOUTS = {
    "minified": lambda messages: as_json(messages, separators=(",", ":")),
    "indented": lambda messages: as_json(messages, indent=2),
    "flush left": lambda messages: as_json(messages, indent=0),
    "request": lambda messages: as_json({"model": "m", "messages": messages}, indent=1),
    "sorted keys": lambda messages: as_json({"messages": messages}, sort_keys=True),
    "lines": as_lines,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_cut_anywhere_gives_exactly_its_whole_messages(memory, file, layout):
    text = LAYOUTS[layout](MESSAGES)
    ends = [
        len(LAYOUTS[layout](MESSAGES[:n]).rsplit("]", layout != "lines")[0].rstrip())
        for n in (1, 2, 3)
    ]
    expected = [[], ['a "{" 가'], ['a "{" 가', "", None], ['a "{" 가', "", None, "b ]}"]]
    for cut in range(ends[0], len(text.rstrip())):
        outcome = import_files(memory, save(file, text[:cut]), session=str(cut))
        whole = sum(end <= cut for end in ends)
        assert texts(memory, str(cut)) == expected[whole], text[:cut]
        between_lines = layout == "lines" and len(text[:cut].rstrip()) in ends
        assert len(outcome.skipped) == (not between_lines), text[:cut]
        assert outcome.sessions == 1


@pytest.mark.parametrize("glue", ["\n", ""], ids=["own line", "same line"])
def test_a_half_written_line_costs_only_itself(memory, file, glue):
    half = as_json(said("assistant", "Low water is at two"))
    for cut in range(1, len(half)):
        if not glue and half[:cut].rstrip().endswith(":"):
            continue  # What follows on the same line is then, as JSON, the key's value.
        text = as_lines(talk(1)) + half[:cut] + glue + as_lines(talk(1, "later"))
        outcome = import_files(memory, save(file, text), session=str(cut))
        assert texts(memory, str(cut)) == ["question 0", "answer 0", "later 0", "answer 0"], text
        assert [loss.line for loss in outcome.skipped] == [3]


def test_a_half_written_conversation_keeps_its_whole_messages_and_its_neighbours(file):
    first, second, *rest = (as_json({"id": id, "messages": talk(1, id)}) for id in "abcd")
    for cut in range(second.index("}") + 1, len(second)):
        found, outcome = imported(file, "\n".join([first, second[:cut], *rest]))
        assert sorted(outcome.names) == list("abcd"), second[:cut]
        assert len(found) == 7 + (cut >= len(second) - 2)
        assert len(outcome.skipped) == 1, second[:cut]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "bad",
    [
        '{"role": "user", "content": "say "hi" now"}',
        '{"role": "user" "content": "no comma"}',
        '{"role": "user", "content": "cut',
        "{'role': 'user', 'content': 'python'}",
        '{"content": "no role"}',
        '{"role": "user"}',
        '{"role": "wizard", "content": "x"}',
        '{"role": ["user"], "content": "x"}',
        '{"role": "assistant", "content": null, "tool_calls": 7}',
        '{"type": "telemetry"}',
        '"a string"',
        "null",
        "42",
        "oops",
    ],
)
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_malformed_entry_in_a_list_costs_only_itself(file, bad, indent, place):
    messages = talk(1)
    messages.insert(place, "HERE")
    text = as_json({"messages": messages, "id": "named"}, indent=indent)
    line = text[: text.index('"HERE"')].count("\n") + 1
    found, outcome = imported(file, text.replace('"HERE"', bad))
    assert [event.text for event in found] == ["question 0", "answer 0"]
    assert outcome.skipped[0].line == line
    if "cut" not in bad:
        assert (outcome.names, len(outcome.skipped)) == (["named"], 1)


def test_each_of_several_bad_lines_in_a_row_is_reported(file):
    found, outcome = imported(file, '{"role": "us\nnot json\n42\n{oops}\n' + as_lines(talk(1)))
    assert (len(found), [loss.line for loss in outcome.skipped]) == (2, [1, 2, 3, 4])


def test_hand_editing_is_forgiven_where_nothing_is_lost(file):
    text = '[\n {"role": "user", "content": "a\tb\nc",}\n {"role": "ai", "content": "d"},\n]'
    found, outcome = imported(file, text)
    assert [event.text for event in found] == ["a\tb\nc", "d"]
    assert outcome.skipped == []


def test_the_zeros_that_a_power_cut_leaves_are_passed_over(file):
    found, outcome = imported(file, as_lines(talk(1)) + "\0" * 4096 + as_lines(talk(1)))
    assert (len(found), len(outcome.skipped)) == (4, 1)


def test_objects_written_one_after_another_are_one_conversation(file):
    text = "".join(json.dumps(message, indent=2) for message in STOCK)
    assert imported(file, text)[0] == imported(file, STOCK)[0]


@pytest.mark.parametrize(
    ("content", "names"),
    [
        (talk(1), ["history"]),
        ({"messages": talk(1)}, ["history"]),
        ({"messages": talk(1), "id": 7}, ["7"]),
        ({"session_id": "s", "user": "kim", "assistant": "clerk", "history": talk(1)}, ["s"]),
        ([{"id": "a", "messages": talk(1)}, {"id": "b", "messages": talk(1)}], ["a", "b"]),
        ({"sessions": [{"id": "a", "messages": talk(1)}]}, ["a"]),
        ({"kim": talk(1), "lee": {"messages": talk(1)}}, ["kim", "lee"]),
        ([talk(1), talk(1)], ["history", "history-2"]),
        (as_lines([{"messages": talk(1)}] * 2), ["history", "history-2"]),
        ({"custom_id": "r1", "body": {"model": "m", "messages": talk(1)}}, ["r1"]),
        ({"id": "kernel:jobs\0", "messages": talk(1)}, ["kernel_jobs_"]),
        ({"id": "x" * 300, "messages": talk(1)}, ["x" * 256]),
        ({"members": [{"role": "admin", "name": "kim"}], "messages": talk(1)}, ["history"]),
    ],
)
def test_a_session_is_named_by_its_id_or_else_after_the_file(file, content, names):
    found, outcome = imported(file, content)
    assert (outcome.names, outcome.skipped, len(found)) == (names, [], 2 * len(names))


def test_a_conversation_larger_than_what_is_held_in_memory_keeps_its_order(file):
    messages = [said("user", f"{number} " + "x" * 400_000) for number in range(12)]
    found, outcome = imported(file, {"messages": messages, "id": "late", "system": "Be brief."})
    assert [event.text for event in found] == ["Be brief.", *(m["content"] for m in messages)]
    assert outcome.names == ["late"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (" \n\n", "empty"),
        ("[]", "no messages"),
        ('{"messages": []}', "no messages"),
        ('{"name": "package"}', "no known role"),
        ('[{"role": "us', "cut off"),
        ("Dear diary,\ntoday it rained.", "not JSON"),
        (bytes(range(256)) * 4, "not a text file"),
        (b"\x1f\x8b\x08\x00", "compressed"),
    ],
)
def test_nothing_readable_is_an_error_with_the_file_and_the_cause(file, content, cause):
    with pytest.raises(InvalidInput, match=f"history.json.*{cause}"):
        imported(file, content)


def test_a_loss_among_others_on_one_line_has_its_column(memory, file):
    text = '[{"role": "user", "content": "가"}, {"role": "cat"}, 5, {"role": "user", "con'
    file.write_text(f"\n{text}", encoding="utf-8")
    skipped = import_files(memory, file).skipped
    starts = [text.index('{"role": "cat"'), text.index("5"), text.rindex("{")]
    assert sorted(loss.column - 1 for loss in skipped) == starts
    assert all(f"line 2, column {loss.column}: " in str(loss) for loss in skipped)
