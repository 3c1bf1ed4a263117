"""The events that record a request: what is new in it, and a `Request` that names the rest."""

import re
from typing import Any

from msgspec.structs import replace

from ..events import (
    Event,
    Extra,
    Instructions,
    Item,
    Request,
    Resent,
    Settings,
    ToolResult,
    UserTurn,
)
from ..folds.requests import as_sent, changes
from ..runs.replies import new_settings
from . import flat
from .flat import Extent
from .index import LastRequest, content, exact
from .matching import Match

# In a wire, the keys whose values are a provider's words and not anybody's text.
_FORMAL = {"role", "type", "status", "phase", "ttl", "id", "private", "detail"}
_HOLE = re.compile(r"\$(?:json:(?:spaced|[^\w]*)|[a-z]+(?::\d+)*)")


class Writing:
    """`events` are to follow the match's view. Once they have, the index may take `parsed`.

    With `instructs`, a changed system prompt becomes the session's instructions.
    """

    def __init__(self, match: Match, tags: dict[str, str] | None, *, instructs: bool) -> None:
        self._match, self._index, self._tags = match, match.index, tags
        self._extras: dict[int, int] = {}
        view, reading, last = match.view, match.reading, match.last
        stated = view.journal.policy.encode([Settings(reading.settings)])[0][0]
        self.events: list[Event] = []
        opening = [self._opening(reading.opening, instructs)] if reading.opening else []
        self.events += new_settings(view, stated)
        items = last.items[: last.stops[match.start]] if match.start else []
        lengths = [len(items)]
        for at in range(len(match.events)):
            items += self._items(at)
            lengths.append(len(items))
        stops = {n: last.stops[n] for n in list(last.stops)[-4:] if n < match.start}
        stops |= {n: lengths[count] for n, count in reading.after(match.start).stops.items()}
        self.parsed = LastRequest(reading.messages, items, stops)
        parts = changes(self._index.items, [*opening, *items])
        self.events.append(Request(reading.format, parts, reading.follows))

    def _add(self, event: Event) -> int:
        self.events.append(event)
        return self._match.view.seq + len(self.events)

    def _opening(self, prompt: Instructions, instructs: bool) -> Item:
        held = self._match.view.instructions()
        if held and content(held.event) == content(prompt):
            return self._repeat(prompt, held.seq, (exact(held.event), content(prompt)))
        return self._add(prompt) if instructs else self._extra(prompt)

    def _items(self, at: int) -> list[Item]:
        match, event = self._match, self._match.events[at]
        found = match.flats.get(at)
        asked = match.asked if at == match.question else None
        if found and (asked or (found.quoted and at not in match.new)):
            turn = asked and self._add(UserTurn(event.text[asked.start : asked.end], self._tags))
            spans = [*found.quoted, asked._replace(seq=turn)] if asked and turn else found.quoted
            return self._pieces(event, spans, found.erased)
        if at in match.new:
            if isinstance(event, UserTurn):
                event = replace(event, tags=self._tags)
            elif isinstance(event, ToolResult):
                event = replace(event, call=match.calls.get(at))
            return [self._add(event)]
        if (seq := match.twins.get(at)) is None:
            return [self._extra(event)]
        if seq in self._index.erased:
            return [seq]
        return [self._repeat(event, seq, self._index.hashes[seq])]

    def _repeat(self, event: Any, seq: int, hashes: tuple[int, int]) -> Item:
        if exact(event) == hashes[0]:
            return seq
        name = event.name if isinstance(event, ToolResult) else None
        resent = Resent(seq, event.wire, getattr(event, "id", None), name)
        fits = content(event) == hashes[1] and as_sent(event, resent) == as_sent(event)
        return resent if fits and _is_bare(event.wire and event.wire.data) else self._extra(event)

    def _extra(self, event: Any) -> int:
        key = exact(event)
        if not (seq := self._index.extras.get(key) or self._extras.get(key)):
            seq = self._extras[key] = self._add(Extra(event))
        return seq

    def _pieces(self, message: UserTurn, spans: list[Extent], erased: int) -> list[Item]:
        """The message with no text, and then each piece of its text."""
        items: list[Item] = [self._extra(replace(message, text=""))]
        text, done = message.text, 0
        for span in (*spans, Extent(len(text), len(text))):
            if gap := text[done : span.start]:
                unsafe = erased and not flat.is_only_labels(gap)
                items.append(-(erased if unsafe else self._extra(UserTurn(gap))))
            if piece := text[span.start : span.end]:
                items.append(-(span.seq or self._extra(UserTurn(piece))))
            done = span.end
        return items


def _is_bare(form: Any, key: str = "") -> bool:
    """Whether a wire holds no content, and so may outlive the erasure of its event."""
    if isinstance(form, dict):
        return all(_is_bare(value, name) for name, value in form.items())
    if isinstance(form, list):
        return all(_is_bare(value, key) for value in form)
    if isinstance(form, str):
        return not form or key in _FORMAL or bool(_HOLE.fullmatch(form))
    return form is None or isinstance(form, bool) or key == "index"
