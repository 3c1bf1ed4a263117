"""The starts of a captured command: which sessions each wrote to, and whether it died.

They are kept in a reserved session for each command, or for each named session. It holds ids and
seqs, and its own id is a hash, so nothing of a command line is stored.
"""

import json
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any

from msgspec import Struct

from kernel.errors import StorageError
from kernel.events import Record, State
from kernel.inputs import CAPTURES
from kernel.journal.journal import Journal
from kernel.journal.stream import Stream
from kernel.polling import tries

_UNOWNED = "calls-"


class Launch(Struct):
    """One start of a command, with any resumptions of it. It holds the mark `seq` while it lives.

    `sessions` gives the seq at which it found each. It has `left` if it was not killed, and did
    not fail, but may not have finished. It is `incomplete` if a marked tool ran unrecorded.
    """

    seq: int
    user: str
    sessions: dict[str, int] = {}
    left: bool = False
    incomplete: bool = False
    ended: bool = False


class Launches:
    def __init__(self, journal: Journal, command: list[str], session: str | None = None) -> None:
        self._stream = Stream(journal, CAPTURES + _hashed(session or command))

    @contextmanager
    def dead(self, user: str | None) -> Iterator[list[Launch]]:
        """This user's, latest first. No other process begins or takes one during the block."""
        store, id = self._stream.store, self._stream.id
        for _ in tries(max(store.options.timeout, 60)):
            with store.mark(id, 0) as ours:
                if ours:
                    own = (one for one in reversed(self._open()) if one.user == _hashed(user))
                    yield [one for one in own if not store.is_marked(id, one.seq)]
                    return
        raise StorageError("Another capture of this command is still starting. Try again.")

    def begin(self, user: str | None, marks: ExitStack) -> Launch:
        oldest = min((one.seq for one in self._open()), default=0)
        began = State("kernel", "began", {"oldest": oldest, "user": _hashed(user)})
        (record,) = self._stream.append(began)
        return self.take(Launch(record.seq, _hashed(user)), marks)

    def take(self, launch: Launch, marks: ExitStack) -> Launch:
        marks.enter_context(self._stream.store.mark(self._stream.id, launch.seq))
        if launch.left:
            self.note(launch, left=False)
        return launch

    def note(self, launch: Launch, **changes: Any) -> None:
        self._stream.append(State("kernel", "changed", {"launch": launch.seq, **changes}))
        _change(launch, changes)

    def latest(self) -> Launch | None:
        """The last that recorded anything."""
        wrote = (data for _, data in self._read(0, backward=True) if "sessions" in data)
        last = next(wrote, None)
        return next(iter(self._since(last["launch"])), None) if last else None

    def _open(self) -> list[Launch]:
        """Each start says how far back the open ones go, so the rest are never read again."""
        for record, data in self._read(0, backward=True):
            if "oldest" in data:
                return [one for one in self._since(data["oldest"] or record.seq) if not one.ended]
        return []

    def _since(self, seq: int) -> list[Launch]:
        found: dict[int, Launch] = {}
        for record, data in self._read(seq - 1):
            if "oldest" in data:
                found[record.seq] = Launch(record.seq, data["user"])
            elif launch := found.get(data["launch"]):
                _change(launch, data)
        return list(found.values())

    def _read(self, after: int, *, backward: bool = False) -> Iterator[tuple[Record, Any]]:
        records = self._stream.read(after, backward=backward)
        return ((r, r.event.data) for r in records if isinstance(r.event, State))


def new_unowned() -> str:
    """The id of a session for the calls of marked tools that no one conversation owns."""
    return f"{_UNOWNED}{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(6)}"


def is_unowned(session: str) -> bool:
    return session.startswith(_UNOWNED)


def _change(launch: Launch, changes: dict[str, Any]) -> None:
    launch.sessions.update(changes.get("sessions", {}))
    for name in changes.keys() & {"left", "incomplete", "ended"}:
        setattr(launch, name, changes[name])


def _hashed(value: object) -> str:
    return sha256(json.dumps(value).encode()).hexdigest()[:32]
