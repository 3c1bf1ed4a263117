"""A session as `kernel replay` and the viewer show it: run by run, each call with its result."""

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
from kernel.folds import (
    Status,
    calls_in,
    fails,
    fold,
    history_in,
    is_undo,
    meaning,
    pending,
    restated_run,
)
from kernel.formats import tools_of
from kernel.journal import Stream, View
from kernel.receipts_v1 import as_meant
from kernel.redaction import mask, redact
from kernel.runs import crash_of, is_live, listed

from .wording import duration

_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')


class Caption(NamedTuple):
    """An event as a label and a few words."""

    label: str
    text: str
    style: str = "dim"


class Step(Struct):
    """A record, and its `event` as it is to be shown. It is nested in `depth` calls.

    It is `beside_call` if it is drawn under its own call. For the start of a call, `attempt` says
    which try it is, from 1. A `quiet` step is drawn only on request. A call that has no result
    yet is `pending`.
    """

    record: e.Record
    event: e.Event
    caption: Caption
    depth: int = 0
    beside_call: bool = False
    attempt: int = 0
    quiet: bool = False
    undone: bool = False
    pending: e.PendingCall | None = None
    notes: list[str] = []

    @classmethod
    def of(cls, record: e.Record, secrets: bool = False) -> "Step":
        # Masked as an event, since some secrets are known only by the name of their field.
        event = as_meant(record.event if secrets else redact(record.event))
        shown = caption(event)
        if isinstance(event, e.ToolCall) and isinstance(event.arguments, dict):
            shown = shown._replace(text=with_line_breaks(shown.text))
        return cls(record, event, shown)

    @property
    def tag(self) -> str:
        return "erased" if isinstance(self.event, e.Erased) else e.tag_of(self.event)


class Stretch(Struct):
    """A run from its `start`, or what follows an undo, which has the `status` "continued".

    `records` is all of it, and `steps` what is to be drawn.
    """

    start: e.Record
    status: str
    records: list[e.Record]
    steps: list[Step]

    @property
    def title(self) -> str:
        first_in = _is_turn(self.start) and restated_run(self.start.event)
        return f"Run {first_in} again" if first_in else f"Run {self.start.run}"

    def timed(self) -> Iterator[tuple[str, str, float]]:
        """Each timed reply and outermost call: "model" or "tools", its name, and its seconds."""
        names: dict[int | None, str] = {}
        for record in self.records:
            match event := record.event:
                case e.Reply() if event.duration:
                    yield "model", event.model or "model", event.duration
                case e.ToolCall() if not event.parent:
                    names[record.seq] = event.name
                case e.ToolResult() if event.duration and event.call in names:
                    yield "tools", names[event.call], event.duration

    def times(self) -> dict[str, float]:
        """The seconds that the model took, and those of the tools."""
        spent = dict.fromkeys(("model", "tools"), 0.0)
        for kind, _, seconds in self.timed():
            spent[kind] += seconds
        return spent

    def facts(self, *, times: bool = True) -> list[str]:
        """A run's length, models, tokens and tags. With `times`, the model's and the tools' too."""
        turn, found = self.start, list[str]()
        if not _is_turn(turn):
            return found
        ends = [r.at for r in self.records if isinstance(r.event, e.Reply | e.Failure)]
        if ends and ends[-1] > turn.at:
            found.append(duration((ends[-1] - turn.at).total_seconds()))
        if times and (spent := self.times())["model"]:
            found += [f"{kind} {duration(seconds)}" for kind, seconds in spent.items() if seconds]
        replies = [record.event for record in self.records if isinstance(record.event, e.Reply)]
        found += map(mask, dict.fromkeys(reply.model for reply in replies if reply.model))
        if used := [reply.usage for reply in replies if reply.usage]:
            found.append(f"{sum(u.input for u in used):,} in, {sum(u.output for u in used):,} out")
        if isinstance(turn.event, e.UserTurn):
            tags = redact(e.UserTurn("", turn.event.tags)).tags or {}
            found += [f"{name}={value}" for name, value in tags.items()]
        return found + ["only a part of it is shown"] * (len(self.steps) < len(self.records))


def laid_out(view: View, shown: list[e.Record], secrets: bool = False) -> Iterator[Stretch]:
    """Some records of a session, and under their calls all that came of them, however late."""
    if not shown:
        return
    seqs = {record.seq for record in shown}
    known = _with_outcomes(view, _whole_runs(view, shown), seqs)
    visible = view.still_visible(known)
    said = history_in(visible, nested=True)
    # What a framework has dropped from its history still stands.
    undos = (record.event for record in view.read(known[0].seq, topic="retraction"))
    rewritten = [range(u.first, u.last + 1) for u in undos if is_undo(u) and u.rewrite]
    undone = {r.seq for r in known if not is_undo(r.event)} - {r.seq for r in visible}
    undone = {seq for seq in undone if not any(seq in span for span in rewritten)}
    statuses = _statuses(known, said, rewritten)
    # Whether a worker has a run or a call can only be told of the present.
    stream, is_present = Stream(view.journal, view.id), view.head and view.head.seq <= view.seq
    calls = calls_in(said).values()
    waiting = {call.seq: call for call in (listed(stream, calls) if is_present else pending(calls))}
    if is_present and statuses.get(turn := stream.now().state.turn) == "unfinished":
        if crash_of(stream):
            statuses[turn] = "crashed"
        elif is_live(stream):
            statuses[turn] = "running"
    for start, records in _stretches(known, view.read(known[-1].seq, topic="child"), seqs):
        if steps := list(_steps(records, seqs, start.run, secrets)):
            for step in steps:
                step.undone, step.pending = step.record.seq in undone, waiting.get(step.record.seq)
            yield Stretch(start, statuses.get(start.seq, "continued"), records, steps)


