"""One record of a run from two sources: the hooks as it happens, and the items that follow."""

import threading
from typing import Any

from msgspec.structs import replace

from ...events import (
    Event,
    Record,
    Reply,
    Retraction,
    ToolCall,
    ToolResult,
    Usage,
    UserTurn,
    call_of,
)
from ...formats.rewriting import map_strings
from ...journal.stream import Stream
from ...redaction.masking import mask
from ...tools.guard import OnUncertain
from .. import lifecycle
from .items import grouped, identity, to_events, to_items

_SAID = ("user", "system", "developer")


class Sent:
    """Holds what `model_input` built for the model call that has no recorded reply yet."""

    context: Any = None

    def take(self) -> Any:
        context, self.context = self.context, None
        return context


class Recorder:
    def __init__(self, stream: Stream, sent: Sent, uncertain: OnUncertain) -> None:
        self.stream, self.sent, self.uncertain = stream, sent, uncertain
        self.lock = threading.RLock()
        # A response waits here until the SDK acts on it, as a guardrail may still refuse it.
        self._response: tuple[list[Any], Reply] | None = None
        self.reset()

    def reset(self) -> None:
        self.begun = self.answered = False
        self._repeated: Any = None
        self._abandoned: list[Any] = []

    def add(self, items: list[Any]) -> None:
        with self.lock:
            said = [at for at, item in enumerate(items) if item.get("role") in _SAID]
            if said:
                self._begin(items[: said[-1] + 1])
                items = items[said[-1] + 1 :]
            if self._response and {*map(identity, items)} & {*map(identity, self._response[0])}:
                self.accept()
            if items:
                self._merge(items)
            if self.answered:
                lifecycle.complete(self.stream)

    def _begin(self, items: list[Any]) -> None:
        self.discard()
        self.sent.context = None
        if self.answered:
            self.reset()
        self.catch_up()
        events = to_events(items)
        turn, self._repeated = events[-1], None
        if isinstance(turn, UserTurn) and lifecycle.repeats(self.stream, turn):
            self._repeated = items[-1]
        else:
            self.stream.append(*events)
        self.begun = True

    def _merge(self, items: list[Any]) -> None:
        """Append what the current run does not hold yet."""
        held = {
            identity(item): (group[0], item)
            for group, found in grouped(self.stream.now().current_run())
            for item in found
        }
        new: list[Any] = []
        withdrawn: list[Event] = []
        for item in items:
            stored = map_strings(item, mask) if self.stream.journal.policy.redact else item
            record, known = held.get(identity(stored), (None, None))
            if record is None:
                new.append(item)
            elif _overrules(stored, known, record):
                withdrawn.append(Retraction(record.seq, record.seq))
                new.append(item)
        # A result finds its call only once the one before it is gone.
        self.stream.append(*withdrawn)
        self.stream.append(*to_events(new))

    def catch_up(self) -> None:
        """Before the model is called, every call needs its result."""
        with self.lock:
            self.accept()
            if seqs := lifecycle.abandon_open_calls(self.stream, self.uncertain):
                self._abandoned += to_items(
                    [
                        record
                        for record in self.stream.now().current_run()
                        if record.seq in seqs or call_of(record.event) in seqs
                    ]
                )

    def mend(self, sent: list[Any]) -> None:
        """The SDK read the history before the run began. Bring its input in line with the log."""
        turns = [at for at, item in enumerate(sent) if item.get("role") == "user"]
        place = turns[-1] if turns else len(sent)
        if len(turns) > 1 and all(_same_turn(sent[at], self._repeated) for at in turns[-2:]):
            del sent[place]
        present = {item.get("call_id") for item in sent}
        # The reasoning that an item's id refers to was dropped with the unanswered call.
        sent[place:place] = [
            {key: value for key, value in item.items() if key != "id"}
            for item in self._abandoned
            if item.get("call_id") not in present
        ]

    def hear(self, items: list[Any], model: str | None, usage: Usage | None) -> None:
        self._response = items, Reply("", model=model, usage=usage)

    def accept(self) -> None:
        """Record the waiting response, if there is one."""
        with self.lock:
            if self._response is None:
                return
            (items, facts), self._response = self._response, None
            sent = self.sent.take()
            events = to_events(items)
            if not events or not isinstance(events[0], Reply):
                events.insert(0, facts)
            stop = "tool_calls" if any(isinstance(e, ToolCall) for e in events) else "end"
            events[0] = replace(events[0], model=facts.model, usage=facts.usage, stop=stop)
            lifecycle.append(self.stream, events, sent)

    def discard(self) -> None:
        """A response that the SDK refused leaves only its cost."""
        with self.lock:
            if self._response is not None:
                (_, facts), self._response = self._response, None
                self.stream.transact(lambda at: [facts, Retraction(at.seq + 1, at.seq + 1)])


def _overrules(item: dict[str, Any], known: Any, record: Record) -> bool:
    """An output guardrail can withhold a result after its tool has ended."""
    result = record.event
    if not isinstance(result, ToolResult) or result.clipped or result.duration is None:
        return False
    return bool(item.get("output") != known.get("output"))


def _same_turn(item: dict[str, Any], turn: dict[str, Any] | None) -> bool:
    return turn is not None and item.get("content") == turn.get("content")
