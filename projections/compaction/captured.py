"""Rebuild what a captured model call was sent, from its `Request` event."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from kernel.errors import NotFound
from kernel.events import Erased, Extra, Item, Record, Request, Resent, UserTurn, tag_of
from kernel.folds.requests import CLIPPED, SENT, as_sent, items_of, renumbered, seq_of
from kernel.formats.turns import ERASED
from kernel.journal.stream import Stream
from kernel.runs.replies import settings_at

from ..conversation import Conversation
from .assembly import Context, Fate, Part
from .costs import cost, counter


class Captured(Context):
    """In its own `format`, `to` gives the request as it was sent, with nothing mended."""

    def __init__(self, stream: Stream, seq: int) -> None:
        requests = list(stream.read(upto=seq, topic="request"))
        if (
            not requests
            or requests[-1].seq != seq
            or type(sent := requests[-1].event) is not Request
        ):
            raise NotFound(
                f'The request at event {seq} of session "{stream.id}" is erased or damaged. '
                "Pick another reply."
            )
        items, count = items_of(requests), counter(None)
        stored = {record.seq: record for record in _read(stream, {*map(seq_of, items)} - {0})}
        records, parts = requested(requests[-1], items, stored)
        parts = [
            replace(p, tokens=cost(r.event, count)) for p, r in zip(parts, records, strict=True)
        ]
        self._records, self._parts, self.format = tuple(records), tuple(parts), sent.format
        self.tokens, self.budget = sum(part.tokens for part in parts), None
        whole = not any(_is_clipped(record.event) for record in records)
        self.exact = whole and all(part.fate != "dropped" for part in parts)
        self.settings = settings_at(stream.at(seq)) | (sent.settings or {})
        if sent.follows:
            self.settings["previous_response_id"] = sent.follows

    def to(self, format: str, *, repair: bool = True) -> dict[str, Any]:
        return self._in_order().to(format, repair=repair and format != self.format)

    def repairs(self, format: str = "openai") -> list[Any]:
        return [] if format == self.format else self._in_order().repairs(format)

    def transcript(self) -> str:
        return self._in_order().transcript()

    def _in_order(self) -> Conversation:
        """Numbered afresh, since a request may hold an event twice, or out of its order."""
        return Conversation(renumbered(self._records))


def requested(
    request: Record, items: list[Item], stored: Mapping[int, Record]
) -> tuple[list[Record], list[Part]]:
    """The messages that a request's items stand for, given the records that they name."""
    records: list[Record] = []
    parts: list[Part] = []
    for item in items:
        record = stored.get(seq_of(item)) or replace(request, event=Erased("user"), seq=0)
        event: Any = record.event.event if isinstance(record.event, Extra) else record.event
        fate: Fate = "added" if isinstance(record.event, Extra) else "kept"
        why = "by the program" if fate == "added" else "sent"
        if isinstance(event, Erased) or tag_of(event) not in SENT:
            fate, why = "dropped", "erased" if isinstance(event, Erased) else "damaged"
            event = Erased("user") if tag_of(event) not in SENT else event
        else:
            event = as_sent(event, item if isinstance(item, Resent) else None)
        part = Part(record.seq, record.seq, tag_of(event), fate, why, 0)
        if isinstance(item, int) and item < 0 and records:
            record, whole = records.pop(), parts.pop()
            first = record.event if isinstance(record.event, UserTurn) else UserTurn("")
            event = replace(first, text=first.text + getattr(event, "text", ERASED))
            joined = Part(None, None, "user", "kept", "one text, made of several events", 0)
            part = next((one for one in (whole, part) if one.fate == "dropped"), joined)
        records.append(replace(record, event=event))
        parts.append(part)
    return records, parts


def _is_clipped(event: Any) -> bool:
    said = getattr(event, "text", None) or str(getattr(event, "arguments", ""))
    return getattr(event, "clipped", False) or said.endswith(CLIPPED)


def _read(stream: Stream, seqs: set[int]) -> Iterator[Record]:
    """The records at these seqs and near them, without the long stretches between."""
    ordered = sorted(seqs)
    gaps = [(a, b) for a, b in pairwise(ordered) if b - a > 32]
    starts, ends = [*ordered[:1], *(b for _, b in gaps)], [*(a for a, _ in gaps), *ordered[-1:]]
    for first, last in zip(starts, ends, strict=True):
        yield from stream.read(first - 1, last)
