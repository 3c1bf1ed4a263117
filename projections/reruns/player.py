"""The handler of a rerun: it answers each request and tool, and reports the first difference."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import islice

from msgspec.structs import replace

from kernel.capture import (
    ANSWER,
    Ending,
    MadeResponse,
    MarkedCall,
    ModelCall,
    is_queued,
    last_place,
    never_raising,
    response_events,
    tool_names,
)
from kernel.errors import Diverged, InvalidInput, ToolFailed
from kernel.events import Event, Failure, Reply, ToolCall, ToolResult
from kernel.folds import Place
from kernel.formats import FUNCTION_CALLS, Json, kind_of, obj
from kernel.journal import Stream
from kernel.runs import (
    Outcome,
    Tool,
    current_attempt,
    finish_call,
    result_of_error,
    result_of_value,
)
from kernel.store import dump, unshared

from .compare import Comparer, Comparison, SentRequest, described, diff
from .playback import NOT_RUN, Playback, Scratch, as_response, outcome_of
from .recording import RecordedCall, RecordedStep, Recording, Setup

_SAYINGS = {
    "extra step": "the agent took a step that was not recorded",
    "unused step": "the agent did not take this recorded step",
    "erased": "this step needs an event that was erased",
    "damaged": "this event is damaged",
    "system": "the system prompt differs",
    "user": "a user message differs",
    "reply": "an assistant message differs",
    "tool_call": "a call in the request differs",
    "tool_result": "a tool's result differs",
    "arguments": "a tool was called with other arguments",
    "no result": "this call has no recorded result. Name its tool in live_tools to run it",
    "unguarded": "the model may ask for a tool that would really run. Put @kernel.tool on a "
    "function of that name, run it through rerun.chat, or name it in live_tools",
}
# The `@kernel.tool` that the running code is inside.
_marked: ContextVar[Tool | None] = ContextVar("kernel_marked_tool", default=None)


class Player(Playback):
    """It is both the `Handler` of the HTTP hook and the `StandIn` of the guard.

    `events` is what the new run has done, and `first` its first difference. After that, one that is
    `live` asks the real model. One that `renews` a fixture takes a new prompt or setting for no
    difference: `setups` has each step's stored setup, and the one that it needs.
    """

    def __init__(
        self,
        recording: Recording,
        comparer: Comparer,
        live_tools: Collection[str],
        *,
        live: bool,
        update: bool = False,
    ) -> None:
        super().__init__(recording, comparer, live_tools)
        self.live, self.renews = live, update and not live
        self.scratch = Scratch(self, kept=update and live)
        self.events: list[Event] = []
        self.first: Diverged | None = None
        self.setups: dict[RecordedStep, tuple[Setup, Setup]] = {}
        self._distinct_setups: dict[bytes, Setup] = {}
        # Whether the agent has set up the kernel's guard, and whether through a framework.
        self._guarded = self._framework = False
        # Anthropic keeps a thread's tools, so only its first request lists them.
        self._thread_tools: dict[str, Json] = {}
        # The calls that the guard was let to really run, each with its recorded one.
        self._let_run: list[tuple[Stream, int, RecordedCall]] = []

    # Differences

    @property
    def end(self) -> Place:
        return self.recording.chat.id, self.recording.last

    @property
    def due(self) -> Place:
        """Where to report what was not recorded: at the next step, or at the recording's end."""
        return next((step.place for step in self.unused()), self.end)

    def differs(
        self, place: Place, field: str, diff: str, *, stop: bool = False, saying: str = ""
    ) -> None:
        """Report a difference. It is raised, unless the rerun is live and need not `stop`."""
        session, seq = place
        saying = saying or _SAYINGS.get(field, f'the setting "{field}" differs')
        message = f'Diverged at event {seq} of session "{session}": {saying}.\n{diff}'.rstrip()
        error = Diverged(message, session=session, seq=seq, field=field, diff=diff)
        self.first = self.first or error
        if stop or not self.live:
            self.stop(error)
        self.require_going()

    def left_out(self) -> tuple[Place, str] | None:
        """The first recorded step or call that was not taken, and the diff that shows it."""
        unseen = {*self.live_tools} - tool_names  # A live tool with no mark runs unseen.
        missed = (call for call in self.recording.calls if call.claimed and not call.used)
        unused: list[tuple[Place, list[Event]]]
        unused = [(call.place, [call.made]) for call in missed if call.made.name not in unseen]
        if step := next(self.unused(), None):
            unused.append((step.place, step.events))
        if not unused:
            return None
        # Seqs compare only within a session, so the step's own session comes first.
        session = unused[-1][0][0]
        place, events = min((one for one in unused if one[0][0] == session), key=lambda one: one[0])
        return place, diff(described(events), "")

    def check_settings(self) -> None:
        """Compare the settings that the agent stored with each reply to the recorded ones."""
        for step, old, new in () if self.first else self.scratch.stored_settings():
            for found in self.comparer.settings(old, new):
                if self.renews:
                    stored, wanted = self.setups[step]
                    self._needs(step, stored, replace(wanted, settings=new))
                else:
                    self.differs(step.place, *found)

    def _extra(self, what: str) -> None:
        self.differs(self.due, "extra step", diff("", what))

    def _needs(self, step: RecordedStep, stored: Setup, wanted: Setup) -> None:
        """Steps that have the same setup share one copy of it."""
        stored, wanted = (self._distinct_setups.setdefault(dump(s), s) for s in (stored, wanted))
        self.setups[step] = stored, wanted

    # Model calls

    def model(self, call: ModelCall) -> MadeResponse | None:
        with self.lock:
            self.require_going()
            if made := self._polled(call) if call.polls else self._answer(call):
                return made
            call.response.listeners.append(partial(self._note_live_response, call.format))
            self.scratch.sent(call)
            return None

    def token_count(self) -> Json:
        """A count is not recorded. Most are of the request that comes next, whose tokens are."""
        with self.lock:
            self.require_going()
            steps = *self.unused(), *reversed(self.taken)
        usage = next(filter(None, (getattr(step.event, "usage", None) for step in steps)), None)
        return dict.fromkeys(["input_tokens", "totalTokens"], usage.input if usage else 0)

    def _answer(self, call: ModelCall) -> MadeResponse | None:
        self.scratch.begin_step()
        self.check_settings()
        try:
            sent = self.reader.read(call)
        except InvalidInput as error:
            self._extra(str(error))
            sent = SentRequest((), call.body)
        offered = sent.tools
        if "thread" in sent.settings:
            offered = self._thread_tools = self._thread_tools | offered
        if self.first or not (step := self._match(sent, call.format)):
            if names := [
                name for name, tool in offered.items() if not self._intercepts(name, tool)
            ]:
                self.differs(self.end, "unguarded", diff("", ", ".join(names)), stop=True)
            return None
        for each in step.calls:
            if not self._intercepts_call(each, step, sent):
                self.differs(each.place, "unguarded", diff("", described([each.made])), stop=True)
        self.events += [] if step.used else step.events
        self.scratch.took(step, call, made := self.hand_over(step, call))
        return made

    def _polled(self, call: ModelCall) -> MadeResponse | None:
        """A response that was made in the background is recorded as it was when it finished."""
        for step in self.taken:
            reply = step.event
            if type(reply) is Reply and reply.id == call.polls and not is_queued(reply):
                return as_response(step, reply, call)
        if not self.first:
            self._extra(f"a poll of {call.polls}")
        return None

    def _note_live_response(self, format: str, ending: Ending) -> None:
        with never_raising("A model's response"):
            self.events += [e for e in response_events(format, ending) if not is_queued(e)]

    def _match(self, sent: SentRequest, format: str) -> RecordedStep | None:
        """The recorded step that a request repeats. None if the rerun goes on live."""
        tried: dict[RecordedStep, Comparison] = {}
        for step in (step for step in self._candidates(sent) if step not in tried):
            tried[step] = self._compare(step, sent, format)
            if not tried[step].found:
                break
        else:
            if not (near := [s for s, found in tried.items() if not s.used or found.only_setup]):
                self._extra(described(sent.messages[-1:]))
                return None
            step = min(near, key=lambda step: tried[step].distance())
            if not (self.renews and tried[step].only_setup):
                # What an update cannot take in is found last.
                self.differs(step.place, *tried[step].found[-1 if self.renews else 0])
                return None
        if self.renews:
            self._needs(step, tried[step].stored, tried[step].wanted)
        return step

    def _candidates(self, sent: SentRequest) -> Iterator[RecordedStep]:
        """The steps that a request may repeat, the likeliest first."""
        yield from islice(self.unused(), 1)
        # Concurrent tasks need not come in the recorded order, so a captured step goes by content.
        yield from self.unused_like(sent, self.comparer)
        # Other steps are known too little for that, and are taken in the order of their session.
        heads: dict[str, RecordedStep] = {}
        yield from (s for s in self.unused() if heads.setdefault(s.chat.id, s) is s)
        # The kernel's own loop recorded one failure for all of an SDK's tries.
        yield from (s for s in self.taken[-1:] if type(s.event) is Failure and not s.asked)

    def _compare(self, step: RecordedStep, sent: SentRequest, format: str) -> Comparison:
        own_loop = not self._framework and self.scratch.has_own_loop()
        live = () if step.asked else self._may_differ(step.chat.id)
        compared = self.comparer.request(step, sent, format, live, whole=own_loop)
        new_prompt = compared.wanted.prompts != (step.setup or compared.stored).prompts
        may_refit = self.renews and new_prompt and not (compared.only_setup or step.asked)
        if may_refit and self.comparer.is_refitted(step, sent, format, self.scratch.chat):
            step.window = self.comparer.digest(sent)
            return self.comparer.request(step, sent, format, live, whole=own_loop)
        return compared

    def _intercepts(self, name: str, schema: Json) -> bool:
        """Whether a call that the real model may make would be kept from running."""
        if name in self.live_tools or ANSWER.fullmatch(name):
            return True
        if self._framework and "name" not in schema:
            return False
        had_guard = any(c.guarded for s in self.recording.steps if not s.asked for c in s.calls)
        return self._guarded or name in tool_names or (had_guard and self.scratch.has_own_loop())

    def _intercepts_call(self, call: RecordedCall, step: RecordedStep, sent: SentRequest) -> bool:
        """The same for a recorded call."""
        name, wire = call.made.name, call.made.wire
        if name in self.live_tools:
            return True
        form = obj(wire.data).get("form") if wire and wire.format == "openai-responses" else None
        if self._framework and form and kind_of(form) not in FUNCTION_CALLS:
            return False  # It runs a shell or a computer by itself, whatever the guard says.
        if name in tool_names or (step.asked and ANSWER.fullmatch(name) and not call.guarded):
            return True
        if call.is_made_up(sent.tools):
            return self._guarded or not call.guarded
        if step.asked:
            return self._guarded and call.guarded
        # The kernel's own loop may come to `run_tools` only after the reply.
        return self._guarded or (call.guarded and self.scratch.has_own_loop())

    # Tools

    def guarded(self, *, framework: bool) -> None:
        self._guarded, self._framework = True, self._framework or framework

    def answers(self, name: str) -> bool:
        return name not in self.live_tools

    def claimed(self, stream: Stream, seq: int, tool: Tool | None) -> Outcome | None:
        """Record the outcome of a call that the guard has claimed. None if its tool is to run."""
        if tool and tool is _marked.get():
            return None  # It has been answered as a marked tool. The guard only writes that down.
        made = (record := stream.record(seq)) and record.event
        assert isinstance(made, ToolCall)
        call = self._take(made, exact=True)
        if made.name in self.live_tools:
            self._let_run.append((stream, seq, call))
            return None
        result = call.result or NOT_RUN
        id = made.id if result.id else None
        answered = replace(result, call=seq, id=id, late=False, origin=None, repeats=None)
        if call.wrote:
            stream.append(*call.wrote)
        outcome = replace(outcome_of(call, tool), record=unshared(finish_call(stream, answered)))
        if outcome.error and tool is None and call.fatal:
            raise outcome.error  # A framework would show the model an error that had ended the run.
        return outcome

    @contextmanager
    def tool(self, call: MarkedCall) -> Iterator[None]:
        if call.is_claimed:  # The guard lets only a live tool through.
            yield
            return
        self.scratch.begin_step()
        recorded, is_live = self._take(call.made, exact=False), call.name in self.live_tools
        call.recorded = None if is_live else outcome_of(recorded, call.function)
        call.find = self.scratch.recorder.attempt if self.scratch.recorder else None
        token = _marked.set(call.function)
        try:
            yield
            self.events += [result_of_value(0, call.name, call.value, None)] if is_live else []
        except Exception as error:
            self.events += [result_of_error(0, call.name, error, None)] if is_live else []
            raise
        finally:
            _marked.reset(token)

    def is_inside_live_tool(self) -> bool:
        """Whether the running code is inside a live tool that is marked or guarded."""
        marked, attempt = _marked.get(), current_attempt.get()
        names = marked and marked.__name__, attempt and attempt.name
        return any(name in self.live_tools for name in names)

    def live_results(self) -> Iterator[tuple[RecordedCall, ToolResult]]:
        """The new results of the calls that the guard really ran."""
        for stream, seq, call in self._let_run:
            results = (r.event for r in stream.read(seq) if isinstance(r.event, ToolResult))
            if result := next((result for result in results if result.call == seq), None):
                yield call, result

    def _may_differ(self, session: str) -> set[int]:
        """The seqs of the calls to live tools, less those that ended in the same error again."""
        live = (call for call in self.recording.calls if call.made.name in self.live_tools)
        same = [c for c, new in self.live_results() if c.result and c.result.error == new.error]
        return {call.seq for call in live if call.session == session and call not in same}

    def _take(self, made: ToolCall, *, exact: bool) -> RecordedCall:
        """The recorded call that this one repeats, or one with no result if there is none."""
        with self.lock:
            self.require_going()
            is_live, due = made.name in self.live_tools, self._due(made.name)
            call = self.comparer.same_call(made, [c for c in due if not c.used], exact=exact)
            if call is None and self.first:
                named = sorted(self.recording.calls_to(made.name), key=lambda c: c.used)
                call = self.comparer.same_call(made, named, exact=exact)
            elif call is None and not (is_live and self.is_inside_live_tool()):
                self._report_call(made, due, exact=exact)
            if made.direct and (call.made.direct if call else exact):
                self.events.append(made)
            if call:
                call.used = True
                if not (call.result or is_live):
                    self.differs(call.place, "no result", diff(described([call.made]), ""))
            self.events += [] if is_live else [(call and call.result) or NOT_RUN]
            return call or RecordedCall(*self.end, made)

    def _due(self, name: str) -> list[RecordedCall]:
        """The calls that the model has asked for, the latest reply's first; then the program's.

        Concurrent agents may make equal calls with different results, so a task's own come first.
        """
        own = last_place.get(())
        steps = self.taken[::-1]
        steps.sort(key=lambda step: step.place not in own)
        asked = [c for step in steps for c in (*step.early, *step.calls) if c.made.name == name]
        return asked + [call for call in self.recording.calls_to(name) if call.made.direct]

    def _report_call(self, made: ToolCall, due: list[RecordedCall], *, exact: bool) -> None:
        again = self.comparer.same_call(made, due[:1], exact=exact)
        if again and not again.made.direct and again.result and again.result.error is not None:
            # A capture, too, tells a program that tries again that the call has ended.
            raise ToolFailed(again.result.error, session=again.session, seq=again.seq)
        if call := next((call for call in due if not call.used), None):
            self.differs(call.place, "arguments", diff(described([call.made]), described([made])))
        else:
            self._extra(described([made]))
