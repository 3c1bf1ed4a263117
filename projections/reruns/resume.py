"""Resuming: a rerun of a capture that died, which turns live and writes to the real sessions."""

from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any, NoReturn

from kernel.capture import http
from kernel.capture.http import MadeResponse, ModelCall, Watcher
from kernel.capture.recorder import ANSWER, Recorder
from kernel.capture.tools import Captured
from kernel.errors import InvalidInput, KernelError, UncertainCall
from kernel.events import CallRef, Reply, ToolCall, ToolStarted, UserTurn
from kernel.folds.calls import pending, uncertain_error
from kernel.folds.effects import comparable
from kernel.formats.payloads import obj
from kernel.journal.family import root_of
from kernel.journal.stream import Stream
from kernel.log import journal_of, stream_of
from kernel.polling import to_its_end
from kernel.redaction.masking import stands_for_a_secret
from kernel.runs import guard
from kernel.runs.equal_calls import effect_at
from kernel.runs.outcomes import Outcome
from kernel.runs.terms import Terms, Tool, is_repeatable
from kernel.values import plain

from ..wording import counted
from .compare import Comparer, SentRequest, described
from .launches import is_unowned
from .player import Player
from .progress import Progress
from .recording import RecordedCall, RecordedStep, Recording
from .scratch import Scratch
from .tools import outcome_of

# Times, dates and random ids. A request that differs only in these is still the same step.
_VOLATILE = (
    r"\d{4}-\d\d-\d\d|\d\d?:\d\d(?::\d\d)?(?:\.\d+)?|\b1\d{9}\.\d+",
    r"(?i)\b[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}\b",
)
_ALIKE = 0.6


