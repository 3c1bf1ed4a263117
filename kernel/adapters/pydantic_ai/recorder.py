"""One run: the history that it starts from, and each of its messages recorded once."""

import threading
from dataclasses import replace
from typing import Any, TypeGuard

from msgspec import structs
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
    Usage,
    UserTurn,
)
from ...folds.calls import OpenCall, open_calls
from ...formats.payloads import Json
from ...runs.branches import join_caller
from ...runs.terms import OnUncertain
from ...runs.workers import Turn
from .. import lifecycle, spending
from . import own_history
from .reading import to_messages, unanswered
from .writing import request_event, response_events, usage_of

# What the model reads in place of an output.
FINAL = "Final result processed."


class Recorder:
    def __init__(self, turn: Turn, uncertain: OnUncertain) -> None:
        self.turn, self.stream, self.uncertain = turn, turn.stream, uncertain
        self.begun = False
        self.messages: list[ModelMessage] = []
        # The projection that was sent for the response that is not recorded yet.
        self.sent: Any = None
        # That response's settings and duration, and when it was asked for.
        self.settings: dict[str, Any] | None = None
        self.duration: float | None = None
        self.asked: float | None = None
        # Whether history processors are at work, whose messages are no part of what happened.
        self.processing = False
        # The texts of the system prompt, before any history processor saw them.
        self.opening: list[str] | None = None
        self.account: spending.Account | None = None
        # How many tools are running, and the tokens that were unrecorded before they began.
        self.running, self.unrecorded = 0, Usage()
        # Open calls that may have run, as found when the run began.
        self.doubted: list[OpenCall] = []
        # Whether a tool has sent content of its own, which arrives as a user prompt.
        self.tools_spoke = False
        self._prompt: Any = None
        # The keys of what is recorded, and those of the model's latest response. See `_keys`.
        self._seen: set[object] = set()
        self._answer: set[object] = set()
        # The ids of the calls that `record_early` has recorded.
        self._early: set[str] = set()
        self._lock = threading.Lock()

    def prompt_of(self, node: UserPromptNode[Any, Any], given: list[ModelMessage]) -> Any:
        """The run's prompt. None if it continues the current run."""
        join_caller(self.stream)
        prompt = self._adopt(given, node.user_prompt)
        if prompt is None or node.deferred_tool_results is not None:
            return prompt
        turn = request_event(UserPromptPart(prompt), from_user=True)
        is_retry = isinstance(turn, UserTurn) and lifecycle.repeats(self.stream, turn)
        return None if is_retry else prompt

    def begin(
        self, node: UserPromptNode[Any, Any], prompt: Any
    ) -> tuple[UserPromptNode[Any, Any], list[Json]]:
        """The node to run in place of `node`, and the pieces of its history."""
        stream, deferred = self.stream, node.deferred_tool_results
        if prompt is None:
            stream.transact(lambda view: _cut_short(view.current_run()))
        history = own_history.messages(pieces := own_history.load(stream))
        self._seen.update(*map(_keys, history))
        self.doubted = [call for call in stream.now().state.unanswered if call.doubt]
        waiting = unanswered(history)
        if deferred is not None and history:
            deferred = _still_wanted(deferred, waiting, history)
        self._prompt, self.begun = prompt, prompt is None and bool(history)
        return replace(
            node, user_prompt=prompt, deferred_tool_results=deferred
        ), pieces if history else []

    def _adopt(self, given: list[ModelMessage], prompt: Any) -> Any:
        """A `message_history` fills an empty session. Otherwise it must come from the session.

        Gives the run's prompt, which may have come at the end of that history.
        """
        if not given:
            return prompt
        held = to_messages(self.stream.at().history())
        if not held:
            for id in unanswered(given):
                lifecycle.require_never_started(self.stream, id)
            self._record(given, all_new=True)
            return prompt
        held += own_history.messages(own_history.load(self.stream))
        known = {message.timestamp for message in held if isinstance(message, ModelResponse)}
        seen, said = keys_of(held), [p.content for m in held for p in _prompts(m)]
        new = [part.content for part in _prompts(given[-1]) if _key(part) not in seen]
        if new and prompt is None:
            prompt = new.pop()
        foreign = any(isinstance(m, ModelResponse) and m.timestamp not in known for m in given)
        if foreign or any(content not in said for content in new):
            raise InvalidInput(
                f'Session "{self.stream.id}" has a history, and message_history holds another. '
                "Leave message_history out, or use a new session."
            )
        return prompt

    def heard(self, response: ModelResponse) -> None:
        """Take this response as new, even if a cache gave the same one to an earlier run."""
        self._answer = _keys(response)
        self._seen -= self._answer

    def processed(self, before: set[object]) -> None:
        """Record what was added to the history on the way to the model, unless it was rewritten."""
        with self._lock:
            self.processing = False
            if before <= (now := keys_of(self.messages)):
                added = [
                    p for m in self.messages[-2:] if isinstance(m, ModelRequest) for p in m.parts
                ]
                new = [part for part in added if _key(part) not in self._seen]
                self.stream.append(*(request_event(part, from_user=False) for part in new))
            self._seen |= now

    def catch_up(self, run_id: str | None, *, failed: bool = False, checked: bool = True) -> None:
        """Record the messages of this run that are new.

        An answer waits until it is `checked`, since an output validator may yet block it.
        """
        with self._lock:
            if self.processing:
                return
            heard = [m for m in self.messages if self._answer and _keys(m) == self._answer]
            own = [m for m in self.messages if m.run_id == run_id or (heard and m is heard[-1])]
            if own and not self.begun:
                # The prompt is new, even if an earlier one has the same time.
                self._seen -= set(map(_key, _prompts(own[0])[-1:]))
            last = max((at for at, m in enumerate(own) if m.kind == "response"), default=None)
            answer = own[last] if last is not None and not (checked or self._early) else None
            if _is_answer(answer) and not _keys(answer) <= self._seen:
                self._record(own[:last])
                if failed:
                    facts = self._response_events(answer)[0]
                    lifecycle.cost_only(self.stream, facts, self.settings)
                return
            if failed and own and isinstance(own[-1], ModelRequest):
                # It may hold stand-ins for the results of calls that were cancelled in flight.
                parts = [p for p in own[-1].parts if getattr(p, "outcome", "") != "interrupted"]
                own[-1] = replace(own[-1], parts=parts)
            self._record(own)

    def record_early(self, call: ToolCallPart) -> int:
        """Record a call that `run_stream` runs before its response is in the history."""
        with self._lock:
            events = response_events(ModelResponse([call]))
            records = lifecycle.append(self.stream, events, self.sent, self.settings)
            self.sent = None
            self._early.add(call.tool_call_id)
            return records[-1].seq

    def complete(self) -> None:
        """End the run. First answer the last response's calls, which `run_stream` leaves open."""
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

    def _record(self, messages: list[ModelMessage], *, all_new: bool = False) -> None:
        for message in messages:
            if all_new:  # Messages that were made in one tick of the clock have the same keys.
                self._seen -= _keys(message)
            if (keys := _keys(message)) <= self._seen:
                continue
            if isinstance(message, ModelResponse):
                events = [
                    event
                    for event in self._response_events(message)
                    if not (isinstance(event, ToolCall) and event.id in self._early)
                ]
                lifecycle.append(self.stream, events, self.sent, self.settings)
                self.sent, self.tools_spoke, self._early = None, False, set()
            else:
                opens = message is messages[0] and (not self._seen or message is self.messages[0])
                self.stream.append(*self._request_events(message, opens=opens))
            self._seen |= keys
            self.begun = True

    def _response_events(self, response: ModelResponse) -> list[Any]:
        if self.account and self.asked:
            self.account.recorded(usage_of(response.usage))
        reply, *calls = response_events(response)
        duration, self.duration = self.duration, None
        return [structs.replace(reply, duration=duration), *calls]

    def _request_events(self, request: ModelRequest, *, opens: bool) -> list[Event]:
        has_results = any(isinstance(part, ToolReturnPart) for part in request.parts)
        answered = self._answered() if has_results else set()
        events = []
        for part in request.parts:
            if _key(part) in self._seen or (opens and isinstance(part, SystemPromptPart)):
                continue
            if isinstance(part, ToolReturnPart) and part.tool_call_id in answered:
                continue
            from_user = not self.tools_spoke or getattr(part, "content", None) == self._prompt
            event = request_event(part, from_user=from_user)
            events.append(self.turn.marked(event) if isinstance(event, UserTurn) else event)
        # The results belong to the run before a prompt that comes with them.
        return sorted(events, key=lambda event: not isinstance(event, ToolResult))

    def _answered(self) -> set[str]:
        """The ids of the calls that need no result from the framework: all but the open ones."""
        messages = to_messages(self.stream.now().current_run())
        made = [call for m in messages if isinstance(m, ModelResponse) for call in m.tool_calls]
        return {call.tool_call_id for call in made} - set(unanswered(messages))


