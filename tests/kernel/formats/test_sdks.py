import json

import pytest

from kernel import UserTurn
from kernel.formats import FORMATS, parse
from projections import history
from tests.kernel.formats import samples
from tests.kernel.formats.sdks import Server

every_format = pytest.mark.parametrize("format", FORMATS)


@every_format
def test_an_sdk_object_is_recorded_like_its_json(chat, format):
    body = samples.response(format, "One moment.", ("stock", '{"n":null}', {"n": None}))
    chat.user("hi")
    response = Server(format, body).send(history(chat).to(format))
    assert parse(response) == parse(body)
    reply, call = parse(response.model_dump(warnings=False))
    assert (reply.usage, call.arguments) == (parse(body)[0].usage, {"n": None})


@every_format
def test_every_providers_history_goes_through_the_sdk(chat, format):
    for source in FORMATS:
        chat.record(samples.request(source))
    chat.append(UserTurn("half an emoji: \ud83d"))
    server = Server(format, samples.response(format, "ok"))
    request = history(chat).to(format)
    server.send(request)
    sent = samples.turns(server.requests[0])
    assert len(sent) == len(samples.turns(request))
    assert "half an emoji: \ufffd" in json.dumps(sent[-1], ensure_ascii=False)
    assert ("skip_thought_signature_validator" in json.dumps(sent)) == (format == "gemini")
    assert "\\ud83d" in json.dumps(history(chat).to(format, repair=False))


def test_a_chat_stream_that_ends_early_is_interrupted_and_has_no_sdk_fields(chat):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"n": 1'}}
    delta = {"role": "assistant", "tool_calls": [{"index": 0, **call}]}
    chunk = {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": "m"}
    final = Server("openai", [{**chunk, "choices": [{"index": 0, "delta": delta}]}]).stream()
    assert chat.record(final)[0].event.stop == "interrupted"
    message = history(chat).to("openai")["messages"][0]
    assert message == {"role": "assistant", "content": None, "tool_calls": [call]}


def test_sdk_blocks_inside_a_message_are_read():
    body = samples.response("anthropic", "hi")
    response = Server("anthropic", body).send({"messages": []})
    message = {"role": "assistant", "content": response.content}
    assert parse(message) == parse({"role": "assistant", "content": body["content"]})
