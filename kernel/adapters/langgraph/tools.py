"""The guard around a graph's tool calls: each is claimed before it runs, and recorded at once."""

import asyncio
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from types import SimpleNamespace
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.messages.tool import ToolOutputMixin
from langchain_core.runnables import RunnableConfig
from langchain_core.tools.base import TOOL_MESSAGE_BLOCK_TYPES
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp, is_invalid_resume
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from ...errors import InvalidInput, LimitExceeded, UncertainCall
from ...events import CallRef, Decision, Media, Record, State, ToolResult
from ...formats.media import address, as_words, is_image, is_pdf, padded, text_and_media
from ...formats.payloads import kind_of, obj
from ...runs import outcomes
from ...runs.guard import current, pass_on_doubt
from ...runs.outcomes import Outcome
from ...runs.terms import OnUncertain, check_policy
from ..tools import FrameworkCall, gone_error
from . import internals, messages
from .batch import Batch, write
from .ledger import FRAMEWORK
from .thread import Thread, Threads

# A graph with this channel has `saver.middleware`, which its tool node does not show.
MIDDLEWARE_CHANNEL = "kernel_guard"
_ONE_QUESTION = (
    "Another call is waiting for a person's answer, so this one was stopped at its question. "
    "Ask again."
)
_watch: ContextVar[BaseCallbackHandler | None] = ContextVar("kernel_watch", default=None)
register_configure_hook(_watch, inheritable=False)


# `handle_tool_errors` turns any other exception into a result, and the graph would go on.
class _UncertainCall(UncertainCall, GraphBubbleUp):
    pass


class _InvalidInput(InvalidInput, GraphBubbleUp):
    pass


class Guard:
    """Runs each call at most once, and finds it among the messages in `channel`.

    A tool's exception is recorded. Then it is raised if `raises` is set, and otherwise goes to the
    model as the call's result. `hint` is how the user would ask for `uncertain="report"`.
    """

    def __init__(
        self,
        threads: Threads,
        uncertain: OnUncertain = "raise",
        hint: str = "",
        *,
        raises: bool = True,
        channel: str = "messages",
    ) -> None:
        check_policy(uncertain)
        self.threads, self.uncertain, self.hint = threads, uncertain, hint
        self.raises, self.channel = raises, channel
        self._in_flight: dict[str, list[asyncio.Event]] = {}

    def run(self, request: ToolCallRequest, execute: Callable[..., Any]) -> Any:
        with _past_the_error_handler():
            call = _Call(self, self.threads.of_node(request.runtime.config), request)
            return call.given(call.run(lambda: execute(_with_pictures(request))))

    async def arun(self, request: ToolCallRequest, execute: Callable[..., Any]) -> Any:
        async def tool() -> Any:
            return await execute(_with_pictures(request))

        task, done = internals.task(request.runtime.config), asyncio.Event()
        others = self._in_flight.setdefault(task, [])
        others.append(done)
        try:
            with _past_the_error_handler():
                call = _Call(self, await self.threads.aof_node(request.runtime.config), request)
                return await asyncio.to_thread(call.given, await call.arun(tool))
        except Exception:
            # A node ends at its first exception, which must not abandon the calls still in flight.
            done.set()
            for other in others:
                await other.wait()
            raise
        finally:
            done.set()
            if all(other.is_set() for other in others):
                self._in_flight.pop(task, None)