def _final_words(call: ToolCall) -> str:
    if call.wire and call.wire.data["form"].get("tool_kind") == "output":
        return FINAL
    return "The run had its final result, so this call was not run."


def _cut_short(run: list[Record]) -> list[Event]:
    """Takes back a last reply that broke off, which a continued run would take for its answer."""
    said = [record for record in run if not isinstance(record.event, Failure)]
    if said and isinstance(last := said[-1].event, Reply) and last.stop == "interrupted":
        return [Retraction(said[-1].seq, said[-1].seq)]
    return []


def _is_answer(message: ModelMessage | None) -> TypeGuard[ModelResponse]:
    if not isinstance(message, ModelResponse) or message.state == "suspended":
        return False
    return all(call.tool_kind == "output" for call in message.tool_calls)


def _prompts(message: ModelMessage) -> list[UserPromptPart]:
    return [part for part in message.parts if isinstance(part, UserPromptPart)]


def keys_of(messages: list[ModelMessage]) -> set[object]:
    return {key for message in messages for key in _keys(message)}


def _keys(message: ModelMessage) -> set[object]:
    """Keys for a response, or for each part of a request, that are the same in every copy."""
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
    results = (p for m in history for p in m.parts if isinstance(p, ToolReturnPart))
    done = {p.tool_call_id: p for p in results if p.tool_call_id not in waiting}
    for id in deferred.approvals.keys() & done.keys():
        if done[id].model_response_str(wrap_if_error=False) == lifecycle.NOT_RUN.text:
            raise InvalidInput(
                f"The call to {done[id].tool_name} no longer waits for approval: a later prompt "
                "closed it, and it was not run. Ask the agent for it again."
            )
    calls = {id: answer for id, answer in deferred.calls.items() if id not in done}
    approvals = {id: answer for id, answer in deferred.approvals.items() if id not in done}
    return replace(deferred, calls=calls, approvals=approvals) if calls or approvals else None
