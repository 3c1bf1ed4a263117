"""The wrapper that claims each tool call before it runs, and records its result at once.

Attachments that LangChain would turn into text, handed to it as content blocks.

Callbacks that see what a model or a tool is really given, past any inner middleware.
"""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from types import SimpleNamespace
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.messages.tool import ToolOutputMixin
from langchain_core.runnables import RunnableConfig
from langchain_core.tools.base import TOOL_MESSAGE_BLOCK_TYPES
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp, is_invalid_resume
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command
from msgspec.structs import replace

from ...errors import InvalidInput, LimitExceeded, UncertainCall
from ...events import CallRef, Decision, Media, Record, State, ToolResult, ToolStarted
from ...formats.media import address, as_words, is_image, is_pdf, padded
from ...formats.payloads import kind_of, obj
from ...formats.tool_media import text_and_media
from ...polling import seconds_since
from ...runs import outcomes
from ...runs.guard import Attempt, current, pass_on_doubt
from ...runs.outcomes import Outcome
from ...runs.terms import OnUncertain, check_policy
from ...values import plain
from .. import lifecycle
from . import internals, messages
from . import thread as waiting
from .batch import Batch, write
from .ledger import FRAMEWORK
from .thread import Thread

_Execute = Callable[[ToolCallRequest], Awaitable[Any]]
# A graph with this channel has `saver.middleware`, which its tool node does not show.
MIDDLEWARE_CHANNEL = "kernel_guard"
_ONE_QUESTION = (
    "Another call is waiting for a person's answer, so this one was stopped at its question. "
    "Ask again."
)


# `handle_tool_errors` turns any other exception into a result, and the graph would go on.
class _UncertainCall(UncertainCall, GraphBubbleUp):
    pass


class _InvalidInput(InvalidInput, GraphBubbleUp):
    pass


class Guard:
    """Runs each call at most once. A tool's exception is recorded, then raised if `raises` is set.

    Otherwise it goes to the model as the call's result.
    """

    def __init__(
        self,
        thread_of: Callable[[RunnableConfig], Thread],
        uncertain: OnUncertain,
        *,
        how_to_report: str,
        raises: bool,
        channel: str = "messages",
    ) -> None:
        check_policy(uncertain)
        self.thread_of, self.uncertain, self.how_to_report = thread_of, uncertain, how_to_report
        self.raises, self.channel = raises, channel
        self._in_flight: dict[str, list[asyncio.Event]] = {}

    def run(self, request: ToolCallRequest, execute: Callable[[ToolCallRequest], Any]) -> Any:
        with _past_the_error_handler():
            config = request.runtime.config
            call = _Call(self, waiting.until_saved(self.thread_of(config), config), request)

            def tool() -> Any:
                with watched(call.watch):
                    return execute(passed_on(request))

            return call.given(call.run(tool))

    async def arun(self, request: ToolCallRequest, execute: _Execute) -> Any:
        """A node ends at its first exception, which must not abandon the calls still in flight."""
        task, done = internals.task(request.runtime.config), asyncio.Event()
        others = self._in_flight.setdefault(task, [])
        others.append(done)
        try:
            return await self._arun_one(request, execute)
        except Exception:
            done.set()
            for other in others:
                await other.wait()
            raise
        finally:
            done.set()
            if all(other.is_set() for other in others):
                self._in_flight.pop(task, None)

    async def _arun_one(self, request: ToolCallRequest, execute: _Execute) -> Any:
        with _past_the_error_handler():
            config = request.runtime.config
            call = _Call(self, await waiting.auntil_saved(self.thread_of(config), config), request)

            async def tool() -> Any:
                with watched(call.watch):
                    return await execute(passed_on(request))

            return await asyncio.to_thread(call.given, await call.arun(tool))


