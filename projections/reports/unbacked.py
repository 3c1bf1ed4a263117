"""Replies that state a figure which no user turn, instruction or tool result gave them."""

from bisect import bisect_left
from collections import defaultdict
from decimal import Decimal

from msgspec.structs import replace
from sqlalchemy import Connection, select

from kernel import events as e
from kernel.folds.history import restated_run
from kernel.journal.stream import Stream
from kernel.redaction.masking import mask

from . import tables
from .figures import Figure, mentioned, stated
from .patterns import excerpt
from .scope import ReportScope
from .state import Fault, fault, place

_PATTERN = "a reply states a figure that nothing before it supports"


def runs_to_check(connection: Connection, scope: ReportScope) -> dict[str, set[int]]:
    """The runs that have a reply in the scope, by session."""
    c = tables.replies.c
    found = defaultdict(set)
    covered = select(c.session, c.run).where(*scope.covers(tables.replies)).distinct()
    for session, run in connection.execute(covered):
        found[session].add(run)
    return found


def unbacked_numbers(stream: Stream, shared_too: bool) -> list[Fault]:
    """None in a session that uses no tools, where the model has nothing to check a figure with."""
    known = _Known()
    suspects: list[tuple[e.Record, list[Figure]]] = []
    uses_tools, last_reply = False, 0
    for record in stream.read():
        match event := record.event:
            case e.UserTurn() | e.Instructions() | e.Note() | e.ToolResult():
                known.add(event.text)
                last_reply = last_reply if isinstance(event, e.Note) else 0
            case e.Reply() if (shared_too or record.session == stream.id) and not restated_run(
                event
            ):
                last_reply = record.seq
                if loose := [f for f in stated(mask(event.text)) if not known.supports(f)]:
                    suspects.append((replace(record, session=stream.id), loose))
            case e.ToolCall():
                uses_tools = True
                if suspects and suspects[-1][0].seq == last_reply and not event.direct:
                    suspects.pop()
            case e.Erased(tag="user" | "system" | "note" | "tool_result"):
                break  # it may have held any figure
    return [_fault(record, loose) for record, loose in suspects] if uses_tools else []


def _fault(record: e.Record, loose: list[Figure]) -> Fault:
    written = ", ".join(dict.fromkeys(figure.written for figure in loose))
    return fault(
        place(record, record.run), "unbacked_number", None, _PATTERN, excerpt(f"states {written}")
    )


class _Known:
    def __init__(self) -> None:
        self._seen: set[Decimal] = set()
        self._sorted: list[Decimal] = []

    def add(self, text: str) -> None:
        new = mentioned(text) - self._seen
        self._seen |= new
        self._sorted += new

    def supports(self, figure: Figure) -> bool:
        """Whether a known number is the figure, exactly or rounded: 1,234 supports $1.2k."""
        if figure.value in self._seen:
            return True
        self._sorted.sort()
        # "2만" is too coarse a way to say 15,000, though it rounds so.
        slack = min(figure.step, figure.value / 10)
        nearest = bisect_left(self._sorted, figure.value - slack / 2)
        return nearest < len(self._sorted) and self._sorted[nearest] < figure.value + slack
