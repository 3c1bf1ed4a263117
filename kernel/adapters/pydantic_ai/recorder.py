"""One run: the history that it starts from, and each of its messages recorded once."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeGuard

from msgspec import structs
from pydantic_ai import AgentRunResult, DeferredToolRequests, DeferredToolResults, UserPromptNode
from pydantic_ai import messages as m
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, ToolReturnPart

from ...errors import InvalidInput, KernelError
from ...events import Event, Failure, Reply, Retraction, ToolCall, ToolResult, Usage
from ...folds.calls import OpenCall, open_calls
from ...formats.payloads import Json, without
from ...journal.view import View
from ...log import Session
from ...runs.branches import join_caller
from ...runs.terms import OnUncertain
from ...runs.workers import OnBusy
from ..recorder import Recorder
from ..tools import NOT_RUN, require_never_started
from .messages import (
    keep_own_history,
    load,
    request_event,
    response_events,
    to_messages,
    unanswered,
    usage_of,
    with_prompt,
)

# What the model reads in place of an output.
FINAL = "Final result processed."
_TOO_LATE = "The run had its final result, so this call was not run."
_Node = UserPromptNode[Any, Any]


class MessageRecorder(Recorder):
    """Pydantic AI's messages have no ids, so they are told apart by their keys: see `keys_of`."""

    def __init__(self, chat: Session, uncertain: OnUncertain, busy: OnBusy) -> None:
        super().__init__(chat, uncertain, busy)
        # The run's own list, as the latest hook saw it.
        self.messages: list[ModelMessage] = []
        # Of the model call whose response is not recorded yet.
        self.duration: float | None = None
        # Whether history processors are at work, whose messages are no part of what happened, and
        # the keys of what they were given.
        self.processing, self.unprocessed = False, set[object]()
        # The texts of the system prompt, before any history processor saw them.
        self.opening: list[str] | None = None
        # How many tools are running, and the tokens that were unrecorded before they began.
        self.running, self.unrecorded = 0, Usage()
        # Open calls that may have run, as found when the run began.
        self.doubted: list[OpenCall] = []
        # Whether a tool has sent content of its own, which arrives as a user prompt.
        self.tools_spoke = False
        self._prompt: Any = None
        # The keys of what is recorded, and those of the model's latest response.
        self._seen, self._heard = set[object](), set[object]()
        # The ids of the calls that `record_early` has recorded.
        self._early: set[str] = set()

    def prompt_of(self, node: _Node, given: list[ModelMessage]) -> Any:
        """The run's prompt. None if it continues the current run."""
        join_caller(self.stream)
        prompt = self._adopt(given, node.user_prompt) if given else node.user_prompt
        if prompt is None or node.deferred_tool_results is not None:
            return prompt
        turn = request_event(m.UserPromptPart(prompt), from_user=True)
        return None if self.is_retry(turn) else prompt

    def begin(self, node: _Node, prompt: Any) -> tuple[_Node, list[Json]]:
        """The node to run in place of `node`, and the pieces of its history."""
        if prompt is None:
            self.stream.transact(_without_broken_reply)
        messages = with_prompt(pieces := load(self.stream))
        self._seen |= keys_of(messages)
        self.doubted = [call for call in self.stream.now().state.unanswered if call.doubt]
        if (deferred := node.deferred_tool_results) is not None and messages:
            deferred = _still_wanted(deferred, messages)
        self._prompt, self.begun = prompt, prompt is None and bool(messages)
        node = replace(node, user_prompt=prompt, deferred_tool_results=deferred)
        return node, pieces if messages else []

    def heard(self, response: ModelResponse) -> None:
        """Take this response as new, even if a cache gave the same one to an earlier run."""
        self._heard = keys_of([response])
        self._seen -= self._heard

    def processed(self) -> None:
        """Record what was added to the history on the way to the model, unless it was rewritten."""
        with self.lock:
            self.processing = False
            if self.unprocessed <= (now := keys_of(self.messages)):
                requests = [last for last in self.messages[-2:] if isinstance(last, ModelRequest)]
                new = [
                    p for request in requests for p in request.parts if _key(p) not in self._seen
                ]
                self.stream.append(*(request_event(part, from_user=False) for part in new))
            self._seen |= now

    def catch_up(self, run_id: str | None, *, failed: bool = False, checked: bool = True) -> None:
        """Record the messages of this run that are new.

        An answer waits until it is `checked`, since an output validator may yet block it.
        """
        with self.lock:
            if self.processing:
                return
            own = self._of_run(run_id)
            if own and not self.begun:
                # The prompt is new, even if an earlier one has the same time.
                self._seen -= set(map(_key, _prompts(own[0])[-1:]))
            last = max((at for at, one in enumerate(own) if one.kind == "response"), default=None)
            answer = own[last] if last is not None and not (checked or self._early) else None
            if _is_answer(answer) and not keys_of([answer]) <= self._seen:
                self._record(own[:last])
                if failed:
                    self.count_discarded(self._response_events(answer)[0])
                return
            if failed and own and isinstance(own[-1], ModelRequest):
                # It may hold stand-ins for the results of calls that were cancelled in flight.
                parts = [p for p in own[-1].parts if getattr(p, "outcome", "") != "interrupted"]
                own[-1] = replace(own[-1], parts=parts)
            self._record(own)

    def record_early(self, call: m.ToolCallPart) -> int:
        """Record a call that `run_stream` runs before its response is in the history."""
        with self.lock:
            records = self.append(response_events(ModelResponse([call])))
            self._early.add(call.tool_call_id)
            return records[-1].seq

    def ended(self, run_id: str | None, result: AgentRunResult[Any]) -> None:
        self.messages = result.all_messages()
        self.catch_up(run_id)
        if not isinstance(result.output, DeferredToolRequests):
            self._answer_last_calls()
            self.complete()
        self.close_account()
        keep_own_history(self.stream, self.messages, self.opening or [])

    def failed(self, run_id: str | None, error: BaseException) -> None:
        with suppress(KernelError):
            # No validator has blocked the answer of a run that was cancelled or left by its caller.
            self.catch_up(run_id, failed=True, checked=not isinstance(error, Exception))
            self.close_account()
        self.fail(error)

    def _adopt(self, given: list[ModelMessage], prompt: Any) -> Any:
        """A `message_history` fills an empty session. Otherwise it must come from the session.

        Gives the run's prompt, which may have come at the end of that history.
        """
        if not (held := to_messages(self.stream.at().history())):
            for id in unanswered(given):
                require_never_started(self.stream, id)
            self._record(given, all_new=True)
            return prompt
        held += with_prompt(load(self.stream))
        seen, said = keys_of(held), [part.content for one in held for part in _prompts(one)]
        new = [part.content for part in _prompts(given[-1]) if _key(part) not in seen]
        if new and prompt is None:
            prompt = new.pop()
        known = {one.timestamp for one in held if isinstance(one, ModelResponse)}
        replies = {one.timestamp for one in given if isinstance(one, ModelResponse)}
        if replies - known or any(content not in said for content in new):
            raise InvalidInput(
                f'Session "{self.stream.id}" has a history, and message_history holds another. '
                "Leave message_history out, or use a new session."
            )
        return prompt

    def _of_run(self, run_id: str | None) -> list[ModelMessage]:
        """A response from a cache keeps the id of the run that first got it."""
        heard = [one for one in self.messages if self._heard and keys_of([one]) == self._heard]
        latest = heard[-1] if heard else None
        return [one for one in self.messages if one.run_id == run_id or one is latest]

    def _answer_last_calls(self) -> None:
        """`run_stream` leaves the calls of its last response open."""
        run = self.stream.now().current_run()
        waiting = {call.seq for call in open_calls(run) if not call.uncertain}
        results = []
        for record in run:
            if record.seq in waiting and isinstance(call := record.event, ToolCall):
                is_output = call.wire and call.wire.data["form"].get("tool_kind") == "output"
                words = FINAL if is_output else _TOO_LATE
                results.append(ToolResult(words, call=record.seq, id=call.id, name=call.name))
        self.stream.append(*results)

    def _record(self, messages: list[ModelMessage], *, all_new: bool = False) -> None:
        for message in messages:
            keys = keys_of([message])
            if all_new:  # Messages that were made in one tick of the clock have the same keys.
                self._seen -= keys
            if keys <= self._seen:
                continue
            if isinstance(message, ModelResponse):
                reply, *calls = self._response_events(message)
                self.append([reply, *(call for call in calls if call.id not in self._early)])
                self.tools_spoke, self._early = False, set()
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
        """If it `opens` the history, its system prompt is left to `instruct`."""
        has_results = any(isinstance(part, ToolReturnPart) for part in request.parts)
        answered = self._answered() if has_results else set()
        events = []
        for part in request.parts:
            is_prompt = opens and isinstance(part, m.SystemPromptPart)
            is_answered = isinstance(part, ToolReturnPart) and part.tool_call_id in answered
            if not (is_prompt or is_answered or _key(part) in self._seen):
                from_user = not self.tools_spoke or getattr(part, "content", None) == self._prompt
                events.append(self.marked(request_event(part, from_user=from_user)))
        # The results belong to the run before a prompt that comes with them.
        return sorted(events, key=lambda event: not isinstance(event, ToolResult))

    def _answered(self) -> set[str]:
        """The ids of the calls that need no result from the framework: all but the open ones."""
        run = to_messages(self.stream.now().current_run())
        made = [call for one in run if isinstance(one, ModelResponse) for call in one.tool_calls]
        return {call.tool_call_id for call in made} - set(unanswered(run))