class _Call(Attempt):
    """One call on its way through the guard, with its result as LangGraph's own message."""

    def __init__(self, guard: Guard, thread: Thread, request: ToolCallRequest) -> None:
        terms = lifecycle.framework_terms(_with_hints(request.tool), guard.uncertain)
        super().__init__(thread.stream, replace(terms, how_to_report=guard.how_to_report))
        self.guard, self.thread, self.request = guard, thread, request
        self.call = request.tool_call
        self.runs_as = self.call["name"], self.call["args"]
        self.task = internals.task(request.runtime.config)
        # LangGraph hands out a node's answers by position, so with two calls asking, one could
        # get the approval that was meant for the other. Only the first to ask is answered.
        self.asker_key = f"langgraph:asker:{self.task}"
        self.as_asker = State(FRAMEWORK, "asker", {"call": self.call["id"]})
        ns = request.runtime.config["configurable"]["checkpoint_ns"]
        self.was_crowded_out = False
        self.watch = ToolWatch(self.call["id"], ns, self._starting)

    def find(self) -> None:
        with self.thread.lock:
            self.seq = write(self.thread, self._locate)
            self.label = self.thread.ledger.calls[self.seq]
            if outcome := self.thread.ledger.outcomes.get(self.label):
                self.known = Outcome(outcome.records[0])
                return
            place = self.thread.ledger.between(0, self.seq)[-1].place
        self._vouch(new=place > self.thread.running.loaded)
        asker = self.thread.stream.keyed(self.asker_key)
        if asker and asker[0].event != self.as_asker:
            internals.hide_answers(self.request.runtime.config)
        refusal = lifecycle.if_masked(self.stream, self.seq, self.call["args"])
        self.terms = replace(self.terms, refusal=refusal)

    def given(self, outcome: Outcome) -> Any:
        """What the graph gets, or has raised to it."""
        raises = outcome.ran and self.guard.raises and not self.was_crowded_out
        if outcome.record is None or raises or (outcome.ran and outcome.error is None):
            return outcome.give()
        return self.recorded()

    def recorded(self) -> Any:
        """The outcome that is in the log, in the form in which the tool gave it."""
        with self.thread.lock:
            self.thread.catch_up()
            ledger = self.thread.ledger
            if self.label in ledger.commands:
                return self.thread.decode(ledger.commands[self.label])
            # Without an outcome, the result in the history came from an unguarded run.
            answers = (e for e in ledger.shown.values() if getattr(e.event, "call", 0) == self.seq)
            entry = ledger.outcomes.get(self.label) or next(answers)
            answer = messages.fresh(ledger.by_seq[entry.place].value)
        first = getattr(entry.event, "repeats", None)
        return self._as_first_given(first, answer) if first else answer

    def _as_first_given(self, first: CallRef, answer: ToolMessage) -> Any:
        """What the equal call's tool returned, with its artifact or `Command`, for this call."""
        is_own = first.session == self.thread.chat.id
        with (thread := self.thread if is_own else self.thread.of_session(first.session)).lock:
            thread.catch_up()
            name = thread.ledger.calls.get(first.seq)
            if (entry := thread.ledger.outcomes.get(name)) is None:
                return answer
            command = thread.ledger.commands.get(name)
            output = thread.decode(command) if command else messages.fresh(entry.value)
        for message in _tool_messages(output):
            if message.tool_call_id == getattr(entry.value, "tool_call_id", None):
                message.id, message.tool_call_id = answer.id, answer.tool_call_id
        return output or answer

    def returned(self, output: Any, duration: float) -> Record | None:
        if self.watch.error:  # A retry or an error handler has made a message of it.
            pass_on_doubt(self.watch.error)
        answer = next(
            (m for m in _tool_messages(output) if m.tool_call_id == self.call["id"]), None
        )

        def record(batch: Batch) -> None:
            if answer is None:
                batch.add(outcomes.returned(self.seq, self.call["name"], "", duration))
            else:
                answer.id = answer.id or str(uuid.uuid4())
                batch.store(answer, main=True, call=self.seq, duration=duration)
            if output is not answer:
                batch.state("command", {"call": self.seq, "value": batch.encode(output)})

        write(self.thread, record)
        return None

    def raised(self, error: Exception, duration: float) -> Record | None:
        pauses = isinstance(error, GraphBubbleUp) or is_invalid_resume(error)
        if not pauses or isinstance(error, LimitExceeded):
            return super().raised(error, duration)
        # The tool has paused for an answer. Allow the call, so that a resume runs it again.
        if self.stream.append(self.as_asker, key=self.asker_key)[0].event == self.as_asker:
            self.stream.append(Decision(self.seq, True))
            return None
        self.was_crowded_out = True
        result = ToolResult(error=_ONE_QUESTION, call=self.seq, name=self.name, error_type="Busy")
        return outcomes.finish(self.stream, result)

    def _vouch(self, new: bool) -> None:
        """Allow a call that was stored as unguarded, if nothing can have run it.

        That is so if it is `new` since this graph began, or names no tool, or was claimed by this
        run for want of a known guard.
        """
        call = self.thread.stream.now().call(self.seq)
        is_ours = self.seq in self.thread.running.claimed and bool(call and not call.key)
        if not (call and call.made and (is_ours or call.doubt == "unguarded")):
            return
        safe = new or is_ours or self.request.tool is None
        if safe and not (call.held or call.cut_off):
            outcomes.if_unchanged(self.thread.stream, call, lambda _: Decision(self.seq, True))

    def _starting(self, name: str, arguments: dict[str, Any]) -> None:
        """Record an edit, such as a reviewer's, that inner middleware made after the claim."""
        if (name, arguments) != self.runs_as:
            self.runs_as = name, arguments
            edit = ToolStarted(self.seq, name=name, arguments=plain(arguments, lenient=True))
            self.thread.stream.transact(lambda _: [edit], sync=True)

    def _locate(self, batch: Batch) -> int:
        """The seq of the call in the history, where it is put if need be."""
        said = self._messages()
        at = next((at for at in reversed(range(len(said))) if self._is_in(said[at])), None)
        if at is None:  # The graph made the call up.
            said, at = (
                [AIMessage("", id=self.task + str(self.call["id"]), tool_calls=[self.call])],
                0,
            )
            # Or it outlived its message, in a task that was saved before that was lost.
            if batch.ledger.lost_calls and self._is_resumed() and not batch.find(said)[0]:
                raise lifecycle.gone_error(self.thread.stream, max(batch.ledger.lost_calls))
        entry = batch.find(said[: at + 1])[at] or batch.store(said[at], main=False)
        if entry.place not in batch.ledger.shown:
            batch.restate(entry)
        calls = batch.ledger.shown[entry.place].calls
        made = said[at].tool_calls
        alike = [index for index, call in enumerate(made) if self._is(call)]
        return calls[next((index for index in alike if made[index] is self.call), alike[0])].seq

    def _is_resumed(self) -> bool:
        """Whether the graph began at this step, by resuming or by time travel."""
        steps = internals.current(self.request.runtime.config)
        ns = max(steps, key=len)
        seq, data = self.thread.checkpoint(ns, steps[ns]) or (0, {})
        return seq <= self.thread.running.loaded or data["metadata"].get("source") == "fork"

    def _messages(self) -> list[Any]:
        state, key = self.request.state, self.guard.channel
        found = state.get(key) if isinstance(state, dict) else getattr(state, key, state)
        return [m for m in found if isinstance(m, AIMessage)] if isinstance(found, list) else []

    def _is_in(self, message: AIMessage) -> bool:
        return any(map(self._is, message.tool_calls))

    def _is(self, call: Any) -> bool:
        return all(call[key] == self.call[key] for key in ("id", "name", "args"))


