"""The handler of a rerun: it finds the recorded step that a request repeats, and answers it."""

import json
import re
import sys
from collections.abc import Awaitable, Callable, Iterator
from functools import cached_property
from typing import Any

from kernel.capture import http
from kernel.capture.http import Ending, MadeResponse, ModelCall, Watcher, never_raising
from kernel.capture.recorder import ANSWER
from kernel.capture.requests import is_queued, response_events
from kernel.errors import InvalidInput
from kernel.events import Event, Failure, Reply
from kernel.formats.payloads import Json, kind_of, obj
from kernel.formats.playback import EVENT_STREAM, JSON, body, response
from kernel.formats.wire import FUNCTION_CALLS
from kernel.journal.stream import Stream
from kernel.runs import guard
from kernel.runs.outcomes import Outcome
from kernel.runs.terms import Tool

from .compare import Comparer, Comparison, Mismatch, RequestReader, SentRequest, described, diff
from .progress import Progress
from .recording import RecordedCall, RecordedStep
from .scratch import Scratch
from .tools import RecordedTools, message_of

# The ends of the paths at which the providers count a request's tokens.
COUNTS_TOKENS = re.compile(
    r"(?:/count_tokens|/count-tokens:rawPredict|:countTokens|/input_tokens)$"
)
_NO_RETRY, _RETRY_AT_ONCE = {"x-should-retry": "false"}, {"retry-after-ms": "1"}


