import json

import msgspec
import pytest

from kernel.formats import FORMATS, map_text, parse, unseen_text, without_reasoning
from projections import history
from tests.kernel.formats import samples

every_format = pytest.mark.parametrize("format", FORMATS)


def replacing(old, new):
    return lambda text: text.replace(old, new)


@every_format
@pytest.mark.parametrize("word", ["How many", "윗단", "twelve", "Twelve", "sizes", "Count"])
def test_mapped_text_changes_everywhere_and_nothing_else_does(chat, format, word):
    events = [map_text(e, replacing(word, "$[gone]")) for e in parse(samples.request(format))]
    assert word not in msgspec.json.encode(events).decode()
    chat.append(*events)
    expected = json.dumps(samples.request(format), ensure_ascii=False).replace(word, "$[gone]")
    sent = json.dumps(history(chat).to(format), ensure_ascii=False, sort_keys=True)
    # Changed arguments are written compactly.
    expected = json.dumps(json.loads(expected), ensure_ascii=False, sort_keys=True)
    assert sent.replace(" ", "") == expected.replace(" ", "")


@every_format
def test_signatures_and_media_are_not_text(format):
    for event in parse(samples.request(format)):
        assert map_text(event, replacing("c2lnbmVk", "x")) is event
        assert map_text(event, replacing("iVBOR", "x")) is event


def test_a_change_across_two_blocks_leaves_neither_half(chat):
    (reply,) = parse({"role": "model", "parts": [{"text": "key sk-"}, {"text": "123 ok"}]})
    chat.append(map_text(reply, replacing("sk-123", "***")))
    parts = history(chat).to("gemini")["contents"][-1]["parts"]
    assert "".join(part["text"] for part in parts) == "key *** ok"


def test_thinking_that_was_changed_is_not_sent_under_its_old_signature(chat):
    events = parse(samples.request("anthropic"))
    chat.append(*(map_text(event, replacing("Both", "All")) for event in events))
    assert "c2lnbmVk" not in json.dumps(history(chat).to("anthropic"))


@every_format
def test_reasoning_can_be_dropped(chat, format):
    chat.append(*map(without_reasoning, parse(samples.request(format))))
    sent = json.dumps(history(chat).to(format))
    assert "Both shelves" not in sent
    assert ("c2lnbmVk" in sent) == (format == "gemini")
    assert "fc_1" not in sent
    assert "ws_1" not in sent
    assert "twelve" in sent


def test_unseen_text_is_what_only_the_wire_holds():
    assert unseen_text(parse(samples.request("anthropic"))[2]) == "web_search\nshelf sizes"