class Resumer(Player):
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
        say: Callable[[str], None],
        declined: Callable[[], None] | None,
    ) -> None:
        recording.steps += recording.unanswered
        progress = Progress(recording, Comparer(()), live_tools, live=True, renews=False)
        super().__init__(progress, Scratch(progress, kept=False))
        self.stopped: KernelError | None = None
        self._recorder, self._say, self._declined = recorder, say, declined
        self._journal, self._sessions = journal_of(recording.chat.log), dict(sessions)
        self._loosely, self._is_first = Comparer(_VOLATILE), True
        self._results, self._is_reported = 0, False
        # By session: its steps, and the one that was last handed over, until it has turned live.
        self._steps: dict[str, list[RecordedStep]] = {}
        self._last: dict[str, RecordedStep] = {}
        for step in recording.steps:
            self._steps.setdefault(step.chat.id, []).append(step)
        self._direct = [call for call in recording.calls if call.made.direct]
        # The calls that have run, or may have, and that the program has yet to come back to.
        self._ahead = [*self._undone(), *(c for c in recording.calls if c.claimed or c.spared)]

    def report(self) -> None:
        if not (self._is_reported or self.stopped):
            self._is_reported, replies = True, len(self.progress.taken)
            model, tools = counted(replies, "model call"), counted(self._results, "tool result")
            self._say(f"Resumed: {model} and {tools} came from the log.")

    def model(self, call: ModelCall) -> MadeResponse | Watcher | None:  # type: ignore[override]
        with self.progress.lock:
            self._require_going()
            is_own = not (call.polls or guard.current.get() or any(a() for a in http.adapters))
            if is_own and (made := self._from_the_log(call)):
                return made
            if not any(self.progress.unused()):
                self.report()
        if watch := self._recorder.model(call):
            with self.progress.lock:
                self._last.pop(watch.stream.id, None)
        return watch

    def tool(self, function: Tool, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
        if isinstance(found := self._attempt(function, arguments), Outcome):
            return found.give()
        with self._stopping_at_doubt():
            return found.run(run).give() if found else run()

    async def atool(
        self, function: Tool, arguments: dict[str, Any], run: Callable[[], Awaitable[Any]]
    ) -> Any:
        async def tool() -> Any:
            return await run()

        if isinstance(found := await to_its_end(self._attempt, function, arguments), Outcome):
            return found.give()
        with self._stopping_at_doubt():
            return (await found.arun(tool)).give() if found else await run()

    def _from_the_log(self, call: ModelCall) -> MadeResponse | None:
        """The recorded answer. With none, the call is pointed at the session that it goes on in."""
        if not (self._is_first or any(self.progress.unused())):
            return None
        try:
            sent = self._reader.read(call)
        except InvalidInput:
            return None
        is_first, self._is_first = self._is_first, False
        alike = self._by_outline.get(self.progress.comparer.outline(sent), [])
        same = (s for s in alike if not (s.used or self._compare(s, sent, call.format).found))
        if step := _last_try(same):
            self._reach(step)
            if _is_whole(step) or any(map(_is_whole, self._after(step))):
                self._require_marked(step)
                step.used, self._last[step.chat.id] = True, step
                self.progress.taken.append(step)
                return self.hand_over(step, call)
        elif not (step := self._step_like(sent, is_first=is_first)):
            if is_first and self._declined:
                self._decline(self._declined)
            return None
        self._reach(step)
        self._go_back_to(step, sent)
        call.session = None if self._recorder.is_named else self._root_of(step.chat.id)
        return None

    def _step_like(self, sent: SentRequest, *, is_first: bool) -> RecordedStep | None:
        """The step that a request takes the place of, though it differs from it."""
        for step in self._by_loose_outline.get(self._loosely.outline(sent), []):
            if not step.used and step.asked:
                was = SentRequest.of_capture(step.asked)
                old, new = ((one.prompt or "").split() for one in (was, sent))
                same_agent = SequenceMatcher(None, old, new).quick_ratio() > _ALIKE
                if same_agent and self._loosely.digest(was) == self._loosely.digest(sent):
                    return step
        # It answers the calls that were just handed over, but words a result in another way.
        ids = {event.id for event in sent.messages if type(event) is ToolCall} - {None}
        if sent.messages and type(sent.messages[-1]) is not UserTurn:
            for last in self._last.values():
                if any(call.made.id in ids for call in last.calls):
                    return next(iter(self._after(last)), None)
        is_only = sum(not is_unowned(id) for id in self._sessions) == 1
        is_said_to_be = is_first and is_only and not self._declined
        return next(self.progress.unused(), None) if is_said_to_be else None

    @cached_property
    def _by_loose_outline(self) -> dict[int, list[RecordedStep]]:
        return self.by_outline(self._loosely)

    def _after(self, step: RecordedStep) -> list[RecordedStep]:
        steps = self._steps[step.chat.id]
        return steps[steps.index(step) + 1 :]

    def _reach(self, step: RecordedStep) -> None:
        """A program that keeps its own state does not take the steps before this one again."""
        id, steps = step.chat.id, self._steps[step.chat.id]
        root = self._root_of(id)
        if root not in self._recorder.written:
            below = [one for one in self._steps if one.startswith(f"{root}/")]
            self._recorder.go_on_with(root, below)
        skipped = [each for each in steps[: steps.index(step)] if not each.used]
        for each in skipped:
            each.used = True
        if any(map(_is_whole, skipped)):
            for call in self.progress.recording.calls:
                call.used |= call.session == id and call.seq < _asked_at(step)

    def _go_back_to(self, step: RecordedStep, sent: SentRequest) -> None:
        """Undo the steps from this one on, since the model may now take others."""
        stream, lost = stream_of(step.chat), [step, *self._after(step)]
        for each in lost:
            self._require_marked(each)
            each.used = True
        back = next((each.record.seq for each in lost if _is_whole(each)), 0)
        state = stream.at(_asked_at(step)).state
        was = SentRequest.of_capture(step.asked) if step.asked else sent
        is_reworded = described(was.messages[-1:]) != described(sent.messages[-1:])
        if is_reworded and state.spoken == state.turn > 0:
            back = state.turn
        if back:
            stream.transact(lambda view: [view.undo_of(back, view.seq)])
            self._direct = [c for c in self._direct if c.session != stream.id or c.seq < back]

    def _decline(self, declined: Callable[[], None]) -> None:
        for step in self.progress.recording.steps:
            step.used = True
        self._direct, self._ahead, self._is_reported = [], [], True
        declined()

    def _require_marked(self, step: RecordedStep) -> None:
        """Stop unless each tool that the step leads to is kept from running again."""
        offered = SentRequest((), step.asked.settings).tools if step.asked else {}
        ran = (call for call in self._direct if call.claimed and not call.used)
        for call in (*step.calls, *ran):
            name = call.made.name
            is_made_up = offered and name not in offered and call.result and call.result.failed
            if name in self.progress.live_tools:
                continue
            if name in http.tool_names:
                open_call = not call.result and self._stream(call).now().call(call.seq)
                if open_call and open_call.doubt == "unguarded":
                    self._stop(uncertain_error(call.session, pending([open_call])))
            elif call.claimed or not (is_made_up or ANSWER.fullmatch(name)):
                self._stop(
                    KernelError(
                        f'{name} (event {call.seq} of session "{call.session}") may have run, and '
                        f"going on would run it again. Pass --tool {name} to prevent that, "
                        f"--live-tool {name} if it is harmless, or --fresh to start over."
                    )
                )

    def _attempt(self, function: Tool, arguments: dict[str, Any]) -> Outcome | Captured | None:
        """The recorded outcome of a marked tool, or else the guard's attempt at it."""
        made = ToolCall(function.__name__, plain(arguments, lenient=True), direct=True)
        with self.progress.lock:
            self._require_going()
            is_inside = guard.current.get() is not None
            if call := None if is_inside else self._recorded(made):
                was_used, call.used = call.used, True
                if call.result:
                    self._results += not was_used
                    return outcome_of(call, function)
                if stands_for_a_secret(made.arguments):
                    self._stop(KernelError(f"A secret for {made.name} is masked. Pass --fresh."))
                return self._recorder.attempt_at(self._stream(call), call.seq, function, made)
        attempt = self._recorder.attempt(function, arguments)
        if not (is_inside or is_repeatable(function)):
            with self.progress.lock:
                self._hold_against_those_ahead(attempt, function, made)
        return attempt

    def _recorded(self, made: ToolCall) -> RecordedCall | None:
        """A call of a reply that has just been handed over, or one of the program's own."""
        own = http.last_place.get(())
        steps = sorted(self._last.values(), key=lambda step: step.place not in own)
        asked = [call for step in steps for call in step.calls if call.made.name == made.name]
        due = [c for c in (*asked, *self._direct) if c.made.name == made.name and not c.used]
        due.sort(key=lambda call: not (call.claimed or call.spared))
        found = self.tools.like(made, due, exact=False) or self.tools.like(made, asked, exact=False)
        # A named capture also ties a call to the model's if the program has changed its arguments.
        changed = (call for call in asked if not call.used and self._recorder.is_named)
        return found or next(changed, None)

    def _hold_against_those_ahead(
        self, attempt: Captured | None, function: Tool, made: ToolCall
    ) -> None:
        """A live call must not repeat one from a step that the program has not taken again."""
        identity = Terms(function).identity or ()

        def is_equal(call: RecordedCall) -> bool:
            was, now = (comparable(obj(one.arguments)) for one in (call.made, made))
            if identity:
                return all(was.get(name) == now.get(name) for name in identity)
            return self.tools.like(made, [call], exact=False) is not None

        home = attempt and self._root_of(attempt.stream.id)
        named = (call for call in self._ahead if call.made.name == made.name and not call.used)
        for call in sorted(filter(is_equal, named), key=lambda c: self._root_of(c.session) != home):
            effect = effect_at(self._journal, CallRef(call.session, call.seq))
            if not (effect and effect.state in ("succeeded", "uncertain")):
                continue
            if attempt and home == self._root_of(call.session):
                call.used, attempt.repeats = True, effect.ref
                self._results += 1
            elif not home or is_unowned(home) or home not in self._sessions:
                self._stop(
                    KernelError(
                        f"The program has not repeated its requests, and now calls {made.name} as "
                        f'it did at event {call.seq} of session "{call.session}". To run that '
                        "again, pass --fresh."
                    )
                )
            return

    def _undone(self) -> Iterator[RecordedCall]:
        """The calls that ran in steps which an earlier resumption undid, and were not repeated."""
        calls = self.progress.recording.calls
        repeats = (call.result.repeats for call in calls if call.result and call.result.repeats)
        known = {(c.session, c.seq) for c in calls} | {(ref.session, ref.seq) for ref in repeats}
        for id, after in self._sessions.items():
            stream = Stream(self._journal, id)
            started = (r.event.call for r in stream.read(after) if type(r.event) is ToolStarted)
            for seq in dict.fromkeys(seq for seq in started if (id, seq) not in known):
                made = (record := stream.record(seq)) and record.event
                if isinstance(made, ToolCall) and made.parent is None:
                    yield RecordedCall(id, seq, made)

    @contextmanager
    def _stopping_at_doubt(self) -> Iterator[None]:
        try:
            yield
        except UncertainCall as error:
            self._stop(error)

    def _stop(self, error: KernelError) -> NoReturn:
        self.stopped = self.stopped or error
        raise self.stopped

    def _require_going(self) -> None:
        if self.stopped:
            raise self.stopped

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
