import json

import pytest

import kernel
from kernel import Usage
from kernel.formats import FORMATS, parse
from projections import history
from tests.kernel.formats.sdks import Server

PIECES = ('{"amount"', ": 10", "0}")


def chunk(finish=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return {"id": "c", "object": "chat.completion.chunk", "model": "m", "choices": [choice]}


def chat_stream():
    def call(**fields):
        return chunk(tool_calls=[{"index": 0, **fields}])

    return [
        chunk(role="assistant", content="Pay"),
        chunk(content="ing."),
        call(id="a", type="function", function={"name": "pay", "arguments": ""}),
        *(call(function={"arguments": piece}) for piece in PIECES),
        chunk("tool_calls"),
    ]


def responses_stream():
    def event(kind, index, **fields):
        return {"type": f"response.{kind}", "output_index": index, "content_index": 0, **fields}

    part = {"type": "output_text", "text": "", "annotations": []}
    message = {"type": "message", "id": "msg_1", "role": "assistant", "content": []}
    call = {"type": "function_call", "call_id": "a", "name": "pay", "arguments": ""}
    head = {"object": "response", "model": "m", "output": []}
    return [
        {"type": "response.created", "response": {**head, "status": "in_progress"}},
        event("output_item.added", 0, item=message),
        event("content_part.added", 0, part=part),
        *(event("output_text.delta", 0, delta=text) for text in ("Pay", "ing.")),
        event("output_item.added", 1, item=call),
        *(event("function_call_arguments.delta", 1, delta=piece) for piece in PIECES),
        {"type": "response.completed", "response": {**head, "status": "completed"}},
    ]


def block(index, start, *deltas, **stop):
    return [
        {"type": "content_block_start", "index": index, "content_block": start},
        *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": index, **stop},
    ]


def anthropic_stream(**stop):
    usage = {"input_tokens": 7, "output_tokens": 1}
    head = {"type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    texts = ({"type": "text_delta", "text": text} for text in ("Pay", "ing."))
    pieces = ({"type": "input_json_delta", "partial_json": piece} for piece in PIECES)
    end = {"delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 9}}
    return [
        {"type": "message_start", "message": head},
        *block(0, {"type": "text", "text": ""}, *texts),
        *block(1, {"type": "tool_use", "id": "a", "name": "pay", "input": {}}, *pieces, **stop),
        {"type": "message_delta", **end},
    ]


def gemini_chunk(part, **facts):
    content = {"role": "model", "parts": [part]}
    return {"candidates": [{"content": content, **facts}], "modelVersion": "m"}


def argument(path, **value):
    call = {"partialArgs": [{"jsonPath": path, **value}], "willContinue": True}
    return gemini_chunk({"functionCall": call})


def gemini_stream(*more):
    opening = {"functionCall": {"name": "pay", "willContinue": True}, "thoughtSignature": "c2ln"}
    return [
        *(gemini_chunk({"text": text}) for text in ("Pay", "ing.")),
        gemini_chunk(opening),
        argument("$.amount", numberValue=100),
        *more,
        gemini_chunk({"functionCall": {}}, finishReason="STOP"),
    ]


STREAMS = {
    "openai": chat_stream,
    "openai-responses": responses_stream,
    "anthropic": anthropic_stream,
    "gemini": gemini_stream,
}
every_format = pytest.mark.parametrize("format", FORMATS)


def paid(chat, stream):
    amounts = []
    chat.user("Pay 100")
    chat.record(stream)
    chat.run_tools({"pay": lambda amount="all": amounts.append(amount)})
    return amounts


@every_format
def test_a_streams_pieces_give_the_whole_reply_as_dicts_or_sdk_objects(chat, format):
    stream = STREAMS[format]()
    reply, call = parse(stream)
    assert (reply.text, reply.model, reply.stop) == ("Paying.", "m", "tool_calls")
    assert parse(Server(format, stream).chunks()) == [reply, call]
    assert paid(chat, stream) == [100]
    assert stream == STREAMS[format]()


@every_format
def test_a_stream_cut_anywhere_is_interrupted_keeps_its_text_and_runs_nothing(new_chat, format):
    stream = STREAMS[format]()
    for cut in range(1, len(stream)):
        reply = parse(stream[:cut])[0]
        text = "".join(piece for piece in ("Pay", "ing.") if piece in json.dumps(stream[:cut]))
        assert (reply.text, reply.stop) == (text, "interrupted"), cut
        assert paid(chat := new_chat(), stream[:cut]) == [], cut
        assert all(text in json.dumps(history(chat).to(other)) for other in FORMATS)


@every_format
def test_a_stream_that_ends_in_an_error_has_failed_and_keeps_its_text(format):
    error = {"error": {"message": "overloaded"}}
    typed = format in ("anthropic", "openai-responses")
    reply = parse([*STREAMS[format]()[:-1], {"type": "error", **error} if typed else error])[0]
    assert reply.text == "Paying."
    assert reply.stop in ("error", "failed")
    assert "overloaded" in str(reply.wire.data["aside"])


@pytest.mark.parametrize(("format", "at"), [("openai", 2), ("openai-responses", 5)])
def test_calls_that_were_begun_side_by_side_do_not_run_when_the_stream_ends(chat, format, at):
    stream = STREAMS[format]()[: at + 1]
    second = json.dumps(stream[at]).replace('"a"', '"b"').replace('put_index": 1', 'put_index": 2')
    stream.append(json.loads(second))
    assert len(parse(stream)) == 3
    assert paid(chat, stream) == []


def test_the_events_of_the_sdks_helpers_are_a_stream_too():
    client = Server("openai", chat_stream()).client
    with client.chat.completions.stream(model="m", messages=[]) as stream:
        assert parse(list(stream)) == parse(chat_stream())
    client = Server("anthropic", anthropic_stream()).client
    with client.messages.stream(model="m", max_tokens=9, messages=[]) as stream:
        assert parse(list(stream)) == parse(anthropic_stream())


def test_a_block_that_claude_takes_back_is_no_call_and_the_fallback_names_the_model():
    *stream, end = anthropic_stream(incomplete=True)
    (reply,) = parse([*stream, *block(1, {"type": "fallback", "to": {"model": "n"}}), end])
    assert (reply.model, reply.usage) == ("n", Usage(7, 9))
    assert reply.wire.data["unsent"][0]["name"] == "pay"


def test_vertex_arguments_are_joined_by_their_paths(chat):
    stream = gemini_stream(
        argument("$.to[0].name", stringValue="김"),
        argument("$.to[0].name", stringValue="민수"),
        argument("$.to[1]", nullValue=None),
        argument("$['at once']", boolValue=False),
    )
    chat.user("Pay")
    chat.record(stream)
    args = {"amount": 100, "to": [{"name": "김민수"}, None], "at once": False}
    call = {"functionCall": {"name": "pay", "args": args}, "thoughtSignature": "c2ln"}
    assert history(chat).to("gemini")["contents"][1]["parts"][1:] == [call]


def test_a_vertex_call_that_never_ends_does_not_run_whatever_the_stop(chat):
    assert (
        paid(chat, [*gemini_stream()[:-1], gemini_chunk({"text": ""}, finishReason="STOP")]) == []
    )


def test_streamed_audio_is_joined():
    pieces = [
        {"id": "a", "data": "YQ==", "transcript": "Hel"},
        {"data": "YmM=", "transcript": "lo"},
    ]
    (reply,) = parse([chunk(audio=piece) for piece in pieces])
    assert (reply.text, reply.media[0].data) == ("Hello", "YWJj")


@pytest.mark.parametrize(
    ("stream", "says"),
    [
        (anthropic_stream() * 2, "several streams"),
        (responses_stream() * 2, "several streams"),
        (anthropic_stream()[1:], "all its pieces"),
        (responses_stream()[3:5], "start of an item"),
        (gemini_stream(argument("$.to[5]", stringValue="x")), "missing"),
    ],
)
def test_a_stream_with_pieces_missing_or_mixed_in_is_refused(stream, says):
    with pytest.raises(kernel.InvalidInput, match=says):
        parse(stream)
