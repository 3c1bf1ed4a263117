"""One run: the history that it starts from, and each of its messages recorded once."""

import threading
from dataclasses import replace
from typing import Any

from pydantic_ai import DeferredToolResults, UserPromptNode
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from ...errors import InvalidInput
from ...events import (
    Event,
    Failure,
    Record,
    Reply,
    Retraction,
    ToolCall,
    ToolResult,
    UserTurn,
)
from ...folds.calls import OpenCall, open_calls
from ...journal.stream import Stream
from ...tools.guard import OnUncertain
from .. import lifecycle
from .reading import to_messages, unanswered
from .writing import request_event, response_events

# Pydantic AI's stored mark on results whose sibling calls have yet to run.
_PAUSED = {"__pydantic_ai__": {"deferred_pause": True}}


class Recorder:
    def __init__(self, stream: Stream, uncertain: OnUncertain) -> None:
        self.stream, self.uncertain = stream, uncertain
        self.begun = False
        self.messages: list[ModelMessage] = []
        # The projection that was sent for the response that is not recorded yet.
        self.sent: Any = None
        # Open calls that may have run, as found when the run began.
        self.doubted: list[OpenCall] = []
        # Whether a tool has sent content of its own, which arrives as a user prompt.
        self.tools_spoke = False
        self._prompt: Any = None
        self._seen: set[object] = set()
        self._early: set[str] = set()
        self._lock = threading.Lock()

    def begin(
        self, node: UserPromptNode[Any, Any], given: list[ModelMessage]
    ) -> tuple[UserPromptNode[Any, Any], list[ModelMessage]]:
        """The node to run in place of `node`, and its history."""
        stream, prompt, deferred = self.stream, node.user_prompt, node.deferred_tool_results
        self._adopt(given)
        if prompt is not None and deferred is None:
            turn = request_event(UserPromptPart(prompt), from_user=True)
            if isinstance(turn, UserTurn) and lifecycle.repeats(stream, turn):
                prompt = None
            else:
                lifecycle.abandon_open_calls(stream, self.uncertain)
        if prompt is None:
            stream.transact(lambda view: _cut_short(view.current_run()))
        history = to_messages(stream.at().history())
        self._seen.update(*map(_keys, history))
        self.doubted = [call for call in stream.now().state.unanswered if call.doubt]
        waiting = unanswered(history)
        if deferred is not None and history:
            deferred = _still_wanted(deferred, waiting, history)
        if prompt is None and waiting and isinstance(history[-1], ModelRequest):
            history[-1].metadata = _PAUSED
        self._prompt, self.begun = prompt, prompt is None and bool(history)
        return replace(node, user_prompt=prompt, deferred_tool_results=deferred), history

    def _adopt(self, given: list[ModelMessage]) -> None:
        """A `message_history` fills an empty session. Otherwise it must come from the session."""
        if not given:
            return
        held = to_messages(self.stream.at().history())
        if not held:
            self._record(given)
            return
        known = {message.timestamp for message in held if isinstance(message, ModelResponse)}
        if any(isinstance(m, ModelResponse) and m.timestamp not in known for m in given):
            raise InvalidInput(
                f'Session "{self.stream.id}" has a history, and message_history holds another. '
                "Leave message_history out, or use a new session."
            )

    def catch_up(self, run_id: str | None, *, failed: bool = False) -> None:
        """Record the messages of this run that are new."""
        with self._lock:
            # A history processor's own messages are no part of what happened.
            own = [message for message in self.messages if message.run_id == run_id]
            if failed and own and isinstance(own[-1], ModelRequest):
                # It may hold stand-ins for the results of calls that were cancelled in flight.
                parts = [p for p in own[-1].parts if getattr(p, "outcome", "") != "interrupted"]
                own[-1] = replace(own[-1], parts=parts)
            self._record(own)

    def record_early(self, call: ToolCallPart) -> int:
        """`run_stream` runs a last response's calls before that response joins the history."""
        with self._lock:
            events = response_events(ModelResponse([call]))
            records = lifecycle.append(self.stream, events, self.sent)
            self.sent = None
            self._early.add(call.tool_call_id)
            return records[-1].seq

    def complete(self) -> None:
        """`run_stream` also keeps to itself what it answered to the last response's other calls."""
        run = self.stream.now().current_run()
        waiting = {call.seq for call in open_calls(run) if not call.uncertain}
        self.stream.append(
            *(
                ToolResult(_final_words(call), call=record.seq, id=call.id, name=call.name)
                for record in run
                if record.seq in waiting and isinstance(call := record.event, ToolCall)
            )
        )
        lifecycle.complete(self.stream)

    def _record(self, messages: list[ModelMessage]) -> None:
        for message in messages:
            if (keys := _keys(message)) <= self._seen:
                continue
            if isinstance(message, ModelResponse):
                events = [
                    event
                    for event in response_events(message)
                    if not (isinstance(event, ToolCall) and event.id in self._early)
                ]
                lifecycle.append(self.stream, events, self.sent)
                self.sent, self.tools_spoke, self._early = None, False, set()
            else:
                opens = message is messages[0] and (not self._seen or message is self.messages[0])
                self.stream.append(*self._request_events(message, opens=opens))
            self._seen |= keys
            self.begun = True

    def _request_events(self, request: ModelRequest, *, opens: bool) -> list[Event]:
        answered = self._answered() if any(_is_result(part) for part in request.parts) else set()
        events = []
        for part in request.parts:
            if _key(part) in self._seen or (opens and isinstance(part, SystemPromptPart)):
                continue
            if isinstance(part, ToolReturnPart) and part.tool_call_id in answered:
                continue
            from_user = not self.tools_spoke or getattr(part, "content", None) == self._prompt
            events.append(request_event(part, from_user=from_user))
        # The results belong to the run before a prompt that comes with them.
        return sorted(events, key=lambda event: not isinstance(event, ToolResult))

    def _answered(self) -> set[str]:
        """The ids of the calls that need no result from the framework: all but the open ones."""
        messages = to_messages(self.stream.now().current_run())
        made = [call for m in messages if isinstance(m, ModelResponse) for call in m.tool_calls]
        return {call.tool_call_id for call in made} - set(unanswered(messages))


