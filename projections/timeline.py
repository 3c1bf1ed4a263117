"""How `kernel replay` and the viewer lay a session out: run by run, each call with its result.

One event as a label and a few words, for `replay`, `tail` and the viewer.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from textwrap import indent
from typing import Any, NamedTuple

from msgspec import Struct

from kernel import events as e
from kernel import receipts_v1 as first_release
from kernel.folds.calls import calls_in, meaning, pending
from kernel.folds.history import history, is_undo, restated_run
from kernel.folds.state import Status, fold, status_after
from kernel.formats.settings import tools_of
from kernel.journal.stream import Stream
from kernel.journal.view import View
from kernel.redaction.masking import redact
from kernel.runs import workers as crashes
from kernel.runs.outcomes import listed

from .wording import duration

_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')


class Placed(Struct):
    """A record, nested in `depth` calls. It is `beside_call` if it is drawn under its own call.

    For the start of a call, `attempt` says which try it is, from 1. For all else it is 0. A
    `quiet` one is drawn only on request. A call that has no result yet is `pending`.
    """

    record: e.Record
    depth: int = 0
    beside_call: bool = False
    attempt: int = 0
    quiet: bool = False
    undone: bool = False
    pending: e.PendingCall | None = None
    notes: list[str] = []


class Stretch(Struct):
    """A run from its `start`, or what follows an undo, which has the `status` "continued".

    `records` is all of it, and `steps` what is to be drawn. If that is less, it is `partial`.
    """

    title: str
    start: e.Record
    status: str
    records: list[e.Record]
    steps: list[Placed]
    partial: bool


def laid_out(view: View, shown: list[e.Record]) -> Iterator[Stretch]:
    """Some records of a session, and under their calls all that came of them, however late."""
    if not shown:
        return
    seqs = {record.seq for record in shown}
    known = _with_outcomes(view, _whole_runs(view, shown), seqs)
    visible = view.still_visible(known)
    kept, said = {record.seq for record in visible}, history(visible, nested=True)
    calls = calls_in(said).values()
    # Whether a worker has a call can only be told of the present.
    stream, is_present = Stream(view.journal, view.id), view.head and view.head.seq <= view.seq
    unanswered = listed(stream, calls) if is_present else pending(calls)
    waiting = {call.seq: call for call in unanswered}
    rewritten = _rewrites(view.read(known[0].seq, topic="retraction"))
    statuses = _statuses(known, said, rewritten)
    if is_present and statuses.get(turn := stream.now().state.turn) == "unfinished":
        if crashes.crash_of(stream):
            statuses[turn] = "crashed"
        elif crashes.is_live(stream):
            statuses[turn] = "running"
    kept |= {record.seq for record in known if any(record.seq in gone for gone in rewritten)}

    for start, records in _regrouped(known, view.read(known[-1].seq, topic="child"), shown):
        steps = list(_in_order(records, seqs, start.run))
        for step in steps:
            record = step.record
            is_known = record.seq <= known[-1].seq
            step.undone = is_known and record.seq not in kept and not is_undo(record.event)
            step.pending = waiting.get(record.seq)
        if steps:
            status, partial = statuses.get(start.seq, "continued"), len(steps) < len(records)
            yield Stretch(_title(start), start, status, records, steps, partial)


def _whole_runs(view: View, shown: list[e.Record]) -> list[e.Record]:
    first, last = shown[0], shown[-1]
    has_gaps = last.seq - first.seq >= len(shown)
    records = list(view.read(first.seq - 1, last.seq)) if has_gaps else shown
    if first.run and not _is_turn(first):
        earlier = view.read(upto=first.seq - 1, backward=True)
        turn = next(filter(_is_turn, earlier), first)
        records = [*view.read(turn.seq - 1, first.seq - 1), *records]
    later = view.read(last.seq, page=16) if last.run else ()
    return [*records, *takewhile(lambda record: not _is_turn(record), later)]


def _with_outcomes(view: View, records: list[e.Record], shown: set[int]) -> list[e.Record]:
    """With the rest of the session, if a call that is shown may have been settled there."""
    if records[-1].seq >= view.seq:
        return records
    said = history(view.still_visible(records), nested=True)
    results = (record.event for record in said if isinstance(record.event, e.ToolResult))
    told_unknown = {result.call for result in results if result.error_type == "UncertainCall"}
    is_settled = shown.isdisjoint({*calls_in(said), *told_unknown})
    return records if is_settled else [*records, *view.read(records[-1].seq)]


def _regrouped(
    known: list[e.Record], later_children: Iterable[e.Record], shown: list[e.Record]
) -> list[tuple[e.Record, list[e.Record]]]:
    """Each stretch that is shown: its first record, and those that belong to it."""
    seqs = {record.seq for record in shown}
    found: list[tuple[e.Record, list[e.Record]]] = []
    of_call: dict[int | None, list[e.Record]] = {}
    of_run: dict[int, list[e.Record]] = {}

    def home(event: e.Event) -> list[e.Record] | None:
        # An import links its sub-agents last, whichever run began them.
        by_run = of_run.get(event.run) if isinstance(event, e.Child) and not event.call else None
        return of_call.get(e.call_of(event), by_run)

    before: e.Event | None = None
    for record in known:
        # An undo goes back to an earlier run.
        if not before or _is_turn(record) or (is_undo(before) and before.run is not None):
            found.append((record, []))
        own, before = home(record.event) or found[-1][1], record.event
        own.append(record)
        if record.seq in seqs or e.call_of(record.event) in of_call:
            if record.run and own is found[-1][1]:
                of_run[record.run] = own
            if e.tag_of(record.event) == "tool_call":
                of_call[record.seq] = own
    for record in later_children:
        if its := home(record.event):
            its.append(record)
    return found


def _in_order(records: list[e.Record], shown: set[int], run: int) -> Iterator[Placed]:
    """What belongs to a call comes straight after it, and a sub-agent before the call's result."""
    calls = {r.seq for r in records if e.tag_of(r.event) == "tool_call"}
    under: dict[int | None, list[e.Record]] = defaultdict(list)
    for record in records:
        call = e.call_of(record.event)
        siblings = under[call if call in calls else None]
        is_late_link = call in calls and isinstance(record.event, e.Child) and siblings
        follows_result = is_late_link and e.tag_of(siblings[-1].event) == "tool_result"
        siblings.insert(len(siblings) - bool(follows_result), record)
    is_drawn = not shown.isdisjoint(record.seq for record in records if record.run == run)
    todo = [(record, 0, False) for record in reversed(under[None])]
    attempts: Counter[int] = Counter()
    while todo:
        record, depth, beside_call = todo.pop()
        event, attempt = record.event, 0
        if isinstance(event, e.ToolStarted) and event.arguments is None:
            attempt = attempts[event.call] = attempts[event.call] + 1
        is_child = isinstance(event, e.Child)
        of_this_run = isinstance(event, e.Child) and not event.call and event.run in (0, run)
        came_later = of_this_run and is_drawn and record.run != run
        if drawn := record.seq in shown or beside_call or came_later:
            drawn_elsewhere = is_child and not (beside_call or of_this_run)
            quiet = attempt == 1 or _is_bookkeeping(event) or drawn_elsewhere
            notes = _notes(record, beside_call, run)
            yield Placed(record, depth, beside_call, attempt, quiet, notes=notes)
        for inner in reversed(under[record.seq]):
            todo.append((inner, depth + isinstance(inner.event, e.ToolCall), drawn))


