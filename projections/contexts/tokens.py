"""Tokens: an estimate that needs no tokenizer, and what events cost in whichever format."""

import base64
import re
import string
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from io import BytesIO
from math import ceil, isfinite
from numbers import Real
from typing import TypeAlias, TypeVar

from kernel import events as e
from kernel import receipts_v1
from kernel.errors import InvalidInput
from kernel.events import tag_of
from kernel.formats import ERASED, NO_MESSAGE, PDF, as_text, as_words, mime_of, padded, unseen_text

from ..conversation import MAY_HAVE_RUN, MISSING, notice

Count: TypeAlias = Callable[[str], int]
T = TypeVar("T")

# What any message costs beside its text.
MESSAGE = 4
_AS_TEXT = "[Result from an earlier tool call of ]\n"
_ERASED = e.ToolResult(ERASED)
_UNKNOWN_SIZE = 1600
_BASE64_PER_TOKEN = 64
# Claude's rate, and the most that its newer models take. OpenAI charges more for a small image.
_PIXELS_PER_TOKEN, _LARGEST_IMAGE, _PER_IMAGE = 750, 4784, 300
_PER_PAGE = 2500
_PAGE = re.compile(rb"/Type\s*/Page\b")
_OBJECT_STREAM = re.compile(rb"/Type\s*/ObjStm\b.{0,500}?stream\r?\n", re.DOTALL)
_MOST_UNPACKED = 1 << 22

# Hundredths of a token for each byte of UTF-8; a longer character is charged at its first byte.
# Fitted to o200k, then raised by a quarter so that Claude's tokenizer is covered too. Newer
# Claude models need still more for code and lists, which line breaks and brackets give away.
_WEIGHTS_BY_KIND: list[tuple[bytes | range, int]] = [
    (range(0x80), 100),
    (string.ascii_letters.encode(), 31),
    (string.digits.encode(), 122),
    (string.punctuation.encode(), 53),
    (b" ", 10),
    (b"\r\t", 40),
    (b"`()[]<>#+", 140),
    (b"\n", 150),
    (range(0xC0, 0xF0), 120),  # Hangul costs 1.17 in cl100k.
    (range(0xF0, 0x100), 250),  # Emoji.
]


def _table(kinds: list[tuple[bytes | range, int]]) -> bytes:
    weights = {byte: weight for kind, weight in kinds for byte in kind}
    return bytes(weights.get(byte, 0) for byte in range(256))


_WEIGHTS, _FIRST_WEIGHTS = _table(_WEIGHTS_BY_KIND), _table(receipts_v1.WEIGHTS)
_in_use = ContextVar("kernel_weights", default=_WEIGHTS)


@contextmanager
def weights_of(version: int) -> Iterator[None]:
    """Weigh text as for a receipt of this version, whose lengths are in those weights."""
    token = _in_use.set(_FIRST_WEIGHTS if version == receipts_v1.VERSION else _WEIGHTS)
    try:
        yield
    finally:
        _in_use.reset(token)


def weight(text: str) -> float:
    """The estimate before rounding, which adds up over the parts of a text."""
    weights = text.encode("utf-8", "surrogatepass").translate(_in_use.get())
    if len(weights) < 40:
        return sum(weights) / 100
    # The low half of an Adler-32 is the sum of up to 256 bytes, many times as fast as `sum`.
    total = 0
    for at in range(0, len(weights), 256):
        total += zlib.adler32(weights[at : at + 256], 0) & 0xFFFF
    return total / 100


def estimate(text: str) -> int:
    """The tokens of `text`, by kind of character. It errs on the high side."""
    return int(weight(text) + 0.995)


def start_of(text: str, tokens: float) -> str:
    """The longest start of `text` that is estimated at no more than `tokens`."""
    lengths = range(1, min(len(text), int(tokens * 10)) + 1)
    return text[: bisect_right(lengths, tokens, key=lambda length: weight(text[:length]))]


def end_of(text: str, tokens: float) -> str:
    """The longest end of `text` that is estimated at no more than `tokens`."""
    return start_of(text[::-1], tokens)[::-1]


