"""What the window keeps for the next context never shows in a request."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kernel import Reply, ToolCall, UserTurn
from kernel.formats import FORMATS
from kernel.formats.turns import Writer
from kernel.runs import notes
from projections import Conversation, context, explain
from projections.contexts import assembly
from tests.projections.contexts.sessions import OK, fill, run

THOUGHT = {
    "role": "assistant",
    "stop_reason": "end_turn",
    "content": [
        {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"},
        {"type": "text", "text": "So. "},
    ],
}


def growing(chat):
    """A context after each change, some of which alter how an earlier message is sent."""
    changes = [
        lambda: chat.user("Hello \ud800."),
        lambda: chat.record(THOUGHT),
        lambda: chat.append(Reply("And more. ")),
        lambda: chat.append(*run(1)[1:4]),
        lambda: chat.append(*run(2)),
        lambda: chat.system("You are brief."),
        lambda: (chat.append(Reply(""), ToolCall("lost", {}, "c")), chat.user("Never mind.")),
        lambda: chat.append(*run(3)),
        lambda: chat.undo(3),
    ]
    for change in changes:
        change()
        yield context(chat)


@pytest.mark.parametrize("format", FORMATS)
def test_a_request_that_goes_on_from_the_last_equals_one_written_whole(talk, format):
    for built in growing(talk):
        assert built.to(format) == Conversation(built).to(format)


@pytest.mark.parametrize("format", FORMATS)
def test_an_older_context_is_still_written_as_it_was(talk, format):
    for built in reversed(list(growing(talk))):
        assert built.to(format) == Conversation(built).to(format)


@pytest.mark.parametrize("format", FORMATS)
def test_only_new_turns_are_written_in_each_format(talk, format, monkeypatch):
    fill(talk, 20)
    talk.user("Well?")
    context(talk).to(format)
    talk.append(Reply("Wait."), UserTurn("And now?"))
    written, add = [], Writer.add
    monkeypatch.setattr(Writer, "add", lambda self, new: written.extend(new) or add(self, new))
    context(talk).to(format)
    assert len(written) == 2


@pytest.mark.parametrize("format", FORMATS)
def test_changing_a_request_does_not_change_the_next(talk, format):
    fill(talk, 2)
    expected = Conversation(context(talk)).to(format)
    for message in next(iter(context(talk).to(format).values())):
        message.clear()
    assert context(talk).to(format) == expected


def test_threads_that_build_contexts_of_one_session_each_get_a_whole_one(chat):
    def step(number):
        chat.append(*run(number))
        built = context(chat, budget=900)
        return all(built.to(format) == Conversation(built).to(format) for format in FORMATS)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(step, range(40)))


def test_a_note_saved_while_a_context_is_built_leaves_later_receipts_exact(talk, monkeypatch):
    talk.user("Hello.")
    stamps = notes.stamps

    def after_a_note(*arguments):
        monkeypatch.undo()
        talk.note("Prefers tea.", scope="user")
        return stamps(*arguments)

    monkeypatch.setattr(assembly, "note_stamps", after_a_note)
    assert "Prefers tea." in context(talk).transcript()
    (reply,) = talk.record(OK, context=context(talk))
    assert explain(talk, reply.seq).exact