def _notes(record: e.Record, beside_call: bool, run: int) -> list[str]:
    result, notes = record.event, list[str]()
    if not isinstance(result, e.ToolResult):
        return notes
    if earlier := result.repeats:
        where = "" if earlier.session == record.session else f" of {earlier.session}"
        notes.append(f"not run again: the result of call {earlier.seq}{where}")
    elif result.duration is not None:
        notes.append(duration(result.duration))
    if not beside_call:
        notes.append(f"answers call {result.call}" if result.call else "answers no call")
    elif record.run != run:
        notes.append(f"came during run {record.run}")
    return notes


def _is_bookkeeping(event: e.Event) -> bool:
    match event:
        case e.State("kernel", "crashed" | "resumed"):
            return False
    return isinstance(event, e.State | e.Request | e.Extra)


def _is_turn(record: e.Record) -> bool:
    return e.tag_of(record.event) == "user"


def with_line_breaks(text: str) -> str:
    """JSON, or a call's arguments, with each string of several lines written as a block."""

    def block(literal: re.Match[str]) -> str:
        with suppress(ValueError):
            if "\\n" in literal[0] and "\n" in (value := json.loads(literal[0])).strip():
                # Indented, so that no line of it can pose as the end of the block.
                lines = indent(value.removesuffix("\n"), "  ")
                return f'"""\n{lines}\n"""'
        return literal[0]

    return _JSON_STRING.sub(block, text)