class Meter:
    """Prices events for one context, by the caller's `count` or the estimate, each only once."""

    def __init__(self, count: Count | None = None) -> None:
        if count is not None and not callable(count):
            raise InvalidInput("count must be a function from text to its number of tokens.")
        self._count = count
        self._texts: dict[str, int] = {}
        # By `id`. Each event is held too, so that no other can get its id.
        self._events: dict[int, tuple[int, e.Event]] = {}

    def count(self, text: str) -> int:
        if self._count is None:
            return estimate(text)
        if text not in self._texts:
            tokens: object = self._count(text)
            if not isinstance(tokens, Real) or not isfinite(tokens) or tokens < 0:
                raise InvalidInput(
                    f"count must return a number of tokens, 0 or more, not {tokens!r:.40}. "
                    "For a tokenizer, pass lambda text: len(tokenizer.encode(text))."
                )
            self._texts[text] = ceil(float(tokens))
        return self._texts[text]

    def cost(self, event: e.Event) -> int:
        if (known := self._events.get(id(event))) is None:
            known = self._events[id(event)] = _cost(event, self.count), event
        return known[0]

    def costs(self, records: Sequence[e.Record]) -> list[int]:
        """Each record's cost, with that of the repair that it will need among these."""
        calls = {record.seq for record in records if type(record.event) is e.ToolCall}
        targets = [answered_by(record.event) for record in records]
        answered, due, found = set(targets), due_in(records), []
        for record, target in zip(records, targets, strict=True):
            tokens = self.cost(event := record.event)
            if record.seq in calls and record.seq not in answered:
                tokens += self.cost(e.ToolResult(error=MAY_HAVE_RUN))
            elif target not in calls and tag_of(event) == "tool_result":
                tokens += self.count(_AS_TEXT + (getattr(event, "name", None) or ""))
            elif target in due:
                tokens += self.cost(notice(event if type(event) is e.ToolResult else _ERASED))
            found.append(tokens)
        return found


def due_in(records: Sequence[e.Record]) -> set[int]:
    """The seqs of the calls that a person has allowed the loop to run."""
    return {r.event.target for r in records if type(r.event) is e.Decision and r.event.due}


def answered_by(event: e.Event) -> int | None:
    """The seq of the call that `event` answers, if it is a result."""
    if type(event) is e.ToolResult or (type(event) is e.Erased and event.tag == "tool_result"):
        return event.call
    return None


def fitted(
    make: Callable[[int], T], price: Callable[[T], int], room: int, overhead: int = MESSAGE
) -> tuple[int, T]:
    """A length at which what `make` gives is priced within `room`, else 0, and what it gives."""
    length = max(room - overhead, 0)
    while (tokens := price(made := make(length))) > room and length:
        scale = (room - overhead) / max(tokens - overhead, 1)
        length = max(0, int(length * min(scale, 1) * 0.98) - 1)
    return length, made


def _cost(event: e.Event, count: Count) -> int:
    match event:
        case e.UserTurn():
            tokens = count(event.text if event.text.strip() else event.text + NO_MESSAGE)
        case e.Reply():
            tokens = count(event.text) + _reasoning(event, count)
        case e.ToolCall():
            tokens = MESSAGE + count(event.name) + count(as_text(event.arguments, "spaced"))
        case e.ToolResult():
            tokens = count(event.text if event.error is None else f"Error: {event.error}")
        case e.Instructions():
            tokens = count(f"<system>\n{event.text}\n</system>" if event.inline else event.text)
        case e.Erased("user" | "reply" | "tool_result") | e.Damaged():
            return MESSAGE + count(ERASED if type(event) is e.Erased else MISSING)
        case _:
            return 0
    if event.wire and (unseen := unseen_text(event)):
        tokens += count(unseen)
    for media in getattr(event, "media", ()):
        tokens += _attachment(media, count)
    return MESSAGE + tokens


def _reasoning(reply: e.Reply, count: Count) -> int:
    written = count(reply.reasoning) if reply.reasoning else 0
    data = reply.wire.data if reply.wire else None
    # Encrypted reasoning goes back whole, and only the provider's own figure says how long it is.
    if reply.usage and isinstance(data, dict) and "reasoning" in data.get("private", ()):
        return max(written, reply.usage.reasoning)
    return written


def _attachment(media: e.Media, count: Count) -> int:
    """An image costs by its size, and a PDF by the page."""
    if media.kind == "image":
        return _image(_content(media)) if media.data else _UNKNOWN_SIZE
    if mime_of(media) == PDF and (pages := _pages(_content(media))):
        return pages * _PER_PAGE
    return max(_UNKNOWN_SIZE, len(media.data or "") // _BASE64_PER_TOKEN, count(as_words(media)))


def _content(media: e.Media) -> bytes:
    try:
        return base64.b64decode(padded(media))
    except ValueError:
        return b""


def _image(content: bytes) -> int:
    import imagesize  # type: ignore[import-untyped]

    width, height = imagesize.get(BytesIO(content))
    if min(width, height) <= 0:
        return _UNKNOWN_SIZE
    return min(_PER_IMAGE + int(width * height) // _PIXELS_PER_TOKEN, _LARGEST_IMAGE)


def _pages(pdf: bytes) -> int:
    """Since PDF 1.5, the objects that describe pages may be inside compressed streams."""
    pages = len(_PAGE.findall(pdf))
    for found in _OBJECT_STREAM.finditer(pdf):
        packed = pdf[found.end() : pdf.find(b"endstream", found.end())]
        with suppress(zlib.error):
            pages += len(_PAGE.findall(zlib.decompressobj().decompress(packed, _MOST_UNPACKED)))
    return pages