class Player:
    """It is both the `Handler` of the HTTP hook and the `StandIn` of the guard."""

    def __init__(self, progress: Progress, scratch: Scratch) -> None:
        self.progress, self._scratch, self.tools = progress, scratch, RecordedTools(progress)
        self._reader = RequestReader()
        # Whether the agent has set up the kernel's guard, and whether through a framework.
        self._guarded = self._framework = False
        # Anthropic keeps a thread's tools, so only its first request lists them.
        self._thread_tools: dict[str, Json] = {}

    def guarded(self, *, framework: bool) -> None:
        self._guarded, self._framework = True, self._framework or framework

    def answers(self, name: str) -> bool:
        return name not in self.progress.live_tools

    def claimed(self, stream: Stream, seq: int, tool: Tool | None) -> Outcome | None:
        return self.tools.claimed(stream, seq, tool)

    def tool(self, function: Tool, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
        if _was_let_through(function):
            return run()
        self._scratch.begin_step()
        with self.tools.marked(function, arguments) as ended:
            give, recorder = ended[0].give if ended else run, self._scratch.recorder
            value = recorder.tool(function, arguments, give) if recorder else give()
            ended.append(Outcome(None, value))
        return value

    async def atool(
        self, function: Tool, arguments: dict[str, Any], run: Callable[[], Awaitable[Any]]
    ) -> Any:
        async def give() -> Any:
            return ended[0].give() if ended else await run()

        if _was_let_through(function):
            return await run()
        self._scratch.begin_step()
        with self.tools.marked(function, arguments) as ended:
            recorder = self._scratch.recorder
            value = await (recorder.atool(function, arguments, give) if recorder else give())
            ended.append(Outcome(None, value))
        return value

    def model(self, call: ModelCall) -> MadeResponse | Watcher:
        progress = self.progress
        with progress.lock:
            progress.require_going()
            if call.polls:
                return self._polled(call)
            self._scratch.begin_step()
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
            self._scratch.took(step, call, made := self.hand_over(step, call))
            return made

    def hand_over(self, step: RecordedStep, call: ModelCall) -> MadeResponse:
        http.last_place.get([]).append(step.place)
        if isinstance(step.event, Failure):
            return _failure(step.event, retried=self._was_retried(step))
        return _reply(step, step.event, call)

    def token_count(self) -> Json:
        """A count is not recorded. Most are of the request that comes next, whose tokens are."""
        with self.progress.lock:
            self.progress.require_going()
            steps = *self.progress.unused(), *reversed(self.progress.taken)
        usage = next(filter(None, (getattr(step.event, "usage", None) for step in steps)), None)
        return dict.fromkeys(["input_tokens", "totalTokens"], usage.input if usage else 0)

    def _polled(self, call: ModelCall) -> MadeResponse | Watcher:
        """A response that was made in the background is recorded as it was when it finished."""
        progress = self.progress
        for step in progress.taken:
            if (
                type(reply := step.event) is Reply
                and reply.id == call.polls
                and not is_queued(reply)
            ):
                return _reply(step, reply, call)
        if not progress.first:
            progress.extra(diff("", f"a poll of {call.polls}"))
        return _Live(call.format, progress.events, self._scratch.watch(call))

    def _read(self, call: ModelCall) -> SentRequest:
        try:
            return self._reader.read(call)
        except InvalidInput as error:
            self.progress.extra(diff("", str(error)))
            return SentRequest((), call.body)

    def _match(self, sent: SentRequest, format: str) -> RecordedStep | None:
        """The recorded step that a request repeats. None if the rerun goes on live."""
        progress, tried = self.progress, dict[RecordedStep, Comparison]()
        for step in self._candidates(sent):
            if step not in tried:
                tried[step] = self._compare(step, sent, format)
                if not tried[step].found:
                    break
        else:
            near = [s for s, found in tried.items() if not s.used or found.only_setup]
            if not near:
                progress.extra(diff("", described(sent.messages[-1:])))
                return None
            step = min(near, key=lambda step: tried[step].distance())
            if not (progress.renews and tried[step].only_setup):
                # What an update cannot take in comes last.
                progress.differs(*step.place, tried[step].found[-1 if progress.renews else 0])
                return None
        if progress.renews:
            progress.needs(step, tried[step].stored, tried[step].wanted)
        return step

    def _compare(self, step: RecordedStep, sent: SentRequest, format: str) -> Comparison:
        comparer = self.progress.comparer
        own_loop = not self._framework and self._scratch.has_own_loop()
        live = () if step.asked else self.tools.may_differ(step.chat.id)
        compared = comparer.request(step, sent, format, live, own_loop)
        new_prompt = compared.wanted.prompts != (step.setup or compared.stored).prompts
        may_refit = self.progress.renews and new_prompt and not (compared.only_setup or step.asked)
        if may_refit and comparer.is_refitted(step, sent, format, self._scratch.chat):
            step.window = comparer.digest(sent)
            return comparer.request(step, sent, format, live, own_loop)
        return compared

    def _candidates(self, sent: SentRequest) -> Iterator[RecordedStep]:
        """The steps that a request may repeat, the likeliest first."""
        progress = self.progress
        if first := next(progress.unused(), None):
            yield first
        # Concurrent tasks need not come in the recorded order, so a captured step goes by content.
        alike = self._by_outline.get(progress.comparer.outline(sent), [])
        yield from (step for step in alike if not step.used)
        # Other steps are known too little for that, and are taken in the order of their session.
        heads: dict[str, RecordedStep] = {}
        yield from (s for s in progress.unused() if heads.setdefault(s.chat.id, s) is s)
        # The kernel's own loop recorded one failure for all of an SDK's tries.
        yield from (s for s in progress.taken[-1:] if type(s.event) is Failure and not s.asked)

    @cached_property
    def _by_outline(self) -> dict[int, list[RecordedStep]]:
        return self.by_outline(self.progress.comparer)

    def by_outline(self, comparer: Comparer) -> dict[int, list[RecordedStep]]:
        found: dict[int, list[RecordedStep]] = {}
        for step in self.progress.unused():
            if step.asked:
                outline = comparer.outline(SentRequest.of_capture(step.asked))
                found.setdefault(outline, []).append(step)
        return found

    def _was_retried(self, step: RecordedStep) -> bool:
        """Whether the same request was sent again. The headers that decided that are not stored."""
        if not step.asked:
            return False
        comparer, sent = self.progress.comparer, SentRequest.of_capture(step.asked)
        later = (s for s in self._by_outline.get(comparer.outline(sent), []) if not s.used)
        compared = (comparer.request(other, sent, "", (), True) for other in later)
        return any(each.only_setup and each.stored.settings == sent.settings for each in compared)

    def _intercepts(self, name: str, schema: Json) -> bool:
        """Whether a call that the real model may make would be kept from running."""
        if name in self.progress.live_tools or ANSWER.fullmatch(name):
            return True
        if self._framework and "name" not in schema:
            return False
        steps = self.progress.recording.steps
        claimed = any(c.claimed or c.spared for s in steps if not s.asked for c in s.calls)
        guarded = self._guarded or (claimed and self._scratch.has_own_loop())
        return guarded or name in http.tool_names

    def _intercepts_call(self, call: RecordedCall, step: RecordedStep, sent: SentRequest) -> bool:
        name, wire, was_guarded = call.made.name, call.made.wire, call.claimed or call.spared
        if name in self.progress.live_tools:
            return True
        form = obj(wire.data).get("form") if wire and wire.format == "openai-responses" else None
        if self._framework and form and kind_of(form) not in FUNCTION_CALLS:
            return False  # It runs a shell or a computer by itself, whatever the guard says.
        if name in http.tool_names or (step.asked and ANSWER.fullmatch(name) and not was_guarded):
            return True
        if sent.tools and name not in sent.tools and call.result and call.result.failed:
            return not was_guarded or self._guarded  # The model made the name up.
        if step.asked:
            return self._guarded and was_guarded
        # The kernel's own loop may come to `run_tools` only after the reply.
        return self._guarded or (was_guarded and self._scratch.has_own_loop())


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


def _was_let_through(function: Tool) -> bool:
    """Whether the guard has claimed this very tool, which it does only for a live one."""
    running = guard.current.get()
    return running is not None and running.name == function.__name__


def _reply(step: RecordedStep, reply: Reply, call: ModelCall) -> MadeResponse:
    calls = [(each.seq, each.made) for each in step.calls]
    whole = response(call.format, step.record.seq, reply, calls)
    error = _lost_connection(step.broke) if step.broke else None
    if error and not call.streamed:
        raise error
    request = call.body if call.streamed else None
    content, kind = body(call.format, call.path, whole, request, ends=not error)
    return MadeResponse(content, content_type=kind, error=error)


def _refusal(message: str, status: int) -> MadeResponse:
    """An error that no SDK tries again."""
    error = {"type": "error", "error": {"code": status, "message": message}}
    return MadeResponse(json.dumps(error).encode(), status, headers=_NO_RETRY)


def _failure(failure: Failure, *, retried: bool) -> MadeResponse:
    """Raises the HTTP client's error if the recorded call brought no response."""
    if failure.status is None:
        raise _lost_connection(failure)
    if failure.traceback is None:
        return _refusal(failure.error, failure.status)
    streamed = failure.traceback.lstrip().startswith(("data:", "event:"))
    kind = EVENT_STREAM if streamed else JSON
    headers = _RETRY_AT_ONCE if retried else _NO_RETRY
    if found := re.search(r'"request_id": ?"([\w-]+)"', failure.traceback, re.ASCII):
        headers = {**headers, "request-id": found[1]}
    return MadeResponse(failure.traceback.encode(), failure.status, kind, headers)


def _lost_connection(failure: Failure) -> Exception:
    """An error of both httpx2 and httpx, since an SDK catches only those of the one it knows."""
    name, bases = failure.error_type or "", list[type[Exception]]()
    for client in filter(None, map(sys.modules.get, ("httpx2", "httpx"))):
        named = getattr(client, name, None)
        if not (isinstance(named, type) and issubclass(named, client.TransportError)):
            named = client.ReadTimeout if "Timeout" in name else client.ConnectError
        bases += [] if named in bases else [named]
    kinds = tuple(bases) or (ConnectionError,)
    error: Exception = type(kinds[0].__name__, kinds, {})(message_of(failure))
    return error