def _title(turn: e.Record) -> str:
    first_in = _is_turn(turn) and restated_run(turn.event)
    return f"Run {first_in} again" if first_in else f"Run {turn.run}"


def _rewrites(retractions: Iterable[e.Record]) -> list[range]:
    """The seqs that a framework dropped from its history. What happened there still stands."""
    events = (record.event for record in retractions)
    return [range(u.first, u.last + 1) for u in events if isinstance(u, e.Retraction) and u.rewrite]


def _statuses(
    records: Iterable[e.Record], history: list[e.Record], rewritten: list[range]
) -> dict[int, str]:
    """By the seq of its user turn, each run's status or, if it has left the `history`, why."""
    by_run = defaultdict(list)
    for record in history:
        by_run[record.run].append(record)
    gone: dict[int, str] = {}
    current: dict[int, tuple[int, Status]] = {}
    for record in records:
        event, seq = record.event, record.seq
        if isinstance(event, e.Late) and event.failure and event.run in current:
            turn, status = current[event.run]
            current[event.run] = turn, status_after(status, event.failure, False)
        elif e.tag_of(event) != "user":
            continue
        elif record in by_run[record.run][:1]:
            current[record.run] = seq, fold(by_run[record.run]).status
        else:
            gone[seq] = "no longer in the history" if any(seq in s for s in rewritten) else "undone"
    return gone | dict(current.values())


def facts(stretch: Stretch, *, times: bool = True) -> list[str]:
    """A run's length, models, tokens and tags. With `times`, the model's and the tools' too."""
    turn, run, found = stretch.start, stretch.records, list[str]()
    if not _is_turn(turn):
        return found
    replies = [r for r in run if isinstance(r.event, e.Reply | e.Failure)]
    if replies and replies[-1].at > turn.at:
        found.append(duration((replies[-1].at - turn.at).total_seconds()))
    spent = [r.event.duration for r in run if isinstance(r.event, e.Reply) and r.event.duration]
    if times and spent:
        found.append(f"model {duration(sum(spent))}")
        outer = {r.seq for r in run if isinstance(r.event, e.ToolCall) and not r.event.parent}
        results = [r.event for r in run if isinstance(r.event, e.ToolResult)]
        if waited := sum(result.duration or 0 for result in results if result.call in outer):
            found.append(f"tools {duration(waited)}")
    models = [r.event.model for r in run if isinstance(r.event, e.Reply) and r.event.model]
    found += dict.fromkeys(models)
    if used := [r.event.usage for r in run if isinstance(r.event, e.Reply) and r.event.usage]:
        found.append(f"{sum(u.input for u in used):,} in, {sum(u.output for u in used):,} out")
    if isinstance(turn.event, e.UserTurn):
        tags = redact(e.UserTurn("", turn.event.tags)).tags or {}
        found += [f"{name}={value}" for name, value in tags.items()]
    return found + ["only a part of it is shown"] * stretch.partial


