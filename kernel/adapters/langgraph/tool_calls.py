"""The wrapper that claims each tool call before it runs, and records its result at once."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphBubbleUp, is_invalid_resume
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from ...errors import InvalidInput, UncertainCall
from ...events import Decision, State, ToolResult, ToolStarted
from ...polling import seconds_since
from ...tools import attempts, claims
from ...tools.attempts import Attempt, to_its_end
from ...tools.guard import OnUncertain, admit_from_framework, check_policy
from ...values import plain
from .. import lifecycle
from . import internals, messages, pictures, waiting
from .batch import Batch, write
from .ledger import FRAMEWORK
from .thread import Thread
from .watching import ToolWatch, watched

_Execute = Callable[[ToolCallRequest], Awaitable[Any]]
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
        with _past_the_error_handler(), ExitStack() as marks:
            config = request.runtime.config
            thread = waiting.until_saved(self.thread_of(config), config)
            call = _Call(self, thread, request)
            if (attempt := call.begin(marks)) is None:
                return call.recorded()
            try:
                with attempts.inside(attempt), watched(call.watch):
                    output = execute(pictures.passed_on(request))
            except Exception as error:
                return call.raised(error)
            return call.returned(output)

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
        with _past_the_error_handler(), ExitStack() as marks:
            config = request.runtime.config
            thread = await waiting.auntil_saved(self.thread_of(config), config)
            call = _Call(self, thread, request)
            if (attempt := await to_its_end(call.begin, marks)) is None:
                return await asyncio.to_thread(call.recorded)
            try:
                with attempts.inside(attempt), watched(call.watch):
                    output = await execute(pictures.passed_on(request))
            except Exception as error:
                return await to_its_end(call.raised, error)
            return await to_its_end(call.returned, output)


class _Call:
    """One call on its way through the guard: `begin`, then `recorded`, `returned` or `raised`."""

    def __init__(self, guard: Guard, thread: Thread, request: ToolCallRequest) -> None:
        self.guard, self.thread, self.request = guard, thread, request
        self.call = request.tool_call
        self.runs_as = self.call["name"], self.call["args"]
        self.task = internals.task(request.runtime.config)
        # LangGraph hands out a node's answers by position, so with two calls asking, one could
        # get the approval that was meant for the other. Only the first to ask is answered.
        self.asker_key = f"langgraph:asker:{self.task}"
        self.as_asker = State(FRAMEWORK, "asker", {"call": self.call["id"]})
        ns = request.runtime.config["configurable"]["checkpoint_ns"]
        self.watch = ToolWatch(self.call["id"], ns, self._starting)

    def begin(self, marks: ExitStack) -> Attempt | None:
        """Claim the call, unless it has its outcome."""
        with self.thread.lock:
            self.seq = write(self.thread, self._locate)
            self.name = self.thread.ledger.calls[self.seq]
            if self.name in self.thread.ledger.outcomes:
                return None
            place = self.thread.ledger.between(0, self.seq)[-1].place
        self._vouch(new=place > self.thread.running.loaded)
        asker = self.thread.stream.keyed(self.asker_key)
        if asker and asker[0].event != self.as_asker:
            internals.hide_answers(self.request.runtime.config)
        tool = self.request.tool
        admitted = admit_from_framework(
            self.thread.stream,
            self.seq,
            self.call["args"],
            marks,
            repeatable=any(map(attempts.is_repeatable, [tool, getattr(tool, "coroutine", None)])),
            uncertain=self.guard.uncertain,
            how_to_report=self.guard.how_to_report,
        )
        self.start = time.perf_counter()
        return admitted if isinstance(admitted, Attempt) else None

    def recorded(self) -> Any:
        """The outcome that is in the log, in the form in which the tool gave it."""
        with self.thread.lock:
            self.thread.catch_up()
            ledger = self.thread.ledger
            if self.name in ledger.commands:
                return self.thread.decode(ledger.commands[self.name])
            # Without an outcome, the result in the history came from an unguarded run.
            answers = (e for e in ledger.shown.values() if getattr(e.event, "call", 0) == self.seq)
            entry = ledger.outcomes.get(self.name) or next(answers)
            return messages.fresh(ledger.by_seq[entry.place].value)

    def returned(self, output: Any) -> Any:
        if self.watch.error:  # A retry or an error handler has made a message of it.
            attempts.pass_on_doubt(self.watch.error)
        duration = seconds_since(self.start)
        answer = next(
            (m for m in _tool_messages(output) if m.tool_call_id == self.call["id"]), None
        )

        def record(batch: Batch) -> None:
            if answer is None:
                batch.add(claims.returned(self.seq, self.call["name"], "", duration))
            else:
                answer.id = answer.id or str(uuid.uuid4())
                batch.store(answer, main=True, call=self.seq, duration=duration)
            if output is not answer:
                batch.state("command", {"call": self.seq, "value": batch.encode(output)})

        write(self.thread, record)
        return output

    def raised(self, error: Exception) -> Any:
        stream, name = self.thread.stream, self.call["name"]
        attempts.pass_on_doubt(error)
        if isinstance(error, GraphBubbleUp) or is_invalid_resume(error):
            # The tool has paused for an answer. Allow the call, so that a resume runs it again.
            if stream.append(self.as_asker, key=self.asker_key)[0].event == self.as_asker:
                stream.append(Decision(self.seq, True))
                raise error
            result = ToolResult(error=_ONE_QUESTION, call=self.seq, name=name, error_type="Busy")
            claims.finish(stream, result)
            return self.recorded()
        claims.finish(stream, claims.raised(self.seq, name, error, seconds_since(self.start)))
        if self.guard.raises:
            raise error
        return self.recorded()

    def _vouch(self, new: bool) -> None:
        """Allow a call that was stored as unguarded, if nothing can have run it.

        That is so if it is `new` since this graph began, or names no tool.
        """
        call = self.thread.stream.now().call(self.seq)
        if not (call and call.made and call.doubt == "unguarded"):
            return
        safe = new or self.request.tool is None
        if safe and not (call.held or call.cut_off):
            claims.if_unchanged(self.thread.stream, call, Decision(self.seq, True))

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