class _Call(FrameworkCall, BaseCallbackHandler):
    """One call on its way through the guard, with its result as LangGraph's own message.

    As a callback, it sees what its tool is really given and raises, past any inner middleware.
    """

    raise_error = True

    def __init__(self, guard: Guard, thread: Thread, request: ToolCallRequest) -> None:
        super().__init__(thread.stream, _with_hints(request.tool), guard.uncertain, guard.hint)
        self.guard, self.thread, self.request = guard, thread, request
        self.call, self.config = request.tool_call, request.runtime.config
        self.runs_as = self.call["name"], self.call["args"]
        self.last_error: BaseException | None = None
        # LangGraph hands out a node's answers by position, so with two calls asking, one could
        # get the approval that was meant for the other. Only the first to ask is answered.
        self.asker_key = f"langgraph:asker:{internals.task(self.config)}"
        self.as_asker = State(FRAMEWORK, "asker", {"call": self.call["id"]})
        self.asked_second = False

    def find(self) -> None:
        with self.thread.lock:
            self.seq, ledger = write(self.thread, self._locate), self.thread.ledger
            self.label = ledger.calls[self.seq]
            if outcome := ledger.outcomes.get(self.label):
                self.known = Outcome(outcome.records[0])
                return
            place = ledger.between(0, self.seq)[-1].place
        self._allow_if_untouched(is_new=place > self.thread.running.loaded)
        asker = self.stream.keyed(self.asker_key)
        if asker and asker[0].event != self.as_asker:
            internals.hide_answers(self.config)
        self.refuse_if_masked(self.call["args"])

    @contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), watched(self):
            yield

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **about: Any) -> None:
        ns, given = obj(about.get("metadata")).get("langgraph_checkpoint_ns"), about.get("inputs")
        own = self.call["id"], self.config["configurable"]["checkpoint_ns"]
        if (about.get("tool_call_id"), ns) == own and given is not None:
            self.last_error = None
            if (serialized["name"], given) != self.runs_as:
                self.runs_as = serialized["name"], given
                self.record_edit(*self.runs_as)

    def on_tool_error(self, error: BaseException, **about: Any) -> None:
        self.last_error = error

    def given(self, outcome: Outcome) -> Any:
        """What the graph gets, or has raised to it."""
        raises = self.guard.raises and not self.asked_second
        if outcome.record is None or (outcome.ran and (raises or outcome.error is None)):
            return outcome.give()
        with self.thread.read() as ledger:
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
        thread = self.thread if is_own else Thread(self.thread.threads, first.session)
        with thread.read() as ledger:
            name = ledger.calls.get(first.seq)
            if (entry := ledger.outcomes.get(name)) is None:
                return answer
            command = ledger.commands.get(name)
            output = thread.decode(command) if command else messages.fresh(entry.value)
        for message in _tool_messages(output):
            if message.tool_call_id == getattr(entry.value, "tool_call_id", None):
                message.id, message.tool_call_id = answer.id, answer.tool_call_id
        return output or answer

    def returned(self, output: Any, duration: float) -> None:
        if self.last_error:  # A retry or an error handler has made a message of it.
            pass_on_doubt(self.last_error)
        answers = (m for m in _tool_messages(output) if m.tool_call_id == self.call["id"])
        answer = next(answers, None)

        def record(batch: Batch) -> None:
            if answer is None:
                batch.add(outcomes.returned(self.seq, self.call["name"], "", duration))
            else:
                answer.id = answer.id or str(uuid.uuid4())
                batch.store(answer, main=True, call=self.seq, duration=duration)
            if output is not answer:
                batch.state("command", {"call": self.seq, "value": batch.encode(output)})

        write(self.thread, record)

    def raised(self, error: Exception, duration: float) -> Record | None:
        pauses = isinstance(error, GraphBubbleUp) or is_invalid_resume(error)
        if not pauses or isinstance(error, LimitExceeded):
            return super().raised(error, duration)
        # The tool has paused for an answer. Allow the call, so that a resume runs it again.
        if self.stream.append(self.as_asker, key=self.asker_key)[0].event == self.as_asker:
            self.stream.append(Decision(self.seq, True))
            return None
        self.asked_second = True
        result = ToolResult(error=_ONE_QUESTION, call=self.seq, name=self.name, error_type="Busy")
        return outcomes.finish(self.stream, result)

    def _allow_if_untouched(self, is_new: bool) -> None:
        """Allow a call that was stored as unguarded, if nothing can have run it.

        That is so if it `is_new` since this graph began, or names no tool, or was claimed by this
        run only because no guard was known for it.
        """
        call = self.stream.now().call(self.seq)
        if not (call and call.made) or call.held or call.cut_off:
            return
        is_ours = self.seq in self.thread.running.claimed and not call.key
        if is_ours or (call.doubt == "unguarded" and (is_new or self.request.tool is None)):
            outcomes.if_unchanged(self.stream, call, lambda _: Decision(self.seq, True))

    def _locate(self, batch: Batch) -> int:
        """The seq of the call in the history, where it is put if need be."""
        state, key = self.request.state, self.guard.channel
        found = state.get(key) if isinstance(state, dict) else getattr(state, key, state)
        replies = [m for m in found if isinstance(m, AIMessage)] if isinstance(found, list) else []
        while replies and not any(map(self._is, replies[-1].tool_calls)):
            replies.pop()
        if not replies:  # The graph made the call up.
            id = internals.task(self.config) + str(self.call["id"])
            replies = [AIMessage("", id=id, tool_calls=[self.call])]
            # Or it outlived its message, in a task that was saved before that was lost.
            if batch.ledger.lost_calls and self._is_resumed() and not batch.find(replies)[0]:
                raise gone_error(self.stream, max(batch.ledger.lost_calls))
        entry = batch.find(replies)[-1] or batch.store(replies[-1], main=False)
        if entry.place not in batch.ledger.shown:
            batch.restate(entry)
        calls, made = batch.ledger.shown[entry.place].calls, replies[-1].tool_calls
        alike = [index for index, call in enumerate(made) if self._is(call)]
        return calls[next((index for index in alike if made[index] is self.call), alike[0])].seq

    def _is_resumed(self) -> bool:
        """Whether the graph began at this step, by resuming or by time travel."""
        steps = internals.current(self.config)
        seq, data = self.thread.checkpoint(ns := max(steps, key=len), steps[ns])
        return seq <= self.thread.running.loaded or data["metadata"].get("source") == "fork"

    def _is(self, call: Any) -> bool:
        return all(call[key] == self.call[key] for key in ("id", "name", "args"))


@contextmanager
def watched(watch: BaseCallbackHandler) -> Iterator[None]:
    """Give LangChain one more callback, for the code inside."""
    token = _watch.set(watch)
    try:
        yield
    finally:
        _watch.reset(token)


def calling_node() -> RunnableConfig:
    """The config of the node whose tool is running, for a graph in there that has no saver."""
    return call.config if isinstance(call := current.get(), _Call) else {}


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


def _with_pictures(request: ToolCallRequest) -> ToolCallRequest:
    """The request with a copy of its tool, whose attachments LangChain will not turn into text."""
    tool: Any = request.tool

    def converted(output: Any) -> Any:
        if tool.response_format == "content_and_artifact" and isinstance(output, tuple) and output:
            return _content(output[0]), *output[1:]
        return _content(output)

    def func(*args: Any, **kwargs: Any) -> Any:
        return converted(tool.func(*args, **kwargs))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return converted(await tool.coroutine(*args, **kwargs))

    both: dict[str, Any] = {"func": func, "coroutine": coroutine}
    update = {k: wraps(own)(new) for k, new in both.items() if (own := getattr(tool, k, None))}
    return request.override(tool=tool.model_copy(update=update)) if update else request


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