def _whole_runs(view: View, shown: list[e.Record]) -> list[e.Record]:
    """The records from the start of the first run that is shown to the end of the last."""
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
    said = history_in(view.still_visible(records), nested=True)
    results = (record.event for record in said if isinstance(record.event, e.ToolResult))
    told_unknown = {result.call for result in results if result.error_type == "UncertainCall"}
    is_settled = shown.isdisjoint({*calls_in(said), *told_unknown})
    return records if is_settled else [*records, *view.read(records[-1].seq)]


def _stretches(
    known: list[e.Record], later_children: Iterable[e.Record], shown: set[int]
) -> list[tuple[e.Record, list[e.Record]]]:
    """Each stretch that is shown: its first record, and those that belong to it."""
    found: list[tuple[e.Record, list[e.Record]]] = []
    # The records of the stretch in which each call was made, and each run was shown.
    of_call: dict[int | None, list[e.Record]] = {}
    of_run: dict[int, list[e.Record]] = {}

    def home(event: e.Event) -> list[e.Record] | None:
        # An import links its sub-agents last, whichever run began them.
        by_run = of_run.get(event.run) if isinstance(event, e.Child) and not event.call else None
        return of_call.get(e.call_of(event), by_run)

    before: e.Event | None = None
    for record in known:
        is_back_in_an_earlier_run = before and is_undo(before) and before.run is not None
        if not before or _is_turn(record) or is_back_in_an_earlier_run:
            found.append((record, []))
        own, before = home(record.event) or found[-1][1], record.event
        own.append(record)
        if record.seq in shown or e.call_of(record.event) in of_call:
            if record.run and own is found[-1][1]:
                of_run[record.run] = own
            if e.tag_of(record.event) == "tool_call":
                of_call[record.seq] = own
    for record in later_children:
        if its := home(record.event):
            its.append(record)
    return found


def _steps(records: list[e.Record], shown: set[int], run: int, secrets: bool) -> Iterator[Step]:
    """What belongs to a call comes straight after it, and a sub-agent before the call's result."""
    calls = {r.seq for r in records if e.tag_of(r.event) == "tool_call"}
    under: dict[int | None, list[e.Record]] = defaultdict(list)
    for record in records:
        call = e.call_of(record.event)
        siblings = under[call if call in calls else None]
        is_late_link = call in calls and isinstance(record.event, e.Child) and siblings
        follows_result = is_late_link and e.tag_of(siblings[-1].event) == "tool_result"
        siblings.insert(len(siblings) - bool(follows_result), record)
    run_is_shown = not shown.isdisjoint(record.seq for record in records if record.run == run)
    todo = [(record, 0, False) for record in reversed(under[None])]
    attempts: Counter[int] = Counter()
    while todo:
        record, depth, beside_call = todo.pop()
        event, attempt = record.event, 0
        if isinstance(event, e.ToolStarted) and event.arguments is None:
            attempt = attempts[event.call] = attempts[event.call] + 1
        is_own_child = isinstance(event, e.Child) and not event.call and event.run in (0, run)
        is_linked_later = is_own_child and run_is_shown and record.run != run
        if drawn := record.seq in shown or beside_call or is_linked_later:
            step = Step.of(record, secrets)
            step.depth, step.beside_call, step.attempt = depth, beside_call, attempt
            drawn_elsewhere = isinstance(event, e.Child) and not (beside_call or is_own_child)
            step.quiet = attempt == 1 or _is_bookkeeping(event) or drawn_elsewhere
            step.notes = _notes(record, beside_call, run)
            if attempt > 1:
                step.caption = Caption("retry", "started again", "yellow")
            yield step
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
            current[event.run] = turn, "failed" if fails(status, event.failure) else status
        elif e.tag_of(event) != "user":
            continue
        elif record in by_run[record.run][:1]:
            current[record.run] = seq, fold(by_run[record.run]).status
        else:
            gone[seq] = "no longer in the history" if any(seq in s for s in rewritten) else "undone"
    return gone | dict(current.values())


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


def caption(event: e.Event) -> Caption:
    match event := as_meant(event):
        case e.Instructions():
            return Caption("system", event.text)
        case e.UserTurn():
            return Caption("user", _with_media(event.text, event.media), "cyan")
        case e.Reply():
            stop = "" if event.stop in (None, "end", "tool_calls") else f"[stopped: {event.stop}]"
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
            about = f"of the events through {event.upto}, by {event.by}"
            return Caption("summary", f"{about}\n{event.text}")
        case e.Score(name, value, run, comment):
            reason = f": {comment}" if comment else ""
            return Caption("score", f"{name}={value} for run {run}{reason}", "blue")
        case e.Custom(name, data):
            return Caption("custom", f"{name} {'' if data is None else _json(data)}")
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