def calling_node() -> RunnableConfig:
    """The config of the node whose tool is running, for a graph in there that has no saver."""
    return call.request.runtime.config if isinstance(call := current.get(), _Call) else {}


def _with_hints(tool: Any) -> object:
    """LangChain keeps an MCP tool's hints in its metadata, and its older adapter at the top."""
    about = obj(getattr(tool, "metadata", None))
    hints = obj(obj(about.get("mcp")).get("tool")).get("annotations") or about
    return SimpleNamespace(annotations=hints, func=tool)


def _tool_messages(output: Any) -> Iterator[ToolMessage]:
    """The tool messages in what a tool returned, last first."""
    if isinstance(output, ToolMessage):
        yield output
    elif isinstance(output, Command):
        yield from _tool_messages(output.update)
    elif isinstance(output, dict | list):
        for item in reversed(output.values() if isinstance(output, dict) else output):
            yield from _tool_messages(item)


@contextmanager
def _past_the_error_handler() -> Iterator[None]:
    try:
        yield
    except UncertainCall as error:
        raise _UncertainCall(str(error), **vars(error)) from None
    except InvalidInput as error:
        raise _InvalidInput(str(error)) from error


def passed_on(request: ToolCallRequest) -> ToolCallRequest:
    """The request with a copy of its tool, whose output is converted before LangChain sees it."""
    tool: Any = request.tool
    func: Any = getattr(tool, "func", None)
    coroutine: Any = getattr(tool, "coroutine", None)

    def converted(output: Any) -> Any:
        if tool.response_format == "content_and_artifact" and isinstance(output, tuple) and output:
            return _content(output[0]), *output[1:]
        return _content(output)

    def call(*args: Any, **kwargs: Any) -> Any:
        return converted(func(*args, **kwargs))

    async def acall(*args: Any, **kwargs: Any) -> Any:
        return converted(await coroutine(*args, **kwargs))

    if not (func or coroutine):
        return request
    update = {
        "func": func and wraps(func)(call),
        "coroutine": coroutine and wraps(coroutine)(acall),
    }
    return request.override(tool=tool.model_copy(update=update))