def what_went_wrong(records: list[e.Record]) -> Iterator[e.Record]:
    """Errors, failures, replies cut short and calls with no result, after what led to each."""
    calls = {r.seq for r in records if e.tag_of(r.event) == "tool_call"}
    answered = {e.call_of(r.event) for r in records if e.tag_of(r.event) == "tool_result"}
    wrong = [r for r in records if _is_wrong(r.event) or (r.seq in calls and r.seq not in answered)]
    seqs = {seq for record in wrong for seq in (record.seq, e.call_of(record.event))}
    runs = {record.run for record in wrong}
    return (r for r in records if r.seq in seqs or (e.tag_of(r.event) == "user" and r.run in runs))


def _is_wrong(event: e.Event) -> bool:
    match event:
        case e.ToolResult():
            return event.failed
        case e.Reply():
            return meaning(event.stop).fault is not None
        case e.Late():
            return event.failure is not None
    return e.tag_of(event) in ("failure", "damaged")


class Caption(NamedTuple):
    label: str
    text: str
    style: str = "dim"


RETRY = Caption("retry", "started again", "yellow")


def caption(event: e.Event) -> Caption:
    match event := first_release.as_meant(event):
        case e.Instructions():
            return Caption("system", event.text)
        case e.UserTurn():
            return Caption("user", _with_media(event.text, event.media), "cyan")
        case e.Reply():
            stop = (
                f"[stopped: {event.stop}]" if event.stop not in (None, "end", "tool_calls") else ""
            )
            text = "\n".join(filter(None, [_with_media(event.text, event.media), stop]))
            return Caption("assistant", text, "yellow" if stop else "green")
        case e.ToolCall():
            return Caption("call", signature(event.name, event.arguments), "magenta")
        case e.ToolResult():
            text = _with_media(event.text, event.media) or "(empty)"
            if event.late:
                return Caption("late", f"not given to the model: {text}", "yellow")
            return Caption("✗ error", text, "red") if event.failed else Caption("✓ result", text)
        case e.Failure():
            return Caption("✗ failure", event.error, "red")
        case e.Note():
            return Caption("note", f"({event.scope}{', held' * event.held}) {event.text}", "blue")
        case e.Summary():
            return Caption(
                "summary", f"of the events through {event.upto}, by {event.by}\n{event.text}"
            )
        case e.Score():
            comment = f": {event.comment}" if event.comment else ""
            return Caption(
                "score", f"{event.name}={event.value} for run {event.run}{comment}", "blue"
            )
        case e.Custom():
            return Caption(
                "custom", f"{event.name} {'' if event.data is None else _json(event.data)}"
            )
    return _bookkeeping(event)


def no_result(call: e.PendingCall) -> Caption:
    if call.running:
        return Caption("… open", "an equal call is running" if call.equals else "running", "yellow")
    if call.equals:
        return Caption("? unknown", "not run: an equal call may have run", "yellow")
    if call.reason == "unguarded":
        return Caption("? unknown", "no result: not known whether it ran", "yellow")
    if call.uncertain:
        return Caption("? unknown", "no result: it may have run", "yellow")
    if call.held:
        return Caption("… open", "waiting for approval", "yellow")
    allowed = "allowed: it runs when the agent next resumes"
    return Caption("… open", allowed if call.allowed else "not run", "yellow")


def model_time(reply: e.Reply) -> str:
    first = "" if reply.first_token is None else f", first token at {duration(reply.first_token)}"
    return "" if reply.duration is None else duration(reply.duration) + first


def signature(name: str, arguments: dict[str, Any] | str) -> str:
    if isinstance(arguments, dict):
        arguments = ", ".join(f"{key}={_json(value)}" for key, value in arguments.items())
    return f"{name}({arguments})"


