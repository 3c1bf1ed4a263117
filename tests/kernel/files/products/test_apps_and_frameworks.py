import random
from contextlib import suppress
from datetime import UTC, datetime

import pytest

import kernel
from kernel import Instructions, Media, Reply, ToolCall, ToolResult, Usage, UserTurn, import_files
from tests.kernel.files.products import samples
from tests.kernel.files.products.samples import BEDROCK, CHATGPT, CLAUDE_AI, PYDANTIC_AI, history
from tests.kernel.files.samples import as_json, events, imported, save


@pytest.mark.parametrize("content", [CHATGPT, [CHATGPT], {"conversations": [CHATGPT]}])
def test_chatgpt_gives_the_branch_of_its_current_node(memory, file, content):
    assert import_files(memory, save(file, content), strict=True).names == ["s"]
    assert history(memory, "s") == ["Add them.", None, "2\nexactly", "Two."]
    assert (events(memory)[1].reasoning, events(memory)[4].model) == ("Hm.", "gpt")
    assert "Never mind." in repr(events(memory)[5])


def test_a_conversation_of_some_megabytes_is_still_recognised(file):
    mapping = {"a": samples.node(None, 1, "user", "긴 글 " * 200_000)}
    assert imported(file, [{"mapping": mapping, "id": "s"}])[1].names == ["s"]


def test_a_cut_off_export_gives_its_whole_conversations(file):
    outcome = imported(file, as_json([CHATGPT, {**CHATGPT, "id": "t"}])[:-40])[1]
    assert (outcome.names, "cut off" in outcome.skipped[0].reason) == (["s"], True)


def test_claude_ai_gives_attachments_and_the_calls_inside_a_message(file):
    assert imported(file, [CLAUDE_AI], strict=True)[0] == [
        UserTurn("Read it.\n재고 12", media=(Media("document", name="a.txt"),)),
        Reply(""),
        ToolCall("repl", {"code": "1"}),
        ToolResult(error="stuck", call=3, name="repl"),
        Reply("Twelve."),
    ]


def test_a_claude_ai_chat_that_an_earlier_release_imported_is_not_doubled(memory, file):
    at = datetime(2026, 3, 1, 9, tzinfo=UTC)
    for name, text in (("chat_messages", "a"), ("chat_messages~2", "b")):
        memory.session(name).append(UserTurn(text), kernel.Import("old", "openai", 1), at=at)

    def chat(id, text, at):
        return {"uuid": id, "chat_messages": [{"sender": "human", "text": text, "created_at": at}]}

    chats = [chat("1", "a", str(at)), chat("2", "b", str(at)), chat("3", "a", "2026-05-01")]
    outcome = import_files(memory, save(file, chats))
    assert (outcome.known, outcome.names) == (2, ["3"])


def test_pydantic_ai_gives_its_instructions_once_and_a_retry_as_an_error(file):
    found, outcome = imported(file, PYDANTIC_AI, strict=True)
    assert outcome.names == ["s"]
    assert found == [
        Instructions("Be brief."),
        UserTurn("Count."),
        Reply("", usage=Usage(7, 2), stop="tool_calls"),
        ToolCall("n", {"a": 1}, "c"),
        ToolResult(error="no", call=4, id="c", name="n"),
    ]


def test_bedrock_gives_its_prompt_calls_and_errors(memory, file):
    import_files(memory, save(file, BEDROCK), strict=True)
    assert history(memory, "s") == ["Be brief.", "Count.", None, "Error: [1]"]


def test_a_block_that_a_reader_does_not_know_is_reported(file):
    message = {"role": "user", "content": [{"text": "See."}, {"video": {"format": "mp4"}}]}
    (loss,) = imported(file, [*BEDROCK["messages"], message])[1].skipped
    assert '"video"' in loss.reason


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("Gemini CLI", {"sessionId": "s", "projectHash": "p", "messages": []}),
        ("ADK", {"events": [{"author": "user", "invocationId": "i"}]}),
        (
            "LibreChat",
            {"messages": [{"messageId": "m", "isCreatedByUser": True, "sender": "User"}]},
        ),
        ("Vercel", {"messages": [{"role": "assistant", "content": [{"type": "tool-call"}]}]}),
        ("ATIF", {"schema_version": "ATIF-v1.5", "steps": []}),
        ("OTLP", {"resourceSpans": []}),
        ("llm", [{"prompt": "a", "response": "b", "conversation_id": "c", "datetime_utc": ""}]),
    ],
)
def test_a_known_format_that_is_not_read_is_refused_by_name(file, name, content):
    with pytest.raises(kernel.InvalidInput, match=rf"it is [^/]*{name}.*chat\.record"):
        imported(file, content)


def spoiled(value, dice):
    if dice.random() < 0.03:
        return dice.choice([None, 7, "x", True, [], {}, [[1]], {"type": {}}, [{"type": []}]])
    if isinstance(value, dict):
        return {key: spoiled(one, dice) for key, one in value.items() if dice.random() > 0.02}
    return [spoiled(one, dice) for one in value] if isinstance(value, list) else value


@pytest.mark.parametrize(
    "name", ["CLAUDE_CODE", "CODEX", "CHATGPT", "CLAUDE_AI", "PYDANTIC_AI", "BEDROCK"]
)
def test_a_field_of_the_wrong_type_never_crashes_a_reader(memory, file, name):
    dice = random.Random(20)
    for number in range(40):
        save(file, as_json(spoiled(getattr(samples, name), dice)))
        with suppress(kernel.InvalidInput):
            import_files(memory, file, session=f"s{number}")
            assert import_files(memory, file, session=f"s{number}").events == 0
    assert events(memory)
