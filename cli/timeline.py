"""A session drawn run by run, each call beside its result."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, tzinfo

from rich.text import Text

import kernel
from kernel import events as e
from kernel.events import PendingCall
from kernel.folds.calls import open_calls
from kernel.folds.restating import restated_run
from kernel.folds.state import fold
from kernel.inputs import in_zone
from kernel.log import stream_of
from projections.wording import duration

from .output import console, one_line, safe
from .wording import Caption, caption

_LABEL = 10
# How many lines and characters are shown before the rest is folded.
_DIALOGUE, _OTHER = (14, 1200), (4, 300)
_STATUS_STYLE = {"completed": "green", "failed": "bold red", "unfinished": "yellow"}


class Timeline:
    def __init__(
        self, chat: kernel.Session, upto: int | None, full: bool, tz: tzinfo = UTC
    ) -> None:
        self._chat, self._full, self._tz = chat, full, tz
        self._screen = console()
        view = stream_of(chat).at(upto)
        self._digits = max(3, len(str(view.head.seq if view.head else 0)))
        history = view.history(nested=True)
        self._open = {call.seq: call for call in open_calls(history)}
        undos = (record.event for record in view.read(topic="retraction"))
        self._rewrites = [u for u in undos if isinstance(u, e.Retraction) and u.rewrite]
        self._runs: dict[int, list[e.Record]] = defaultdict(list)
        for record in history:
            self._runs[record.run].append(record)

    def draw(self, records: Iterable[e.Record]) -> None:
        user = self._chat.user_id
        title = Text(one_line(self._chat.id), "bold")
        self._print(title.append(f"  user {one_line(user)}" if user else "", "not bold dim"))
        for run in _by_run(records):
            self._print(Text())
            if e.tag_of(run[0].event) == "user":
                self._print(self._heading(run))
            elif run[0].run:
                self._print(Text(f"Run {run[0].run}  ", "bold").append("continued", "not bold dim"))
            self._draw_run(run)

    def _heading(self, run: list[e.Record]) -> Text:
        turn = run[0]
        first_in = restated_run(turn.event)
        heading = Text(f"Run {first_in} again  " if first_in else f"Run {turn.run}  ", "bold")
        if turn in self._runs[turn.run][:1]:
            status = fold(self._runs[turn.run]).status
            heading.append(status, f"not bold {_STATUS_STYLE[status]}")
        elif any(rewrite.first <= turn.seq <= rewrite.last for rewrite in self._rewrites):
            heading.append("no longer in the history", "not bold dim")
        else:
            heading.append("undone", "not bold yellow")
        facts = [f"{in_zone(turn.at, self._tz):%Y-%m-%d %H:%M:%S %Z}"]
        replies = [r for r in run if isinstance(r.event, e.Reply | e.Failure)]
        if replies and replies[-1].at > turn.at:
            facts.append(duration((replies[-1].at - turn.at).total_seconds()))
        if spent := [
            r.event.duration for r in run if isinstance(r.event, e.Reply) and r.event.duration
        ]:
            facts.append(f"model {duration(sum(spent))}")
            outer = {r.seq for r in run if isinstance(r.event, e.ToolCall) and not r.event.parent}
            results = [r.event for r in run if isinstance(r.event, e.ToolResult)]
            if waited := sum(result.duration or 0 for result in results if result.call in outer):
                facts.append(f"tools {duration(waited)}")
        models = [r.event.model for r in run if isinstance(r.event, e.Reply) and r.event.model]
        facts += dict.fromkeys(models)
        if used := [r.event.usage for r in run if isinstance(r.event, e.Reply) and r.event.usage]:
            facts.append(f"{sum(u.input for u in used):,} in, {sum(u.output for u in used):,} out")
        if isinstance(turn.event, e.UserTurn):
            facts += [f"{name}={value}" for name, value in (turn.event.tags or {}).items()]
        return heading.append("  " + one_line(" · ".join(facts)), "not bold dim")

    def _draw_run(self, run: list[e.Record]) -> None:
        calls = {r.seq: r.event for r in run if isinstance(r.event, e.ToolCall)}
        under: dict[int | None, list[e.Record]] = defaultdict(list)
        for record in run:
            call = e.call_of(record.event)
            under[call if call in calls else None].append(record)
        todo = [(record, 0) for record in reversed(under[None])]
        attempted: set[int] = set()
        while todo:
            record, depth = todo.pop()
            event = record.event
            if isinstance(event, e.ToolStarted) and event.arguments is None:
                if event.call in attempted:
                    self._line(record.seq, Caption("retry", "started again", "yellow"), depth)
                attempted.add(event.call)
            else:
                self._draw_event(record, depth, beside_call=e.call_of(event) in calls)
            if record.seq in self._open:
                self._line(None, _no_result(self._open[record.seq]), depth)
            for inner in reversed(under[record.seq]):
                todo.append((inner, depth + isinstance(inner.event, e.ToolCall)))

    def _draw_event(self, record: e.Record, depth: int, beside_call: bool) -> None:
        event, shown, note = record.event, caption(record.event), ""
        if isinstance(event, e.State | e.Request | e.Extra) and not self._full:
            return
        if isinstance(event, e.Reply):
            if event.reasoning:
                self._line(None if shown.text else record.seq, Caption("thinking", event.reasoning))
            note = _model_time(event)
            if not shown.text:
                if event.stop == "end":
                    self._line(record.seq, shown._replace(text="(empty)"), note=note)
                elif note:
                    self._line(record.seq, Caption("model", note))
                return
        if isinstance(event, e.ToolResult):
            notes = [] if event.duration is None else [duration(event.duration)]
            if not beside_call:
                notes.append(f"answers call {event.call}" if event.call else "answers no call")
            note = ", ".join(notes)
        self._line(record.seq, shown, depth, note)
        if self._full and isinstance(event, e.ToolResult | e.Failure) and event.traceback:
            self._line(None, Caption("", event.traceback), depth)

    def _line(self, seq: int | None, shown: Caption, depth: int = 0, note: str = "") -> None:
        spoken = shown.label in ("user", "assistant")
        text = shown.text.strip()
        kept = text if self._full else _fold(text, *(_DIALOGUE if spoken else _OTHER))
        body = Text(
            safe(kept).expandtabs(4), "" if spoken or shown.label == "call" else shown.style
        )
        if len(kept) < len(text):
            body.append(f"… {len(text) - len(kept):,} more characters (--full)", "dim italic")
        if note:
            body.append(f"  ({note})", "dim")
        margin = Text(f"{seq or '':>{self._digits}}  " + "  " * min(depth, 8), "dim")
        label = shown.style if shown.style == "dim" else f"not dim bold {shown.style}"
        margin.append(shown.label.ljust(_LABEL) + " ", label)
        room = max(20, self._screen.width - margin.cell_len)
        for line in body.wrap(self._screen, room) if self._screen.is_terminal else body.split():
            self._print(Text.assemble(margin, line))
            margin = Text(" " * margin.cell_len)

    def _print(self, line: Text) -> None:
        line.rstrip()
        if self._screen.is_terminal:
            self._screen.print(line, soft_wrap=True)
        else:
            print(line.plain)


def _by_run(records: Iterable[e.Record]) -> Iterator[list[e.Record]]:
    """A stretch begins at each user turn, and after an undo, which goes back to an earlier run."""
    stretch: list[e.Record] = []
    for record in records:
        last = stretch[-1].event if stretch else None
        undone = isinstance(last, e.Retraction) and last.run is not None
        if last and (undone or e.tag_of(record.event) == "user"):
            yield stretch
            stretch = []
        stretch.append(record)
    if stretch:
        yield stretch


def _model_time(reply: e.Reply) -> str:
    first = "" if reply.first_token is None else f", first token at {duration(reply.first_token)}"
    return "" if reply.duration is None else duration(reply.duration) + first


def _fold(text: str, lines: int, characters: int) -> str:
    kept = "\n".join(text[:characters].split("\n")[:lines])
    # A mark longer than what it hides is no saving.
    return kept if len(text) - len(kept) > 60 else text


def _no_result(call: PendingCall) -> Caption:
    if call.reason == "unguarded":
        return Caption("? unknown", "no result: not known whether it ran", "yellow")
    if call.uncertain:
        return Caption("? unknown", "no result: it may have run", "yellow")
    return Caption("… open", "waiting for approval" if call.held else "not run", "yellow")
