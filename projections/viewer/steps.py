"""A part of a session as it is drawn: runs, their steps, and where their time went."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import Struct, to_builtins

from kernel import events as e
from kernel import receipts_v1 as first_release
from kernel.journal.view import View
from kernel.redaction.masking import redact

from .. import timeline
from ..captions import RETRY, Caption, caption, model_time, no_result
from ..memory.terms import best_span, matches, query_terms
from ..wording import command_line

# Never SVG, which can hold a script or name another file.
_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]{1000,}={0,2}")
# With more, a slice of the time bar would be too thin to point at.
_MOST_SLICES = 200
_MOST_SEARCHED = 1_000_000


class Step(Struct):
    """A record with its `event` masked, and its `place` in the conversation."""

    record: e.Record
    event: e.Event
    tag: str
    caption: Caption
    place: timeline.Placed


class Slice(NamedTuple):
    """A part of a run's time bar. `x` and `width` are percentages."""

    kind: str
    label: str
    seconds: float
    x: float
    width: float


class DrawnRun(NamedTuple):
    stretch: timeline.Stretch
    facts: list[str]
    steps: list[Step]
    slices: list[Slice]


def step_of(record: e.Record, place: timeline.Placed | None = None) -> Step:
    # Masked as an event, since some secrets are known only by the name of their field.
    event, place = redact(first_release.as_meant(record.event)), place or timeline.Placed(record)
    tag = "erased" if isinstance(event, e.Erased) else e.tag_of(event)
    shown = RETRY if place.attempt > 1 else caption(event)
    if isinstance(event, e.ToolCall) and isinstance(event.arguments, dict):
        shown = shown._replace(text=timeline.with_line_breaks(shown.text))
    return Step(record, event, tag, shown, place)


def runs_of(view: View, records: list[e.Record]) -> Iterator[DrawnRun]:
    for run in timeline.laid_out(view, records):
        steps = [step_of(place.record, place) for place in run.steps]
        slices = [] if run.status == "continued" else _slices(run)
        yield DrawnRun(run, timeline.facts(run, times=False), steps, slices)


def _slices(run: timeline.Stretch) -> list[Slice]:
    """Each timed model call and tool, in order, and then the rest of the run's time."""
    calls = {r.seq: r.event for r in run.records if isinstance(r.event, e.ToolCall)}
    names = {seq: call.name for seq, call in calls.items() if not call.parent}
    spent, end = [], run.start.at
    for record in run.records:
        if isinstance(event := record.event, e.Reply) and event.duration:
            spent.append(("model", event.model or "model", event.duration))
        elif isinstance(event, e.ToolResult) and event.duration and event.call in names:
            spent.append(("tools", names[event.call], event.duration))
        if isinstance(event, e.Reply | e.ToolResult) and record.run == run.start.run:
            end = max(end, record.at)
    timed = sum(seconds for *_, seconds in spent)
    if timed <= 0:
        return []
    if len(spent) > _MOST_SLICES:
        spent = [(k, k, sum(s for kind, _, s in spent if kind == k)) for k in ("model", "tools")]
    rest = (end - run.start.at).total_seconds() - timed
    if rest > timed / 20:
        spent.append(("rest", "neither model nor tools", rest))
    slices, x, total = [], 0.0, sum(seconds for *_, seconds in spent)
    for kind, label, seconds in spent:
        slices.append(Slice(kind, label, seconds, round(x, 2), round(100 * seconds / total, 2)))
        x += 100 * seconds / total
    return slices


def marked(text: str, query: str, length: int) -> list[tuple[str, bool]]:
    """So much of a masked text, around its best match, in pieces that say whether they match."""
    terms = dict.fromkeys(query_terms(query) or query_terms(query, stop_words=True), 1.0)
    done = 0
    if len(text) > length:
        low, high = best_span(text[:_MOST_SEARCHED], terms)
        first = low + next(matches(text[low:high], terms), (0,))[0]
        done = max(0, min(first - length // 4, len(text) - length))
    pieces, shown, at = [("…" * bool(done), False)], text[done : done + length], 0
    for start, end, _ in matches(shown, terms):
        if end > at:
            pieces += [(shown[at:start], False), (shown[max(at, start) : end], True)]
            at = end
    return [*pieces, (shown[at:] + "…" * (len(text) > done + length), False)]


def is_picture(item: e.Media) -> bool:
    return bool(item.data) and item.mime in _PICTURES


def as_json(value: object, indent: int | None = 2) -> str:
    text = json.dumps(to_builtins(value), ensure_ascii=False, indent=indent)
    return _BASE64.sub(lambda found: f"[{len(found[0]):,} characters of base64]", text)


def _readable(text: str) -> str:
    """JSON is laid out if it is long, and Korean that was written as escapes is shown as itself."""
    long = len(text) > 200
    if text.startswith(("[", "{")) and (long or "\\" in text):
        with suppress(ValueError, RecursionError):
            laid_out = json.dumps(json.loads(text), ensure_ascii=False, indent=2 if long else None)
            return timeline.with_line_breaks(laid_out)
    return text


FILTERS: dict[str, Callable[..., Any]] = {
    "command_line": command_line,
    "is_picture": is_picture,
    "marked": marked,
    "model_time": model_time,
    "no_result": no_result,
    "readable": _readable,
}
