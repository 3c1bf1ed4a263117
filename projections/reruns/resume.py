"""Resuming: a capture that died is played back, and then goes on live in the real sessions."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from difflib import SequenceMatcher

from kernel.capture import (
    ANSWER,
    Captured,
    MadeResponse,
    MarkedCall,
    ModelCall,
    Recorder,
    adapters,
    last_place,
    tool_names,
)
from kernel.errors import InvalidInput, KernelError, UncertainCall
from kernel.events import CallRef, Reply, ToolCall, ToolStarted, UserTurn
from kernel.folds import comparable, pending, uncertain_error
from kernel.formats import obj
from kernel.inputs import UNOWNED
from kernel.journal import Stream, root_of
from kernel.log import stream_of
from kernel.redaction import stands_for_a_secret
from kernel.runs import Terms, current_attempt, effect_at, is_repeatable

from ..wording import counted
from .compare import Comparer, SentRequest, described, request_of
from .playback import Playback, outcome_of
from .recording import RecordedCall, RecordedStep, Recording

# Times, dates and random ids. A request that differs only in these is still the same step.
_VOLATILE = (
    r"\d{4}-\d\d-\d\d|\d\d?:\d\d(?::\d\d)?(?:\.\d+)?|\b1\d{9}\.\d+",
    r"(?i)\b[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}\b",
)
_ALIKE = 0.6


class Resumer(Playback):
    """Each request is answered from the log if it is there, and is the `recorder`'s if not.

    `sessions` gives the seq at which the dead capture found each. If nobody asked for it to be
    resumed, and the program turns out not to start over, it is `declined`.
    """

    def __init__(
        self,
        recording: Recording,
        sessions: Mapping[str, int],
        recorder: Recorder,
        live_tools: Collection[str],
        declined: Callable[[], None] | None,
    ) -> None:
        recording.steps += recording.unanswered
        super().__init__(recording, Comparer(()), live_tools)
        self._recorder, self._journal, self._declined = recorder, recorder.journal, declined
        self._sessions, self._loosely = dict(sessions), Comparer(_VOLATILE)
        self._is_first, self._is_reported, self._results = True, False, 0
        # By session: its steps, and the one that was last handed over, until it has turned live.
        self._steps: dict[str, list[RecordedStep]] = {}
        self._last: dict[str, RecordedStep] = {}
        for step in recording.steps:
            self._steps.setdefault(step.chat.id, []).append(step)
        self._direct = [call for call in recording.calls if call.made.direct]
        # The calls that have run, or may have, and that the program has yet to come back to.
        self._ahead = [*self._undone(), *(call for call in recording.calls if call.guarded)]

    def report(self) -> None:
        if not (self._is_reported or self.stopped):
            self._is_reported = True
            model, tools = (
                counted(len(self.taken), "model call"),
                counted(self._results, "tool result"),
            )
            print(f"Resumed: {model} and {tools} came from the log.", file=sys.stderr)

    def model(self, call: ModelCall) -> MadeResponse | None:
        with self.lock:
            self.require_going()
            is_own = not (call.polls or current_attempt.get() or any(a() for a in adapters))
            if is_own and (made := self._from_the_log(call)):
                return made
            if not any(self.unused()):
                self.report()
        self._recorder.model(call)
        with self.lock:
            for session in last_place.get(()):
                self._last.pop(str(session), None)
        return None

    @contextmanager
    def tool(self, call: MarkedCall) -> Iterator[None]:
        call.find = self._attempt
        try:
            yield
        except UncertainCall as error:
            if call.recorded:
                raise
            self.stop(error)

    def _from_the_log(self, call: ModelCall) -> MadeResponse | None:
        """The recorded answer. With none, the call is pointed at the session that it goes on in."""
        if not (self._is_first or any(self.unused())):
            return None
        try:
            sent = self.reader.read(call)
        except InvalidInput:
            return None
        is_first, self._is_first = self._is_first, False
        alike = self.unused_like(sent, self.comparer)
        same = _last_try(step for step in alike if not self.comparer.request(step, sent).found)
        if not (step := same or self._step_like(sent, is_first=is_first)):
            if is_first and self._declined:
                self._decline(self._declined)
            return None
        self._reach(step)
        # A failure is given again only if the program went on from it.
        if same and any(map(_is_whole, self._from(step))):
            self._require_marked(step)
            self._last[step.chat.id] = step
            return self.hand_over(step, call)
        self._go_back_to(step, sent)
        call.session = None if self._recorder.root else self._root_of(step.chat.id)
        return None

    def _step_like(self, sent: SentRequest, *, is_first: bool) -> RecordedStep | None:
        """The step that a request takes the place of, though it differs from it."""
        for step in self.unused_like(sent, self._loosely):
            was = request_of(step)
            old, new = ((one.prompt or "").split() for one in (was, sent))
            same_agent = SequenceMatcher(None, old, new).quick_ratio() > _ALIKE
            if same_agent and self._loosely.digest(was) == self._loosely.digest(sent):
                return step
        # It answers the calls that were just handed over, but words a result in another way.
        ids = {event.id for event in sent.messages if type(event) is ToolCall} - {None}
        if sent.messages and type(sent.messages[-1]) is not UserTurn:
            for last in self._last.values():
                if any(call.made.id in ids for call in last.calls):
                    return next(iter(self._from(last)[1:]), None)
        # The user has asked to resume, and there is just one conversation that this can be.
        is_only = sum(not id.startswith(UNOWNED) for id in self._sessions) == 1
        return next(self.unused(), None) if is_first and is_only and not self._declined else None

    def _from(self, step: RecordedStep) -> list[RecordedStep]:
        """This step and the later ones of its session."""
        steps = self._steps[step.chat.id]
        return steps[steps.index(step) :]

    def _reach(self, step: RecordedStep) -> None:
        """A program that keeps its own state does not take the steps before this one again."""
        id, steps = step.chat.id, self._steps[step.chat.id]
        if (root := self._root_of(id)) not in self._recorder.written:
            self._recorder.go_on_with(root, [s for s in self._steps if s.startswith(f"{root}/")])
        skipped = [each for each in steps[: steps.index(step)] if not each.used]
        for each in skipped:
            each.used = True
        if any(map(_is_whole, skipped)):
            for call in self.recording.calls:
                call.used |= call.session == id and call.seq < _asked_at(step)

    def _go_back_to(self, step: RecordedStep, sent: SentRequest) -> None:
        """Undo the steps from this one on, since the model may now take others."""
        stream, lost = stream_of(step.chat), self._from(step)
        for each in lost:
            self._require_marked(each)
            each.used = True
        back = next((each.record.seq for each in lost if _is_whole(each)), 0)
        state, was = stream.at(_asked_at(step)).state, request_of(step) if step.asked else sent
        is_reworded = described(was.messages[-1:]) != described(sent.messages[-1:])
        if is_reworded and state.spoken == state.turn > 0:
            back = state.turn
        if back:
            stream.transact(lambda view: [view.undo_of(back, view.seq)])
            self._direct = [c for c in self._direct if c.session != stream.id or c.seq < back]

    def _decline(self, declined: Callable[[], None]) -> None:
        for step in self.recording.steps:
            step.used = True
        self._direct, self._ahead, self._is_reported = [], [], True
        declined()

    def _require_marked(self, step: RecordedStep) -> None:
        """Stop unless each tool that the step leads to is kept from running again."""
        offered = SentRequest((), step.asked.settings).tools if step.asked else {}
        ran = (call for call in self._direct if call.claimed and not call.used)
        for call in (*step.calls, *ran):
            if (name := call.made.name) in self.live_tools:
                continue
            if name in tool_names:
                open_call = not call.result and self._stream(call).now().call(call.seq)
                if open_call and open_call.doubt == "unguarded":
                    self.stop(uncertain_error(call.session, pending([open_call])))
            elif call.claimed or not (call.is_made_up(offered) or ANSWER.fullmatch(name)):
                message = (
                    f'{name} (event {call.seq} of session "{call.session}") may have run, and '
                    f"going on would run it again. Pass --tool {name} to prevent that, "
                    f"--live-tool {name} if it is harmless, or --fresh to start over."
                )
                self.stop(KernelError(message))

    def _attempt(self, marked: MarkedCall) -> Captured | None:
        """The guard's attempt at a marked tool, unless the log has its outcome."""
        made, claims, is_inside = marked.made, self._recorder.claims, current_attempt.get()
        with self.lock:
            self.require_going()
            if call := None if is_inside else self._recorded(made):
                was_used, call.used = call.used, True
                if call.result:
                    self._results += not was_used
                    marked.recorded = outcome_of(call, marked.function)
                    return None
                if stands_for_a_secret(made.arguments):
                    self.stop(KernelError(f"A secret for {made.name} is masked. Pass --fresh."))
                claims.take(stream := self._stream(call), call.seq, made)
                return claims.attempt_at(stream, call.seq, marked.function)
        attempt = self._recorder.attempt(marked)
        if not (is_inside or is_repeatable(marked.function)):
            with self.lock:
                self._hold_against_those_ahead(attempt, marked)
        return attempt

    def _recorded(self, made: ToolCall) -> RecordedCall | None:
        """A call of a reply that has just been handed over, or one of the program's own."""
        own, same_call = last_place.get(()), self.comparer.same_call
        steps = sorted(self._last.values(), key=lambda step: step.place not in own)
        asked = [call for step in steps for call in step.calls if call.made.name == made.name]
        due = [c for c in (*asked, *self._direct) if c.made.name == made.name and not c.used]
        due.sort(key=lambda call: not call.guarded)
        # A named capture also ties a call to the model's if the program has changed its arguments.
        changed = (call for call in asked if not call.used and self._recorder.root)
        return same_call(made, due) or same_call(made, asked) or next(changed, None)

    def _hold_against_those_ahead(self, attempt: Captured | None, marked: MarkedCall) -> None:
        """A live call must not repeat one from a step that the program has not taken again."""
        made, identity = marked.made, Terms(marked.function).identity

        def is_equal(call: RecordedCall) -> bool:
            if not identity:
                return self.comparer.same_call(made, [call]) is not None
            was, now = (comparable(obj(one.arguments)) for one in (call.made, made))
            return all(was.get(name) == now.get(name) for name in identity)

        home = attempt and self._root_of(attempt.stream.id)
        named = (call for call in self._ahead if call.made.name == made.name and not call.used)
        for call in sorted(filter(is_equal, named), key=lambda c: self._root_of(c.session) != home):
            effect = effect_at(self._journal, CallRef(*call.place))
            if not (effect and effect.state in ("succeeded", "uncertain")):
                continue
            if attempt and home == self._root_of(call.session):
                call.used, attempt.repeats = True, effect.ref
                self._results += 1
            elif not home or home.startswith(UNOWNED) or home not in self._sessions:
                message = (
                    f"The program has not repeated its requests, and now calls {made.name} as "
                    f'it did at event {call.seq} of session "{call.session}". To run that '
                    "again, pass --fresh."
                )
                self.stop(KernelError(message))
            return

    def _undone(self) -> Iterator[RecordedCall]:
        """The calls that ran in steps which an earlier resumption undid, and were not repeated."""
        calls = self.recording.calls
        repeats = (call.result.repeats for call in calls if call.result and call.result.repeats)
        known = {call.place for call in calls} | {(ref.session, ref.seq) for ref in repeats}
        for id, after in self._sessions.items():
            stream = Stream(self._journal, id)
            started = (r.event.call for r in stream.read(after) if type(r.event) is ToolStarted)
            for seq in dict.fromkeys(seq for seq in started if (id, seq) not in known):
                made = (record := stream.record(seq)) and record.event
                if isinstance(made, ToolCall) and made.parent is None:
                    yield RecordedCall(id, seq, made)

    def _stream(self, call: RecordedCall) -> Stream:
        return Stream(self._journal, call.session)

    def _root_of(self, session: str) -> str:
        return session if session in self._sessions else root_of(self._journal, session)


def _is_whole(step: RecordedStep) -> bool:
    return isinstance(step.event, Reply) and step.event.stop != "interrupted"


def _asked_at(step: RecordedStep) -> int:
    return step.event.request or step.record.seq


def _last_try(steps: Iterator[RecordedStep]) -> RecordedStep | None:
    """Of equal requests the first, less the tries at it that failed. Those need no repeating."""
    found = next(steps, None)
    while found and not _is_whole(found):
        if not (again := next((s for s in steps if s.chat is found.chat), None)):
            break
        found = again
    return found
