import json
from collections import Counter

import pytest
from msgspec.structs import replace

from kernel import Reply
from kernel.formats import FORMATS, parse
from kernel.formats.payloads import without_nulls
from projections import Conversation, history
from tests.kernel.formats import samples
from tests.kernel.formats.sdks import Server

every_format = pytest.mark.parametrize("format", FORMATS)
KEYS = {key: key for key in ("messages", "input", "contents", "system", "instructions")}
KEYS["systemInstruction"] = "system_instruction"
USAGE = {
    "openai": {
        "input": ["prompt_tokens"],
        "output": ["completion_tokens"],
        "cached": ["prompt_tokens_details.cached_tokens"],
        "reasoning": ["completion_tokens_details.reasoning_tokens"],
    },
    "openai-responses": {
        "input": ["input_tokens"],
        "output": ["output_tokens"],
        "cached": ["input_tokens_details.cached_tokens"],
        "reasoning": ["output_tokens_details.reasoning_tokens"],
    },
    "anthropic": {
        "input": ["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"],
        "output": ["output_tokens"],
        "cached": ["cache_read_input_tokens"],
        "reasoning": ["output_tokens_details.thinking_tokens"],
    },
    "gemini": {
        "input": ["promptTokenCount", "toolUsePromptTokenCount"],
        "output": ["candidatesTokenCount", "thoughtsTokenCount"],
        "cached": ["cachedContentTokenCount"],
        "reasoning": ["thoughtsTokenCount"],
    },
}


def rows(corpus, name):
    with (corpus / "data" / f"{name}.jsonl").open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def expected(corpus, name):
    return json.loads((corpus / "data" / "expected.json").read_text("utf-8"))[
        f"exchanges/{name}.jsonl"
    ]


def assert_usage(format, events, raw):
    usages = [event.usage for event in events if isinstance(event, Reply) and event.usage]
    for field, paths in USAGE[format].items():
        # The provider's totals leave out the requests that its server made by itself.
        inner = sum(getattr(used, field) for u in usages for _, used in u.inner)
        total = sum(getattr(u, field) for u in usages)
        assert total == sum(raw.get(p, 0) for p in paths) + inner, field


def assert_every_cut_passes(rules, chat, own, name, model=None):
    records = list(history(chat))
    for cut in range(1, len(records) + 1):
        conversation = Conversation(records[:cut])
        for format in FORMATS:
            request = conversation.to(format) | {"model": model if format == own else "gemini-3"}
            assert rules.problems(format, request, strict=format != own) == [], (name, cut, format)


def resent(format, response):
    """The turns that a response adds to the next request."""
    if format == "openai-responses":
        return response["output"]
    if format == "anthropic":
        # Claude writes text blocks of mere whitespace, and refuses them.
        blocks = [b for b in response["content"] if b["type"] != "text" or b["text"].strip()]
        return [{"role": "assistant", "content": blocks}]
    if format == "openai":
        message = response["choices"][0]["message"]
        return [{key: message[key] for key in message.keys() - {"annotations", "refusal"}}]
    contents = [candidate["content"] for candidate in response.get("candidates", [])]
    return [c for c in contents if any(part != {"text": ""} for part in c.get("parts", []))]


@pytest.mark.parametrize("name", ["airline", "korean"])
def test_conversations_come_back_equal_and_every_cut_is_accepted(corpus, rules, new_chat, name):
    for row in rows(corpus, name):
        (chat := new_chat()).record(row["messages"])
        assert history(chat).to("openai")["messages"] == row["messages"], row["id"]
        assert_every_cut_passes(rules, chat, "openai", row["id"])


@every_format
def test_exchanges_come_back_equal_and_every_cut_is_accepted(corpus, rules, new_chat, format):
    events = []
    for row in rows(corpus, f"exchanges/{format}"):
        request, chat = row["request"], new_chat()
        chat.record(request)
        original = {name: request[key] for key, name in KEYS.items() if key in request}
        assert history(chat).to(format) == original, row["id"]
        events += [record.event for record in chat.record(row["response"])]
        chat.run_tools({}, uncertain="report")
        chat.user("Go on.")
        before = len(samples.turns(original)) if type(samples.turns(original)) is list else 1
        added = resent(format, row["response"])
        # Only its own kind of output answers a built-in tool, and `run_tools` has not given one.
        repair = not any(item.get("type") == "tool_search_call" for item in added[-1:])
        after = samples.turns(history(chat).to(format, repair=repair))
        assert after[before : before + len(added)] == added, row["id"]
        assert_every_cut_passes(rules, chat, format, row["id"], request["model"])
    assert_usage(format, events, expected(corpus, format)["usage"])


def signatures(value):
    if isinstance(value, list):
        return [found for item in value for found in signatures(item)]
    if not isinstance(value, dict):
        return []
    keys = ("signature", "thoughtSignature", "encrypted_content")
    return [value[key] for key in keys if value.get(key)] + signatures(list(value.values()))


@every_format
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_streams_played_through_their_sdk_come_back_signed(corpus, rules, new_chat, format):
    events = []
    for row in rows(corpus, "exchanges/streams"):
        if row["format"] != format:
            continue
        (chat := new_chat()).user("hi")
        server = Server(format, row["chunks"], row["chunks"])
        played = [record.event for record in chat.record(server.stream())]
        if format == "openai":
            # The SDK's final object forgets the usage if another chunk follows it.
            played, final = parse(server.chunks()), played
            assert played[0] == replace(final[0], usage=final[0].usage or played[0].usage)
            assert played[1:] == final[1:]
        events += played
        request = history(chat).to(format)
        final = row["chunks"][-1:] if format == "openai-responses" else row["chunks"]
        assert Counter(signatures(request)) == Counter(signatures(final)), row["id"]
        assert len(samples.turns(request)) > 1
        for sdk_only in ('"parsed', '"index"', "__json_buf"):
            assert sdk_only not in json.dumps(request), row["id"]
        assert_every_cut_passes(rules, chat, format, row["id"])
    assert_usage(format, events, expected(corpus, "streams")["usage_by_format"][format])


def test_raw_streams_read_as_their_sdk_joins_them_and_may_end_anywhere(corpus, rules, new_chat):
    for row in rows(corpus, "exchanges/streams"):
        format, chunks = row["format"], row["chunks"]
        if format == "anthropic":
            # The SDK adds a null to a compaction block.
            joined = Server(format, chunks).stream().to_dict()
            joined["content"] = [without_nulls(block) for block in joined["content"]]
            assert parse(chunks) == parse(joined), row["id"]
        if format == "openai-responses":
            assert parse(chunks[:-1])[0].text == parse(chunks)[0].text, row["id"]
        for cut in range(1, len(chunks)):
            (chat := new_chat()).user("hi")
            chat.record(chunks[:cut])
            assert rules.problems(format, history(chat).to(format)) == [], (row["id"], cut)


@every_format
def test_real_responses_read_the_same_as_sdk_objects(corpus, format):
    responses = [row["response"] for row in rows(corpus, f"exchanges/{format}")]
    server = Server(format, *responses)
    request = {"gemini": {"contents": "hi"}, "openai-responses": {"input": "hi"}}
    for response in responses:
        pairs = zip(
            parse(server.send(request.get(format, {"messages": []}))), parse(response), strict=True
        )
        for ours, theirs in pairs:
            assert (ours.wire and ours.wire.data["form"]) == (
                theirs.wire and theirs.wire.data["form"]
            )
