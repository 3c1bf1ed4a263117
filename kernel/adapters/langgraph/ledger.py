"""A fold of a session: its checkpoints, its messages, and which of those its history shows."""

import json
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

from langchain_core.messages import ToolMessage
from msgspec import Struct
from msgspec.structs import replace

from ... import events as e
from ...events import Event, Record, call_of, tag_of
from ...folds.history import RESTATES, hides, is_undo, restated_run
from ...formats.payloads import Json
from ...formats.turns import ERASED
from . import messages, state

FRAMEWORK = "langgraph"


class Stored(Struct, eq=False):
    """An *entry*: a stored message, with its `records` and its `value` as LangGraph has it.

    A message that is restated, or stored again in another shape, has several entries. They share
    a `place`, the seq of the first, and the history shows at most one of them. A message that is
    only in a `State` has no records.
    """

    records: list[Record]
    seq: int
    place: int
    value: object = None
    # The id of the checkpoint whose tasks produced it.
    step: str | None = None
    # The seq of the `Done` that made this result its run's answer.
    done: int = 0
    # Its index among the ledger's entries.
    index: int = 0

    @property
    def event(self) -> Event:
        return self.records[0].event

    @property
    def calls(self) -> list[Record]:
        return self.records[1:]


class Ledger:
    def __init__(self, session: str) -> None:
        self.session, self.seq = session, 0
        # The seqs of `State` events, by namespace and checkpoint id.
        self.checkpoints: dict[str, dict[str, int]] = {}
        self.writes: dict[tuple[str, str], list[int]] = {}
        # By namespace: the latest checkpoint's id, and the session of each sub-agent.
        self.latest: dict[str, str] = {}
        self.children: dict[str, str] = {}
        # By seq, the stored lists of messages that later references build on.
        self.lists: dict[int, Json] = {}

        self.entries: list[Stored] = []
        self.by_seq: dict[int, Stored] = {}
        self.by_key: dict[Hashable, list[Stored]] = {}
        # The places that have a second entry in another shape, such as a dict and a message.
        self.reworded: set[int] = set()
        # The entries since the last checkpoint or writes, whose `step` is not known yet.
        self.stepless: list[Stored] = []
        # The entries that the history shows, by place and in order.
        self.shown: dict[int, Stored] = {}
        # The place of the system message that is the session's instructions.
        self.opening: int | None = None
        # By the seq of each user turn in the history, the number of its run.
        self.turns: dict[int, int] = {}
        # The current run as the reports number it, which no rewrite changes, and the highest run.
        self.run = self.runs = 0
        # By the seq of each event in the history that no graph wrote, the seq of its call.
        self.others: dict[int, int | None] = {}

        # By seq, a name for each call that stays the same when the call is restated.
        self.calls: dict[int, Hashable] = {}
        # By that name: which calls were claimed, their results, and any `Command` they returned.
        self.started: set[Hashable] = set()
        self.outcomes: dict[Hashable, Stored] = {}
        self.commands: dict[Hashable, Json] = {}
        # The seqs of the calls that erasure or damage has taken out of the graph's messages.
        self.lost_calls: set[int] = set()

    def between(self, first: int, last: int) -> list[Stored]:
        start = bisect_left(self.entries, first, key=lambda entry: entry.seq)
        return self.entries[start : bisect_right(self.entries, last, key=lambda entry: entry.seq)]

    def holds(self, ns: str) -> bool:
        return ns in self.checkpoints or any(ns == its for its, _ in self.writes)

    def bounds(self, reference: Json | None) -> list[int]:
        """A reference's ranges, behind those of the stored lists that it builds on."""
        parts = []
        while reference:
            parts.append(reference["ranges"])
            reference = self.lists.get(reference.get("after", 0))
        return [seq for part in reversed(parts) for seq in part]

    def messages_at(self, reference: Json) -> list[Any]:
        bounds = self.bounds(reference)
        return [
            messages.fresh(entry.value)
            for first, last in zip(bounds[::2], bounds[1::2], strict=True)
            for entry in self.between(first, last)
            if entry.value is not None
        ]

    def add(self, records: Iterable[Record]) -> None:
        message: list[Record] = []
        for record in records:
            self.seq, self.runs = record.seq, max(self.runs, record.run)
            event, ours = record.event, messages.marks(record.event) is not None
            if message and not (ours and isinstance(event, e.ToolCall)):
                self._message(message)
                message = []
            if tag_of(event) == "user":
                self.turns[record.seq] = record.run
                self.run = restated_run(event) or record.run
            if ours:
                message.append(record)
            elif is_undo(event):
                self._undo(event)
            elif not isinstance(event, e.State):
                self._other(record)
            elif event.framework == FRAMEWORK:
                self._state(record, event.kind, event.data)
        if message:
            self._message(message)

    def _message(self, records: list[Record]) -> None:
        """A message that a graph wrote: one event, or a reply and its calls."""
        first = records[0]
        data = messages.marks(first.event) or {}
        entry = Stored(records, first.seq, data.get("place", first.seq))
        if isinstance(first.event, e.ToolCall):  # Its reply was erased.
            self.lost_calls.update(record.seq for record in records)
            return
        if "message" in data and call_of(first.event) not in self.lost_calls:
            entry.value = messages.rebuild([record.event for record in records])
        if isinstance(first.event, e.Instructions) and not first.event.inline:
            self.opening = entry.place
        else:
            self._show(entry)
        self._enter(entry)
        if RESTATES not in data:
            self.stepless.append(entry)
        original = self.by_seq.get(entry.place, entry)
        self._name_calls(entry, original.value)
        if (name := self.calls.get(call_of(first.event) or 0)) in self.started:
            self.outcomes.setdefault(name, original)

    def _name_calls(self, entry: Stored, message: object) -> None:
        """A call is the same call while its message's id, its own id and its arguments are."""
        owner = (message is not None and messages.id_of(message)) or entry.place
        twins: Counter[Hashable] = Counter()
        for record in entry.calls:
            if isinstance(call := record.event, e.ToolCall):
                name = (owner, call.id, call.name, json.dumps(call.arguments, sort_keys=True))
                twins[name] += 1
                self.calls[record.seq] = name, twins[name]

    def _state(self, record: Record, kind: str, data: Json) -> None:
        seq = record.seq
        match kind:
            case "checkpoint":
                ns, id = data["ns"], data["id"]
                self.checkpoints.setdefault(ns, {})[id] = seq
                self.latest[ns] = max(id, self.latest.get(ns, ""))
            # Logs of version 1 hold writes of a task "sub-agent", which are no graph's own.
            case "writes" if data["task"] != "sub-agent":
                self.writes.setdefault((data["ns"], data["id"]), []).append(seq)
            case "list":
                self.lists[seq] = data
            case "child" if record.session == self.session:  # Not those of a fork's parent.
                self.children[data["ns"]] = data["session"]
            case "command" if data["call"] in self.calls:
                self.commands[self.calls[data["call"]]] = data["value"]
            case "message" if "value" in data:
                self._enter(Stored([], seq, seq, state.decode(data["value"])))
            case "message" if base := self.by_seq.get(data["place"]):
                # With a call erased, nobody can tell which wire went with which event.
                if len(base.records) == len(data["wires"]):
                    events = map(messages.marked, (r.event for r in base.records), data["wires"])
                    self._enter(Stored(base.records, seq, base.place, messages.rebuild([*events])))
                    self.reworded.add(base.place)
        if kind in ("checkpoint", "writes"):
            for entry in self.stepless:
                entry.step = data.get("parent" if kind == "checkpoint" else "id")
            self.stepless.clear()

    def _other(self, record: Record) -> None:
        """An event that no graph wrote: a claim, a settled call, a plain loop's turn."""
        event, tag, call = record.event, tag_of(record.event), call_of(record.event)
        name = self.calls.get(call or 0)
        if tag == "tool_result" and name and not getattr(event, "late", False):
            entry = self._answer(record)
            self._show(entry)
            self._enter(entry)
            self.outcomes.setdefault(name, entry)
            return
        if tag == "tool_started" and name:
            self.started.add(name)
        if tag == "damaged" or (tag == "tool_call" and isinstance(event, e.Erased)):
            self.lost_calls.add(record.seq)
        if tag in ("user", "reply", "tool_call", "tool_started", "tool_result", "decision"):
            self.others[record.seq] = call
        elif isinstance(event, e.Instructions) and event.inline:
            self.others[record.seq] = None
        elif tag == "done" and self.shown:
            next(reversed(self.shown.values())).done = record.seq
        elif event == e.Instructions(""):
            self.opening = None

    def _answer(self, record: Record) -> Stored:
        """A result that did not come as a message, with the message that stands for it."""
        seq = call_of(record.event) or 0
        call = next(r.event for r in self.between(0, seq)[-1].calls if r.seq == seq)
        assert isinstance(call, e.ToolCall)
        result = record.event
        result = result if isinstance(result, e.ToolResult) else e.ToolResult(ERASED, call=seq)
        message = ToolMessage(
            result.text,
            id=f"kernel-{record.seq}",
            name=call.name,
            tool_call_id=call.id or "",
            status="success" if result.error is None else "error",
        )
        records = [replace(record, event=replace(result, id=call.id))]
        return Stored(records, record.seq, record.seq, message)

    def _show(self, entry: Stored) -> None:
        self.shown.pop(entry.place, None)
        self.shown[entry.place] = entry

    def _enter(self, entry: Stored) -> None:
        entry.index = len(self.entries)
        self.entries.append(entry)
        self.by_seq[entry.seq] = entry
        if entry.value is not None:
            self.by_key.setdefault(messages.key_of(entry.value), []).append(entry)

    def _undo(self, undo: e.Retraction) -> None:
        for entry in self.between(undo.first, undo.last):
            if self.shown.get(entry.place) is entry and hides(undo, entry.records[0]):
                del self.shown[entry.place]
        for index in (self.turns, self.others):
            for seq in [seq for seq in index if undo.first <= seq <= undo.last]:
                del index[seq]
        if undo.run is not None and not undo.rewrite:
            turn = self.by_seq.get(next(reversed(self.turns), 0))
            self.run = (turn and restated_run(turn.event)) or undo.run
