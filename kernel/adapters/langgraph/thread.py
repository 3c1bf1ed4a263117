"""What a saver remembers of one session, so that a step reads only what is new."""

import threading
from collections.abc import Iterable
from typing import Any

from ...actions.recording import Basis
from ...events import Erasure, Record, State
from ...log import Session, stream_of
from . import messages, state
from .ledger import FRAMEWORK, Ledger
from .state import Json


class Thread:
    """An index of a session. Hold `lock` and call `catch_up` before using it."""

    def __init__(self, chat: Session) -> None:
        self.chat, self.stream = chat, stream_of(chat)
        self.lock = threading.RLock()
        # The context that the model is answering, until its reply is stored.
        self.basis: Basis | None = None
        self.forget()

    def forget(self) -> None:
        self.seq = 0
        self.runs = 0
        self.ledger = Ledger()
        # The seqs of `State` events, by namespace and then by checkpoint id.
        self.checkpoints: dict[str, dict[str, int]] = {}
        self.writes: dict[tuple[str, str], list[int]] = {}
        self.latest: dict[str, str] = {}
        self.lists: dict[int, Json] = {}

    def catch_up(self) -> None:
        head = self.stream.head()
        if head is None or head.seq == self.seq:
            return
        try:
            if self.seq and any(
                isinstance(record.event, Erasure)
                for record in self.stream.read(self.seq, head.seq, topic="erasure")
            ):
                self.forget()
            self.absorb(self.stream.read(self.seq, head.seq))
        except BaseException:
            self.forget()
            raise
        self.seq = head.seq

    def absorb(self, records: Iterable[Record]) -> None:
        for record in records:
            self.seq, self.runs = record.seq, max(self.runs, record.run)
            self.ledger.add(record)
            if isinstance(event := record.event, State) and event.framework == FRAMEWORK:
                self._index(record.seq, event.kind, event.data)
        self.ledger.finish()

    def reached(self, wanted: dict[str, str]) -> bool:
        """Whether each namespace has stored that checkpoint, or gone past it."""
        with self.lock:
            self.catch_up()
            return all(self.latest.get(ns, "") >= id for ns, id in wanted.items())

    def data(self, seq: int | None) -> Json | None:
        """What the `State` event at `seq` holds, unless it is erased or damaged."""
        record = self.stream.record(seq or 0)
        return record.event.data if record and isinstance(record.event, State) else None

    def checkpoint(self, ns: str, id: str | None) -> tuple[int, Json] | None:
        seq = self.checkpoints.get(ns, {}).get(id or "")
        data = self.data(seq)
        return (seq, data) if seq and data else None

    def decode(self, data: Any) -> Any:
        return state.decode(data, self._resolve)

    def bounds(self, reference: Json | None) -> list[int]:
        """A reference's ranges, behind those of the stored lists that it builds on."""
        parts = []
        while reference:
            parts.append(reference["ranges"])
            reference = self.lists.get(reference.get("after", 0))
        return [seq for part in reversed(parts) for seq in part]

    def _resolve(self, reference: Json) -> list[Any]:
        bounds = self.bounds(reference)
        return [
            messages.fresh(entry.value)
            for first, last in zip(bounds[::2], bounds[1::2], strict=True)
            for entry in self.ledger.between(first, last)
            if entry.value is not None
        ]

    def _index(self, seq: int, kind: str, data: Json) -> None:
        if kind == "checkpoint":
            ns, id = data["ns"], data["id"]
            self.checkpoints.setdefault(ns, {})[id] = seq
            self.latest[ns] = max(id, self.latest.get(ns, ""))
        elif kind == "writes":
            self.writes.setdefault((data["ns"], data["id"]), []).append(seq)
        elif kind == "list":
            self.lists[seq] = data
