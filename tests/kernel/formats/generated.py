"""Seeded histories and payloads, as disorderly as real logs get."""

import copy
import random

from msgspec.structs import replace

from kernel import Erased, Instructions, Media, Reply, ToolCall, ToolResult, UserTurn
from kernel.events import Damaged, tag_of
from kernel.formats import FORMATS, parse, without_reasoning
from kernel.log import stream_of
from tests.kernel.formats import samples

TEXTS = ["hello", "안녕 ", "", " \n", "$text", "a\ud83d\x00b", "Error: no"]
IDS = [None, "a", "a", "b", "x:1", "y" * 50, "z" * 70, "call_seq3", "c00000003"]
NAMES = ["stock", "stock", "shop.find", "재고", ""]
MEDIA = [
    Media("image", "image/png", samples.PNG),
    Media("image", url="https://example.com/a"),
    Media("document", data=samples.PDF),
    Media("document", "text/plain", "aGk="),
    Media("audio", "audio/wav", "UklG"),
    Media("video", url="gs://bucket/a.mp4"),
    Media("image"),
]
JUNK = [None, "", " ", "x", "$call", 0, 1.5, True, [], {}, ["x"], [[]], [{}], {"type": []}, [None]]


def _plain(rng):
    text, media = rng.choice(TEXTS), tuple(rng.sample(MEDIA, rng.choice([0, 0, 0, 1, 2])))
    id, name = rng.choice(IDS), rng.choice(NAMES)
    return rng.choice(
        [
            UserTurn(text, media=media),
            Reply(text, reasoning=rng.choice([None, "hm"]), media=media),
            ToolCall(name, rng.choice([{}, {"n": text}, "", '{"cut']), id),
            ToolCall(name, {}, id),
            ToolResult(rng.choice([text, None, {}, {"n": [1]}]), id=id, name=name, media=media),
            ToolResult(error=text, id=id, name=name, media=media),
            Instructions(text, inline=rng.random() < 0.8),
        ]
    )


def _batch(rng):
    format, roll = rng.choice(FORMATS), rng.random()
    if roll < 0.5:
        return [_plain(rng)]
    if roll < 0.7:
        call = rng.choice([None, ("stock", "{}", {})])
        return parse(samples.response(format, rng.choice(TEXTS), call))
    events = parse(samples.request(format))
    start = rng.randrange(len(events))
    return events[start : start + rng.randint(1, 7)]


def _harmed(rng, record):
    event, roll = record.event, rng.random()
    if roll < 0.04:
        event = Erased(tag_of(event), getattr(event, "call", None))
    elif roll < 0.07:
        event = Damaged()
    elif roll < 0.12:
        event = without_reasoning(event)
    elif roll < 0.17:
        event = replace(event, wire=None)
    return replace(record, event=event)


def records(chat, seed):
    """The records of a session of mixed events, some of them erased, damaged or stripped."""
    rng = random.Random(seed)
    events = [event for _ in range(rng.randint(1, 10)) for event in _batch(rng)]
    chat.append(UserTurn("first") if seed % 2 else Reply("first"), *events)
    opening = stream_of(chat).now().instructions()
    return [
        _harmed(rng, record)
        for record in [*filter(None, [opening]), *stream_of(chat).at().history()]
    ]


def spoiled(seed):
    """A payload in which a few values have been removed or replaced by junk."""
    rng = random.Random(seed)
    format = rng.choice(FORMATS)
    response = samples.response(format, "hi", ("stock", "{}", {}))
    payload = rng.choice([samples.request(format), samples.request(format), response])
    for _ in range(rng.randint(1, 3)):
        if places := list(_places(payload)):
            holder, key = rng.choice(places)
            if rng.random() < 0.3:
                del holder[key]
            else:
                holder[key] = rng.choice(copy.deepcopy(JUNK))
    return payload, rng.choice([format, None])


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
