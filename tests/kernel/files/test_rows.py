"""Lists as tables give them: several sessions at once, newest first, or with links to parents."""

import json

import pytest

from kernel import import_files
from tests.kernel.files.products.samples import history
from tests.kernel.files.samples import as_lines, imported, said, save, talk

PLACES = {
    "on the message": lambda message, **keys: message | keys,
    "around it": lambda message, **keys: {"message": message, **keys},
    "inside the row's message": lambda message, **keys: {"id": 7, "message": message | keys},
    "in its metadata": lambda message, **keys: {**message, "metadata": keys},
}


@pytest.mark.parametrize("key", ["session_id", "conversationId"])
@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_rows_of_several_sessions_are_kept_apart(memory, file, place, key):
    rows = [
        place(said(role, f"{role} {name}"), **{key: name})
        for role in ("user", "assistant")
        for name in ("kim", "lee")
    ]
    assert import_files(memory, save(file, rows), strict=True).names == ["kim", "lee"]
    assert history(memory, "lee") == ["user lee", "assistant lee"]
    assert import_files(memory, file).events == 0


def test_a_second_session_far_down_a_growing_list_does_not_repeat_the_first(memory, file):
    rows = [{**message, "session_id": "kim"} for message in talk(110)]
    import_files(memory, save(file, rows))
    rows += [{**said("user", "Hi"), "session_id": "lee"}, said("assistant", "Hello")]
    outcome = import_files(memory, save(file, rows))
    assert (outcome.names, outcome.known) == (["lee"], 1)
    assert history(memory, "lee") == ["Hi", "Hello"]


def test_a_reply_that_could_be_for_either_of_two_sessions_goes_to_neither(memory, file):
    rows = [{**said("user", name), "session_id": name} for name in ("kim", "lee", " kim ")]
    outcome = import_files(memory, save(file, [*rows, said("assistant", "Whose?")]))
    assert outcome.names == ["kim", "lee", "history"] and "kept apart" in outcome.warnings[0]
    assert history(memory, "kim") == ["kim", " kim "]


def test_arguments_with_half_a_character_are_imported_once(memory, file):
    asks = {"role": "assistant", "tool_calls": [{"name": "a", "args": {"text": "\ud800"}}]}
    import_files(memory, save(file, json.dumps([said("user", "Hi"), asks])))
    assert import_files(memory, file).known == 1


@pytest.mark.parametrize(
    ("order", "minutes"),
    [
        ((3, 2, 1, 0), (1, 2, 3, 4)),
        ((3, 2, 1, 0), (1, 1, 2, 2)),
        ((2, 3, 0, 1), (1, 1, 2, 2)),
        ((2, 3, 0, 1), (1, 2, 3, 4)),
        ((0, 1, 2, 3), (1, 1, 1, 1)),
        ((0, 1, 2, 3), (5, 6, 1, 7)),
    ],
)
def test_a_list_is_read_oldest_first(file, order, minutes):
    rows = [{**talk(2)[at], "ts": f"2026-03-04 09:0{minutes[at]}"} for at in order]
    found, outcome = imported(file, [said("system", "Be brief."), *rows])
    assert [event.text for event in found] == ["Be brief.", *(m["content"] for m in talk(2))]
    assert (outcome.skipped, bool(outcome.warnings)) == ([], order[0] > 0)


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_branches_are_followed_wherever_the_links_are(memory, file, place):
    links = zip("abcdef", [None, *"abcbe"], talk(3), strict=True)
    rows = [place(message, uuid=id, parent=parent) for id, parent, message in links]
    import_files(memory, save(file, as_lines(rows)), strict=True)
    assert history(memory, "history") == ["question 0", "answer 0", "question 2", "answer 2"]


def test_a_doubtful_conversation_costs_only_itself(memory, file):
    links = zip("abcd", [None, "a", None, "c"], talk(2), strict=True)
    doubtful = [{**message, "id": id, "parent": parent} for id, parent, message in links]
    export = [
        {"id": "odd", "system": "Hm.", "messages": doubtful},
        {"id": "s", "messages": talk(1)},
    ]
    outcome = import_files(memory, save(file, export))
    assert outcome.names == ["s"] and 'conversation "odd"' in outcome.skipped[0].reason


def test_an_edited_first_message_of_claude_ai_is_a_branch(memory, file):
    links = zip("abcd", ["root", "a", "root", "c"], talk(2), strict=True)
    messages = [
        {"uuid": id, "parent_message_uuid": parent, "sender": m["role"], "text": m["content"]}
        for id, parent, m in links
    ]
    import_files(memory, save(file, [{"uuid": "s", "chat_messages": messages}]), strict=True)
    assert history(memory, "s") == ["question 1", "answer 1"]


def test_a_pair_may_be_a_greeting_alone(file):
    found, _ = imported(file, [{"id": 1, "assistant": "Hi"}, {"user": "a", "assistant": "b"}])
    assert [event.text for event in found] == ["Hi", "a", "b"]
