"""A part of a session as it is drawn: runs, their steps, and where their time went."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import Struct, to_builtins

from kernel import events as e
from kernel import first_release
from kernel.folds.calls import open_calls
from kernel.folds.history import history, is_undo
from kernel.journal.view import View
from kernel.redaction.masking import redact

from .. import timeline
from ..captions import RETRY, Caption, caption, model_time, no_result
from ..wording import command_line

# Never SVG, which can hold a script or name another file.
_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]{1000,}={0,2}")


class Step(Struct):
    """A record with its `event` masked. A `quiet` one is drawn only for a link to it.

    A call that has no result yet is `pending`.
    """

    record: e.Record
    event: e.Event
    tag: str
    caption: Caption
    depth: int = 0
    undone: bool = False
    quiet: bool = False
    beside_call: bool = False
    pending: e.PendingCall | None = None


class Slice(NamedTuple):
    """A part of a run's time bar. `x` and `width` are percentages."""

    kind: str
    label: str
    seconds: float
    x: float
    width: float


class Stretch(Struct):
    """A run, or a part of one. A `status` of "continued" says that it began further up."""

    title: str
    start: e.Record
    status: str
    facts: list[str]
    steps: list[Step]
    slices: list[Slice]


def step_of(record: e.Record) -> Step:
    # Masked as an event, since some secrets are known only by the name of their field.
    event = redact(first_release.as_meant(record.event))
    tag = "erased" if isinstance(event, e.Erased) else e.tag_of(event)
    return Step(record, event, tag, caption(event))


def runs_of(view: View, records: list[e.Record]) -> list[Stretch]:
    visible = view.still_visible(records)
    kept, said = {record.seq for record in visible}, history(visible, nested=True)
    pending = open_calls(said)
    if pending and records[-1].seq < view.seq:
        # Their results may have come since.
        pending = open_calls(view.history(records[0].seq - 1, nested=True))
    waiting = {call.seq: call for call in pending}
    rewritten = timeline.rewrites(view.read(records[0].seq, topic="retraction"))
    statuses = timeline.statuses(records, said, rewritten)
    following = view.record(records[-1].seq + 1)
    cut = following.run if following and e.tag_of(following.event) != "user" else None

    runs = []
    for stretch in timeline.stretches(records):
        steps, start = [], stretch[0]
        for record, depth, beside_call, attempt in timeline.in_order(stretch):
            steps.append(step := step_of(record))
            step.depth, step.beside_call = depth, beside_call
            step.caption = RETRY if attempt > 1 else step.caption
            step.quiet = attempt == 1 or isinstance(step.event, timeline.QUIET)
            stands = record.seq in kept or any(record.seq in seqs for seqs in rewritten)
            step.undone = not stands and not is_undo(record.event)
            step.pending = waiting.get(record.seq)
        if e.tag_of(start.event) != "user":
            runs.append(Stretch(f"Run {start.run}", start, "continued", [], steps, []))
            continue
        masked = [e.Record(0, "", s.record.seq, s.record.at, s.event) for s in steps]
        facts = timeline.facts(sorted(masked, key=lambda record: record.seq), times=False)
        status = "goes on" if start.run == cut and start.seq in kept else statuses[start.seq]
        runs.append(Stretch(timeline.title(start), start, status, facts, steps, _slices(steps)))
    return runs


def _slices(steps: list[Step]) -> list[Slice]:
    """Each timed model call and tool, in order, and then the rest of the run's time."""
    outer = (step for step in steps if not step.depth)
    names = {s.record.seq: s.event.name for s in outer if isinstance(s.event, e.ToolCall)}
    spent = []
    for step in steps:
        if isinstance(event := step.event, e.Reply) and event.duration:
            spent.append(("model", event.model or "model", event.duration))
        elif isinstance(event, e.ToolResult) and event.duration and event.call in names:
            spent.append(("tools", names[event.call], event.duration))
    timed = sum(seconds for *_, seconds in spent)
    if timed <= 0:
        return []
    end = max(step.record.at for step in steps if step.tag in ("reply", "tool_result"))
    rest = (end - steps[0].record.at).total_seconds() - timed
    if rest > timed / 20:
        spent.append(("rest", "neither model nor tools", rest))
    slices, x, total = [], 0.0, sum(seconds for *_, seconds in spent)
    for kind, label, seconds in spent:
        slices.append(Slice(kind, label, seconds, round(x, 2), round(100 * seconds / total, 2)))
        x += 100 * seconds / total
    return slices


def is_picture(item: e.Media) -> bool:
    return bool(item.data) and item.mime in _PICTURES


def as_json(value: object, indent: int | None = 2) -> str:
    text = json.dumps(to_builtins(value), ensure_ascii=False, indent=indent)
    return _BASE64.sub(lambda found: f"[{len(found[0]):,} characters of base64]", text)


def _readable(text: str) -> str:
    """JSON is laid out if it is long, and Korean that was written as escapes is shown as itself."""
    long = len(text) > 200
    if text.startswith(("[", "{")) and (long or "\\u" in text):
        with suppress(ValueError, RecursionError):
            return json.dumps(json.loads(text), ensure_ascii=False, indent=2 if long else None)
    return text


FILTERS: dict[str, Callable[..., Any]] = {
    "command_line": command_line,
    "is_picture": is_picture,
    "model_time": model_time,
    "no_result": no_result,
    "readable": _readable,
}
