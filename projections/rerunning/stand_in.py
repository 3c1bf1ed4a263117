"""What a rerun does with each model call and each tool that the agent reaches for."""

from collections.abc import Awaitable, Callable
from typing import Any

from kernel.capture import http as handling
from kernel.capture.http import Ending, MadeResponse, ModelCall, Watcher, never_raising
from kernel.capture.requests import is_queued, response_events
from kernel.errors import Diverged, InvalidInput
from kernel.events import Event, Failure
from kernel.formats.payloads import Json, kind_of, obj
from kernel.formats.responses import FUNCTION_CALLS
from kernel.journal.stream import Stream
from kernel.runs.outcomes import Outcome
from kernel.runs.terms import Tool

from . import answering
from .comparing import Mismatch, SentRequest, described, diff
from .expecting import differences
from .progress import Progress
from .reading import RequestReader
from .recording import RecordedCall, RecordedStep
from .scratch_chat import ScratchChat
from .tools import RecordedTools


class StandIn:
    def __init__(self, progress: Progress, scratch: ScratchChat) -> None:
        self._progress, self._scratch = progress, scratch
        self.tools, self._reader = RecordedTools(progress), RequestReader()
        # Whether the agent has set up the kernel's guard, and whether through a framework.
        self._guarded = self._framework = False
        # Anthropic keeps a thread's tools, so only its first request lists them.
        self._thread_tools: dict[str, Json] = {}

    def guarded(self, *, framework: bool) -> None:
        self._guarded, self._framework = True, self._framework or framework

    def claimed(self, stream: Stream, seq: int, tool: Tool | None) -> Outcome | None:
        return self.tools.claimed(stream, seq, tool)

    def tool(self, function: Tool, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
        if recorded := self.tools.marked(function, arguments):
            return recorded[0]
        with self.tools.running(function) as returned:
            returned.append(run())
        return returned[0]

    async def atool(
        self, function: Tool, arguments: dict[str, Any], run: Callable[[], Awaitable[Any]]
    ) -> Any:
        if recorded := self.tools.marked(function, arguments):
            return recorded[0]
        with self.tools.running(function) as returned:
            returned.append(await run())
        return returned[0]

    def model(self, call: ModelCall) -> MadeResponse | Watcher:
        try:
            return self.answer(call)
        except Diverged as error:
            if call.format != "anthropic":
                raise
            # That SDK would take an exception for a lost connection, wait, and try again.
            return answering.refusal(str(error))

    def answer(self, call: ModelCall) -> MadeResponse | Watcher:
        progress = self._progress
        with progress.lock:
            progress.require_going()
            if call.polls:
                return self._polled(call)
            self._scratch.check_settings()
            sent = self._read(call)
            offered = sent.tools
            if "thread" in sent.settings:
                offered = self._thread_tools = self._thread_tools | offered
            step = None if progress.first else self._match(sent, call.format)
            if step is None:
                if names := [n for n, tool in offered.items() if not self._intercepts(n, tool)]:
                    found = Mismatch("unguarded", diff("", ", ".join(names)))
                    progress.differs(*progress.end, found, stop=True)
                return _Live(call.format, progress.events, self._scratch.watch(call))
            for each in step.calls:
                if not self._intercepts_call(each, step, sent):
                    found = Mismatch("unguarded", diff("", described([each.made])))
                    progress.differs(each.session, each.seq, found, stop=True)
            if not step.used:
                step.used = True
                progress.taken.append(step)
                progress.events += [step.event, *(each.made for each in step.calls)]
            made = answering.answer(step, call)
            self._scratch.took(step, call, made)
            return made

    def _polled(self, call: ModelCall) -> MadeResponse | Watcher:
        """A response that was made in the background is recorded as it was when it finished."""
        progress = self._progress
        for step in progress.taken:
            if getattr(step.event, "id", None) == call.polls and not is_queued(step.event):
                return answering.answer(step, call)
        if not progress.first:
            progress.extra(diff("", f"a poll of {call.polls}"))
        return _Live(call.format, progress.events, self._scratch.watch(call))

    def _read(self, call: ModelCall) -> SentRequest:
        try:
            return self._reader.read(call)
        except InvalidInput as error:
            self._progress.extra(diff("", str(error)))
            return SentRequest((), call.body)

    def _match(self, sent: SentRequest, format: str) -> RecordedStep | None:
        """The recorded step that a request repeats. None if the rerun goes on live."""
        progress = self._progress
        unused = [step for step in progress.recording.steps if not step.used]
        heads = {step.chat.id: step for step in reversed(unused)}
        due = [step for step in unused if heads[step.chat.id] is step]
        # Side calls that were made at once may come in any order.
        sides = [s for s in unused if s not in due and s.chat is not progress.recording.chat]
        # The kernel's own loop recorded one failure for all of an SDK's tries.
        again = [s for s in progress.taken[-1:] if type(s.event) is Failure and not s.event.request]
        own_loop = not self._framework and self._scratch.has_own_loop()
        found: dict[RecordedStep, list[Mismatch]] = {}
        for step in (*due, *sides, *again):
            live = () if step.asked else self.tools.may_differ(step.chat.id)
            found[step] = differences(
                step, sent, format, progress.comparer, live, own_loop=own_loop
            )
            if not found[step]:
                return step
        if not due:
            progress.extra(diff("", described(sent.messages[-1:])))
            return None
        step = min(due, key=lambda step: len(found[step]))
        progress.differs(step.chat.id, step.record.seq, found[step][0])
        return None

    def _intercepts(self, name: str, schema: Json) -> bool:
        """Whether a call that the real model may make would be kept from running."""
        if name in self._progress.live_tools:
            return True
        if self._framework and "name" not in schema:
            return False
        steps = self._progress.recording.steps
        claimed = any(call.claimed for step in steps if not step.asked for call in step.calls)
        guarded = self._guarded or (claimed and self._scratch.has_own_loop())
        return guarded or name in handling.tool_names

    def _intercepts_call(self, call: RecordedCall, step: RecordedStep, sent: SentRequest) -> bool:
        name, wire = call.made.name, call.made.wire
        if name in self._progress.live_tools:
            return True
        form = obj(wire.data).get("form") if wire and wire.format == "openai-responses" else None
        if self._framework and form and kind_of(form) not in FUNCTION_CALLS:
            return False  # It runs a shell or a computer by itself, whatever the guard says.
        if name in handling.tool_names:
            return True
        if sent.tools and name not in sent.tools and call.result and call.result.failed:
            return not call.claimed or self._guarded  # The model made the name up.
        if step.asked:
            return self._guarded and call.claimed
        # The kernel's own loop may come to `run_tools` only after the reply.
        return self._guarded or (call.claimed and self._scratch.has_own_loop())


class _Live:
    """Follows a request that is really sent."""

    def __init__(self, format: str, events: list[Event], recorder: Watcher | None) -> None:
        self._format, self._events, self._recorder = format, events, recorder

    def streaming(self, cut: Callable[[], None], so_far: Callable[[], Ending]) -> None:
        if self._recorder:
            self._recorder.streaming(cut, so_far)

    def ended(self, ending: Ending) -> None:
        with never_raising("A model's response"):
            self._events += [e for e in response_events(self._format, ending) if not is_queued(e)]
        if self._recorder:
            self._recorder.ended(ending)
