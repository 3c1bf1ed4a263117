"""A session drawn run by run, each call beside its result."""

from collections.abc import Iterable
from datetime import tzinfo

from rich.text import Text

import kernel
from kernel import events as e
from kernel.inputs import in_zone
from kernel.log import stream_of
from projections.timeline import Caption, Step, laid_out, model_time, no_result
from projections.wording import safe

from .output import STATUS_STYLES, console, one_line

_LABEL = 10
# How many lines and characters are shown before the rest is folded.
_DIALOGUE, _OTHER = (14, 1200), (4, 300)
_STYLES = STATUS_STYLES | {"undone": "yellow", "crashed": "bold red"}


class Timeline:
    def __init__(self, chat: kernel.Session, upto: int | None, full: bool, tz: tzinfo) -> None:
        self._chat, self._full, self._tz = chat, full, tz
        self._screen = console()
        self._view = view = stream_of(chat).at(upto)
        self._digits = max(3, len(str(view.head.seq if view.head else 0)))

    def draw(self, records: Iterable[e.Record], secrets: bool) -> None:
        user = self._chat.user_id
        title = Text(one_line(self._chat.id), "bold")
        self._print(title.append(f"  user {one_line(user)}" if user else "", "not bold dim"))
        for run in laid_out(self._view, list(records), secrets):
            self._print(Text())
            if run.start.run:
                heading = Text(f"{run.title}  ", "bold")
                heading.append(run.status, f"not bold {_STYLES.get(run.status, 'dim')}")
                facts = [f"{in_zone(run.start.at, self._tz):%Y-%m-%d %H:%M:%S %Z}", *run.facts()]
                self._print(heading.append("  " + one_line(" · ".join(facts)), "not bold dim"))
            for step in run.steps:
                if not step.quiet or (self._full and not step.attempt):
                    self._draw_step(step)
                if step.pending:
                    self._line(None, no_result(step.pending), step.depth)

    def _draw_step(self, step: Step) -> None:
        seq, event, shown = step.record.seq, step.event, step.caption
        note = one_line(", ".join(step.notes))
        if isinstance(event, e.Reply):
            if event.reasoning:
                self._line(None if shown.text else seq, Caption("thinking", event.reasoning))
            note = model_time(event)
            if not shown.text and event.stop == "end":
                shown = shown._replace(text="(empty)")
            elif not shown.text:
                shown, note = Caption("model", note), ""
        if shown.text or not isinstance(event, e.Reply):
            self._line(seq, shown, step.depth, note)
        if self._full and isinstance(event, e.ToolResult | e.Failure) and event.traceback:
            self._line(None, Caption("", event.traceback), step.depth)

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


def _fold(text: str, lines: int, characters: int) -> str:
    kept = "\n".join(text[:characters].split("\n")[:lines])
    # A mark longer than what it hides is no saving.
    return kept if len(text) - len(kept) > 60 else text