def _final_words(call: ToolCall) -> str:
    if call.wire and call.wire.data["form"].get("tool_kind") == "output":
        return "Final result processed."
    return "The run had its final result, so this call was not run."


def _cut_short(run: list[Record]) -> list[Event]:
    """Takes back a last reply that broke off, which a continued run would take for its answer."""
    said = [record for record in run if not isinstance(record.event, Failure)]
    if said and isinstance(last := said[-1].event, Reply) and last.stop == "interrupted":
        return [Retraction(said[-1].seq, said[-1].seq)]
    return []


def _is_result(part: object) -> bool:
    return isinstance(part, ToolReturnPart)


def _keys(message: ModelMessage) -> set[object]:
    """What tells a message's content from any other, in the copies that the framework makes."""
    if isinstance(message, ModelResponse):
        calls = tuple(call.tool_call_id for call in message.tool_calls)
        return {(message.kind, message.timestamp, message.provider_response_id, calls)}
    return {_key(part) for part in message.parts}


def _key(part: Any) -> object:
    when = getattr(part, "timestamp", None) or repr(part)
    return part.part_kind, when, getattr(part, "tool_call_id", None)


def _still_wanted(
    deferred: DeferredToolResults, waiting: list[str], history: list[ModelMessage]
) -> DeferredToolResults | None:
    """Answers that are sent a second time, as after a crash, leave finished calls alone."""
    done = {p.tool_call_id for m in history for p in m.parts if isinstance(p, ToolReturnPart)}
    done -= set(waiting)
    calls = {id: answer for id, answer in deferred.calls.items() if id not in done}
    approvals = {id: answer for id, answer in deferred.approvals.items() if id not in done}
    return replace(deferred, calls=calls, approvals=approvals) if calls or approvals else None
