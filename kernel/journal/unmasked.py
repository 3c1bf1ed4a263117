"""The real arguments of calls that were stored masked. They stay until the call has ended."""

from collections.abc import Callable, Iterable
from typing import Any

from ..events import Erasure, Record, call_of, tag_of
from ..folds.history import hides_at, is_undo


class Unmasked:
    def __init__(self) -> None:
        self._calls: dict[str, dict[int, Any]] = {}
        # For each session, the seq through which its events have been looked at.
        self._checked: dict[str, int] = {}

    def __bool__(self) -> bool:
        return bool(self._calls)

    def __contains__(self, session: str) -> bool:
        return session in self._calls

    def get(self, session: str, seq: int) -> Any:
        return self._calls.get(session, {}).get(seq)

    def add(self, session: str, seq: int, arguments: Any) -> None:
        self._checked[session] = min(seq, self._checked.get(session, seq))
        self._calls.setdefault(session, {})[seq] = arguments

    def sweep(self, session: str, upto: int, read: Callable[[int], Iterable[Record]]) -> None:
        """Drop the calls that were answered, undone or erased. `read` gives what follows a seq."""
        calls, checked = self._calls.get(session, {}), self._checked.get(session, 0)
        for record in read(checked) if checked < upto else ():
            for seq in [seq for seq in list(calls) if _ends(record, seq)]:
                calls.pop(seq, None)
        self._checked[session] = upto
        if not calls:
            self._calls.pop(session, None)
            self._checked.pop(session, None)


def _ends(record: Record, call: int) -> bool:
    event = record.event
    if type(event) is Erasure:
        return any(first <= call <= last for first, last in event.ranges)
    if is_undo(event):
        return hides_at(event, call, None)
    return tag_of(event) == "tool_result" and call_of(event) == call