def _bookkeeping(event: e.Event) -> Caption:
    match event:
        case e.ToolStarted(name=str(name), arguments=dict(arguments)):
            return Caption("edited", signature(name, arguments), "yellow")
        case e.State("kernel", "crashed"):
            return Caption("crashed", "its worker died", "red")
        case e.State("kernel", "resumed"):
            return Caption("resumed", "taken up again", "yellow")
        case e.Done():
            return Caption("done", "the result is the answer")
        case e.Retraction(rewrite=True):
            return Caption("rewrite", f"the framework dropped {_span(event.first, event.last)}")
        case e.ToolStarted():
            return Caption("started", f"call {event.call}")
        case e.Decision(equals=e.CallRef(seq=int(seq))):
            return Caption("waits", f"call {event.target} equals call {seq}", "yellow")
        case e.Decision():
            verdict = {True: "allowed", False: "denied", None: "held"}[event.allow]
            return Caption(verdict, f"{'note' if event.scope else 'call'} {event.target}", "yellow")
        case e.Retraction(scope=None):
            return Caption("undo", f"took back {_span(event.first, event.last)}", "yellow")
        case e.Retraction():
            return Caption("withdrawn", f"note {event.first}")
        case e.Fork():
            return Caption("fork", f"of {event.parent}, after event {event.upto}", "yellow")
        case e.Erasure():
            return Caption("erasure", ", ".join(_span(*span) for span in event.ranges), "yellow")
        case e.Job():
            text = f"{event.name} {event.status} {event.detail or ''}"
            return Caption("job", text, "red" if event.status == "failed" else "dim")
        case e.Import():
            return Caption("import", f"from {event.source} ({event.format})")
        case e.Settings():
            return Caption("settings", settings(event.data) or "(none)")
        case e.Request():
            return Caption("request", f"sent as {event.format}")
        case e.Extra():
            return Caption("extra", f"sent, but not in the history: {caption(event.event).text}")
        case e.Child():
            return Caption("child", f"{event.name} goes on in session {event.session}", "blue")
        case e.Parent():
            return Caption("parent", f"begun by event {event.seq} of {event.session}", "blue")
        case e.Late(reply=e.Reply(text="", stop=None) as paid, calls=(), failure=None):
            return Caption("spent", f"a call to {paid.model or 'a model'} outside the conversation")
        case e.Late():
            parts = (event.reply, *event.calls, event.failure)
            said = " ".join(caption(part).text for part in parts if part)
            return Caption("late", f"from run {event.run}, after it was replaced: {said}", "yellow")
        case e.State():
            return Caption("state", f"{event.framework} {event.kind}")
        case e.Erased():
            return Caption("erased", f"({event.tag})")
        case e.Unknown():
            return Caption("unknown", f"{event.tag}, version {event.version}")
    return Caption("✗ damaged", "unreadable or missing; run `kernel verify`", "red")


def settings(data: dict[str, Any]) -> str:
    """The model first, the tools by name, and long values cut short."""
    words = []
    for name, value in sorted(data.items(), key=lambda item: item[0] != "model"):
        if name == "config" and isinstance(value, dict):
            words.append(settings(value))
        elif name == "tools" and isinstance(value, list):
            tools = tools_of({name: value})
            names = (t.get("name") or t.get("type") or next(iter(t), "?") for t in tools)
            words.append(f"tools=[{', '.join(map(str, names))}]")
        elif value not in ({}, None):
            text = _json(value)
            words.append(f"{name}={text if len(text) <= 60 else text[:59] + '…'}")
    return ", ".join(filter(None, words))


def _span(first: int, last: int) -> str:
    return f"event {first}" if first == last else f"events {first} to {last}"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_media(text: str, media: tuple[e.Media, ...]) -> str:
    marks = [f"[{' '.join(filter(None, [item.kind, item.name or item.mime]))}]" for item in media]
    return " ".join(filter(None, [text, *marks]))