def _content(output: Any) -> Any:
    items = output if isinstance(output, list | tuple) else [output]
    known = (isinstance(i, str) or kind_of(i) in TOOL_MESSAGE_BLOCK_TYPES for i in items)
    if (items is output and all(known)) or any(isinstance(i, ToolOutputMixin) for i in items):
        return output
    return [_block(part) for part in text_and_media(output)] or output


def _block(part: str | Media) -> dict[str, Any]:
    if isinstance(part, Media) and is_image(part):
        return {"type": "image_url", "image_url": {"url": address(part)}}
    if isinstance(part, Media) and is_pdf(part):
        source = {"base64": padded(part)} if part.data else {"url": part.url}
        name = part.name or "document.pdf"
        return {"type": "file", "mime_type": "application/pdf", "filename": name, **source}
    return {"type": "text", "text": part if isinstance(part, str) else as_words(part)}


_watch: ContextVar[BaseCallbackHandler | None] = ContextVar("kernel_watch", default=None)
register_configure_hook(_watch, inheritable=False)


@contextmanager
def watched(watch: BaseCallbackHandler) -> Iterator[None]:
    token = _watch.set(watch)
    try:
        yield
    finally:
        _watch.reset(token)


class ModelWatch(BaseCallbackHandler):
    """The last call of a model, which after a retry or a fallback is the one that answered."""

    run_inline = True

    def __init__(self) -> None:
        self.sent: list[BaseMessage] | None = None
        self.settings: dict[str, Any] = {}
        self.duration: float | None = None
        self.first_token: float | None = None

    def on_chat_model_start(self, serialized: Any, messages: Any, **about: Any) -> None:
        self.sent, self.settings = messages[0], about.get("invocation_params") or {}
        self.first_token, self._start = None, time.perf_counter()

    def on_llm_new_token(self, token: Any, **about: Any) -> None:
        self.first_token = self.first_token or self._elapsed()

    def on_llm_end(self, response: Any, **about: Any) -> None:
        self.duration = self._elapsed()

    def _elapsed(self) -> float | None:
        return None if self.sent is None else seconds_since(self._start)


class ToolWatch(BaseCallbackHandler):
    """Tells `starting` the name and arguments of the tool that is about to run for one call.

    `error` is what its last try raised.
    """

    raise_error = True

    def __init__(self, id: str | None, ns: str, starting: Callable[[str, Any], None]) -> None:
        self._call, self._starting = (id, ns), starting
        self.error: BaseException | None = None

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **about: Any) -> None:
        ns = (about.get("metadata") or {}).get("langgraph_checkpoint_ns")
        if (about.get("tool_call_id"), ns) == self._call and about.get("inputs") is not None:
            self.error = None
            self._starting(serialized["name"], about["inputs"])

    def on_tool_error(self, error: BaseException, **about: Any) -> None:
        self.error = error