def keys_of(messages: list[ModelMessage]) -> set[object]:
    """A key for each response and for each part of a request, which is the same in every copy."""
    keys: set[object] = set()
    for message in messages:
        if isinstance(message, ModelResponse):
            calls = tuple(call.tool_call_id for call in message.tool_calls)
            keys.add((message.kind, message.timestamp, message.provider_response_id, calls))
        else:
            keys.update(map(_key, message.parts))
    return keys


def _key(part: Any) -> object:
    when = getattr(part, "timestamp", None) or repr(part)
    return part.part_kind, when, getattr(part, "tool_call_id", None)


def _without_broken_reply(view: View) -> list[Event]:
    """Take back a last reply that broke off, which a continued run would take for its answer."""
    said = [record for record in view.current_run() if not isinstance(record.event, Failure)]
    if said and isinstance(last := said[-1].event, Reply) and last.stop == "interrupted":
        return [Retraction(said[-1].seq, said[-1].seq)]
    return []


def _is_answer(message: ModelMessage | None) -> TypeGuard[ModelResponse]:
    if not isinstance(message, ModelResponse) or message.state == "suspended":
        return False
    return all(call.tool_kind == "output" for call in message.tool_calls)


def _prompts(message: ModelMessage) -> list[m.UserPromptPart]:
    return [part for part in message.parts if isinstance(part, m.UserPromptPart)]


def _still_wanted(
    deferred: DeferredToolResults, messages: list[ModelMessage]
) -> DeferredToolResults | None:
    """Answers that are sent a second time, as after a crash, leave finished calls alone."""
    waiting = unanswered(messages)
    results = (part for one in messages for part in one.parts if isinstance(part, ToolReturnPart))
    done = {part.tool_call_id: part for part in results if part.tool_call_id not in waiting}
    for id in deferred.approvals.keys() & done.keys():
        if done[id].model_response_str(wrap_if_error=False) == NOT_RUN.text:
            raise InvalidInput(
                f"The call to {done[id].tool_name} no longer waits for approval: a later prompt "
                "closed it, and it was not run. Ask the agent for it again."
            )
    calls, approvals = without(deferred.calls, *done), without(deferred.approvals, *done)
    return replace(deferred, calls=calls, approvals=approvals) if calls or approvals else None
