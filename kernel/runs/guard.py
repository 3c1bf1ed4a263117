"""The one gate before a tool runs, for the loop, `chat.call`, capture, rerun and the adapters."""

import inspect
import os
import secrets
import threading
import time
import warnings
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

from msgspec.structs import replace

from ..errors import Busy, InvalidInput, NotFound, UncertainCall
from ..events import CallRef, Decision, Event, Record, ToolResult, ToolStarted, call_of, tag_of
from ..folds.calls import OpenCall, open_calls_error, pending, uncertain_error, verdict
from ..folds.effects import Effect, Place
from ..journal import blocks
from ..journal.stream import Stream
from ..journal.view import View
from ..polling import pauses, seconds_since, to_its_end
from ..redaction.masking import stands_for_a_secret
from ..store.codec import unshared
from . import equal_calls, outcomes
from .outcomes import Outcome, conclude, is_running, places_of
from .terms import MASKED, Refusal, Terms, is_async, rerun

if TYPE_CHECKING:
    import asyncio

    from ..store.base import Store

# What an attempt does next: hand over an outcome, ask `check` about an effect, run, or wait.
_Next = Outcome | Effect | Literal["run", "wait"]

_CUT_OFF = Refusal(
    "CutOff",
    "The reply was cut off while this call was being written, so it was not run. Ask again.",
)
_UNKNOWN = Refusal("UncertainCall", outcomes.OUTCOME_UNKNOWN)
# The mark under which the sessions of one family claim their calls in turn.
_FAMILY = -2

current: ContextVar["Attempt | None"] = ContextVar("kernel_attempt", default=None)
# The attempts whose tools are running in this process, each with its process and thread.
_running: dict["Attempt", tuple[int, int]] = {}
# The event loop keeps only weak references to the tasks that outlive their callers.
_detached: set["asyncio.Task[Any]"] = set()


class Attempt:
    """One try at one call: find it, claim it, time its tool, and store what came of it.

    `run` and `arun` do all of that. A framework that starts and ends a tool in separate hooks
    uses their parts: `begin` or `abegin`, `running`, `end`, and always `release`.

    A subclass says in `find` which call it is, if it is not given the `seq`. It overrides
    `returned` and `raised` to store a result in a framework's own form.
    """

    def __init__(
        self, stream: Stream, terms: Terms, seq: int = 0, view: View | None = None
    ) -> None:
        self.stream, self.terms, self.seq = stream, terms, seq
        # For the first look at the call, if the caller has only just read the session.
        self._view = view
        # Both are set by the claim.
        self.name = self.key = ""
        # The recorded calls that this tool's own `chat.call`s have been paired with.
        self.taken: blocks.Taken = {}
        self.answered = False  # It wrote the call's result.
        self.abandoned = False  # Its caller was cancelled.
        self.released = False  # It has let go of its marks.
        # The call's result, whoever wrote it, once this attempt has it.
        self.result: Record | None = None
        # An outcome that `find` has come upon, so that there is nothing to claim.
        self.known: Outcome | None = None
        self.marks, self._family = HeldMarks(stream.store), HeldMarks(stream.store)
        self._outer = current.get()
        # The calls that `check` has been asked about, and what `hold` has said of this one.
        self._checked: set[Place] = set()
        self._held: bool | None = None
        self._start = 0.0

    @property
    def is_to_run(self) -> bool:
        """Whether it has the claim, and no result yet."""
        return bool(self.key) and self.result is None

    def find(self) -> None:
        """Set `seq`. If it stays 0, this is tried again after a pause."""
        raise NotImplementedError

    def beside(self) -> Collection[int]:
        """The calls that the program made together with this one."""
        return ()

    def claimed(self) -> None:
        """The claim is durable, and the tool is about to run."""

    def returned(self, value: Any, duration: float) -> Record | None:
        """Store what the tool returned."""
        result = outcomes.returned(self.seq, self.name, value, duration)
        return outcomes.finish(self.stream, result)

    def raised(self, error: Exception, duration: float) -> Record | None:
        """Store what the tool raised, unless that only pauses it."""
        return outcomes.finish(self.stream, outcomes.raised(self.seq, self.name, error, duration))

    def run(self, tool: Callable[[], Any]) -> Outcome:
        """An interrupt, or an `UncertainCall` from inside the tool, leaves the call uncertain."""
        try:
            if not isinstance(outcome := self.begin() or self._call(tool), Outcome):
                outcome.close()
                wrong = TypeError(f"{self.name} returned a coroutine, which needs arun_tools")
                outcome = self.end(error=wrong)
            self.release()
        except BaseException:
            # Not a `finally`, which Ctrl+C could cut short with the mark still held.
            self.release()
            raise
        return outcome

    async def arun(self, tool: Callable[[], Any]) -> Outcome:
        """`run` for an async or plain function, without blocking the event loop.

        If it is cancelled it returns at once. A tool that is claimed and not repeatable goes on,
        and its result is stored.
        """
        import asyncio

        work = asyncio.create_task(self._to_the_end(tool))
        _detached.add(work)
        work.add_done_callback(_detached.discard)
        try:
            ending = await asyncio.shield(work)
        except asyncio.CancelledError:
            self.abandon()
            if self.terms.repeatable:
                work.cancel()
            raise
        if isinstance(ending, BaseException):
            raise ending
        return ending

    def abandon(self) -> None:
        """Nobody waits for the outcome any more, so a call that is not claimed yet stays open."""
        self.abandoned = True

    def begin(self) -> Outcome | None:
        """Claim the call, or give the outcome that stands in for running it.

        It waits while a live worker runs this call, or an equal one.
        """
        waits = pauses()
        while (step := self._next()) != "run":
            if isinstance(step, Outcome):
                return step
            if isinstance(step, Effect):
                self._conclude(step, _ask_now(self._question(step)))
            else:
                self._require_no_deadlock(blocking=True)
                time.sleep(next(waits))
        return None

    async def abegin(self) -> Outcome | None:
        import asyncio

        waits = pauses()
        while (step := await to_its_end(self._next)) != "run":
            if isinstance(step, Outcome):
                return step
            if isinstance(step, Effect):
                await to_its_end(self._conclude, step, await _ask(self._question(step)))
            elif self.abandoned:
                raise asyncio.CancelledError
            else:
                await asyncio.sleep(next(waits))
        return None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around the tool, which is timed from here and can ask for its idempotency key."""
        self._start = self._start or time.perf_counter()
        _running[self] = os.getpid(), threading.get_ident()
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)
            del _running[self]

    def end(self, value: Any = None, error: Exception | None = None) -> Outcome:
        """Store how the tool ended."""
        duration = seconds_since(self._start)
        if error is not None:
            pass_on_doubt(error)
        record = self.returned(value, duration) if error is None else self.raised(error, duration)
        self.result, self.answered = record, record is not None
        return Outcome(record, value, error, ran=True)

    def release(self) -> None:
        """Stop saying that a live worker has the call. It may block, so keep it off the loop."""
        self.released = True
        self._family.release()
        self.marks.release()

    def claim(self, view: View, call: OpenCall, earlier: Effect | None) -> ToolStarted:
        key = call.key or (earlier and earlier.call.key) or secrets.token_hex(16)
        settled = None if self.terms.repeatable else equal_calls.ledger_of(view).settled
        return ToolStarted(call.seq, key, settled=settled)

    def precedent(self, view: View, call: OpenCall) -> Effect | None:
        """The equal call that decides what becomes of this one."""
        if self.terms.repeatable or _is_replayed(call):
            return None
        around = {(outer.stream.id, outer.seq): outer.key for outer in self._around()}
        search = equal_calls.Search(self.terms.identity, self.terms.defaults, around, self.beside())
        return equal_calls.precedent(view, call, search)

    @contextmanager
    def claiming(self, view: View, seq: int) -> Iterator[bool]:
        """Around writing a claim. False if another worker has the call's mark, or its family's.

        The call's mark is kept until `release` if the block says that it has `won`.
        """
        root = None if self.terms.repeatable else equal_calls.root_of_family(view)
        try:
            with self._family:
                in_turn = root is None or self._family.take(root, _FAMILY)
                yield in_turn and self.marks.take(self.stream.id, seq)
        finally:
            if not self.key:
                self.marks.release()

    def won(self, claim: ToolStarted, name: str) -> None:
        """The claim is stored."""
        self.seq, self.name, self.key = claim.call, name, claim.idempotency_key or ""
        if block := blocks.find(self.stream.journal, self.stream.id):
            block.claimed.add(self.seq)

    def _next(self) -> _Next:
        if not (self.seq or self.abandoned):
            self.find()
        if self.known:
            return self.known
        while not self.key:
            if self.abandoned or not self.seq:
                return "wait"
            view, self._view = self._view or self.stream.now(), None
            if step := self._offer(view):
                return step
        stand_in, function = rerun(), None if self.terms.with_id else self.terms.tool
        if recorded := stand_in and stand_in.claimed(self.stream, self.seq, function):
            self.result, self.answered = recorded.record, True
            return recorded
        self.claimed()
        self._start = time.perf_counter()
        return "run"

    def _offer(self, view: View) -> _Next | None:
        """Write what the call needs, if it is still as `view` has it. None to look again."""
        call, terms = view.call(self.seq), self.terms
        if call is None or call.made is None:
            return self._recorded(view)
        if is_running(self.stream, call):
            self._require_no_deadlock(blocking=False)
            return "wait"
        if step := self._to_check(call):
            return step
        may_run = self._verdict(call) == "run"
        if may_run and terms.hold and self._held is None and not (call.allowed or call.attempts):
            # Asked once, and with no lock held, since it may take its time.
            self._held = bool(terms.hold(pending([call])[0]))
        with self.claiming(view, self.seq) if may_run else nullcontext(True) as may_write:
            if not may_write:
                return "wait"
            # Look again if `hold` took its time, or a worker has cleared the doubt since `view`.
            basis, decide = None if terms.hold or call.doubt else view, partial(self._decide, call)
            written = outcomes.if_unchanged(self.stream, call, decide, may_run, basis)
            if written and isinstance(claim := written[0].event, ToolStarted):
                self.won(claim, call.made.name)
        if written or self.stream.now().call(self.seq) != call:
            self.answered = any(type(record.event) is ToolResult for record in written)
            return None
        if call.doubt:
            how = terms.how_to_report if terms.uncertain == "raise" else ""
            return Outcome(None, error=uncertain_error(self.stream.id, pending([call]), how))
        return Outcome(None, error=open_calls_error(self.stream.id, pending([call])))

    def _verdict(self, call: OpenCall) -> str:
        """What the call's own events allow. A doubt about an equal call is looked into afresh."""
        own = replace(call, doubt=None) if call.doubt == "equal" else call
        return verdict(own, repeatable=self.terms.repeatable, unfit=self._refusal(call) is not None)

    def _refusal(self, call: OpenCall) -> Refusal | None:
        """Why the call cannot run. A model may copy a mask from a summary or a search into it."""
        made = call.made
        copied_mask = made and not made.masked and stands_for_a_secret(made.arguments)
        if copied_mask and _is_replayed(call):
            return None  # A fixture is masked, and the tool will not run.
        return self.terms.refusal or (MASKED if copied_mask else None)

    def _decide(self, call: OpenCall, view: View) -> Event | None:
        """A claim, a hold, a result, or nothing for now."""
        terms, own = self.terms, self._verdict(call)
        reports = terms.uncertain == "report"
        if own == "doubt":
            return self._refused(call, _UNKNOWN) if reports else None
        if own == "wait":
            return None
        earlier = self.precedent(view, call) if own == "run" or call.equals else None
        if earlier and earlier.state == "succeeded":
            return self._as_result(call, outcomes.repeated(view.journal, earlier))
        if earlier and earlier.state == "uncertain":
            if call.awaited != earlier.ref:
                return Decision(call.seq, None, equals=earlier.ref)
            # A model that asks again after it was told "unknown" would go on asking.
            can_tell = reports and (own == "refuse" or not earlier.reported)
            return self._refused(call, _UNKNOWN) if can_tell else None
        if own == "refuse":
            refusal = None if call.cut_off else self._refusal(call)
            return self._refused(call, refusal or _CUT_OFF)
        if self._held and not (call.allowed or call.attempts):
            return Decision(call.seq, None)
        # While it waited it showed the equal call's key. `earlier` now says which key it gets.
        waited = call.doubt == "equal" and not call.attempts
        return self.claim(view, replace(call, key=None) if waited else call, earlier)

    def _refused(self, call: OpenCall, refusal: Refusal) -> ToolResult:
        return self._as_result(call, ToolResult(error=refusal.text, error_type=refusal.kind))

    def _as_result(self, call: OpenCall, result: ToolResult) -> ToolResult:
        assert call.made is not None
        id = call.made.id if self.terms.with_id else None
        result = replace(result, call=call.seq, id=id, name=call.made.name)
        return outcomes.fitted(self.stream.journal.policy, result)

    def _recorded(self, view: View) -> Outcome:
        for record in view.history(self.seq - 1, nested=True):
            if tag_of(record.event) == "tool_result" and call_of(record.event) == self.seq:
                self.result = unshared(record)
                return outcomes.recorded(self.stream, self.seq, self.result)
        gone = f'Event {self.seq} of session "{self.stream.id}" is not a call in its history.'
        return Outcome(None, error=NotFound(gone))

    def _to_check(self, call: OpenCall) -> Effect | Literal["wait"] | None:
        """The uncertain call that the tool's `check` can settle, with its mark taken."""
        if not (call.doubt and self.terms.check) or self.terms.repeatable:
            return None
        ref = call.awaited or CallRef(self.stream.id, call.seq)
        if (place := (ref.session, ref.seq)) in self._checked:
            return None
        was_claimed = call.attempts or call.awaited
        if was_claimed and not self.stream.store.stays_unmarked(*place):
            return "wait"
        if not self.marks.take(*place):
            return "wait"
        self._checked.add(place)
        effect = equal_calls.effect_at(self.stream.journal, ref)
        if effect and effect.state == "uncertain" and effect.call.made:
            return effect
        self.marks.release()
        return None

    def _question(self, effect: Effect) -> Callable[[], Any]:
        check, call = self.terms.check, replace(effect.call, session=effect.place[0])
        assert check is not None
        return partial(check, pending([call])[0])

    def _conclude(self, effect: Effect, answer: Outcome) -> None:
        """Store what `check` has found out. If it could not, the call stays uncertain."""
        with self.marks:
            own = effect.place == (self.stream.id, self.seq)
            # "Not found" proves nothing if `check` had no key to look for, or past a fork, where
            # the parent may yet run the call.
            provable = effect.call.key and effect.call.doubt != "forked"
            if answer.error is None:
                result = outcomes.returned(0, effect.name or "", answer.value, None)
                id = effect.call.made.id if effect.call.made and self.terms.with_id else None
                conclude(self.stream.journal, effect.ref, replace(result, id=id))
                self.answered = own
            elif not isinstance(answer.error, NotFound):
                raised = f"The check of {effect.name} raised {type(answer.error).__name__}"
                # Even where warnings are errors, the caller must get its `UncertainCall`.
                with suppress(RuntimeWarning):
                    warnings.warn(f"{raised}, so the call stays uncertain.", RuntimeWarning, 1)
            elif provable and not own:
                conclude(self.stream.journal, effect.ref, outcomes.NEVER_HAPPENED)
            elif provable and (call := self.stream.now().call(self.seq)):
                outcomes.if_unchanged(self.stream, call, lambda _: Decision(self.seq, True))

    def _around(self) -> Iterator["Attempt"]:
        """The calls of this log that this one is made inside."""
        outer = self._outer
        while outer:
            # Ctrl+C can leave an attempt in the context after it has ended.
            if not outer.released and blocks.same_log(outer.stream.journal, self.stream.journal):
                yield outer
            outer = outer._outer  # noqa: SLF001

    def _require_no_deadlock(self, *, blocking: bool) -> None:
        """Raise rather than wait for a tool that cannot go on until this returns."""
        here = os.getpid(), threading.get_ident()
        on_this_thread = (other for other, where in _running.copy().items() if where == here)
        stuck = list(on_this_thread if blocking else self._around())
        if not (stuck and self.seq and (call := (view := self.stream.now()).call(self.seq))):
            return
        for other in stuck:
            same_log = blocks.same_log(other.stream.journal, self.stream.journal)
            if same_log and (other.stream.id, other.seq) in places_of(self.stream, call):
                raise view.conflict(
                    f'The call at event {other.seq} of session "{other.stream.id}" is running on '
                    "this thread or around this code, so it cannot be waited for here. In async "
                    "code, use arun_tools.",
                    kind=Busy,
                )

    def _call(self, tool: Callable[[], Any]) -> Outcome | Coroutine[Any, Any, Any]:
        """Run a plain function and store its outcome, unless it gives something to await."""
        try:
            with self.running():
                value = tool()
        except Exception as error:
            return self.end(error=error)
        return value if inspect.iscoroutine(value) else self.end(value)

    async def _to_the_end(self, tool: Callable[[], Any]) -> Outcome | BaseException:
        """It returns an exception, since a task that raises Ctrl+C stops the event loop."""
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        # A thread of its own: slow tools must not fill the pool that stores the results.
        thread, call = ThreadPoolExecutor(1), None
        try:
            if outcome := await self.abegin():
                return outcome
            if is_async(tool):
                return await self._await(tool)
            call = thread.submit(copy_context().run, self._call, tool)
            ended = await asyncio.wrap_future(call)
            return ended if isinstance(ended, Outcome) else await self._await(lambda: ended)
        except BaseException as error:
            return error
        finally:
            if call and not call.done():
                thread.submit(self.release)  # A thread cannot be stopped, so the call is running.
            else:
                await to_its_end(self.release)
            thread.shutdown(wait=False)

    async def _await(self, tool: Callable[[], Awaitable[Any]]) -> Outcome:
        try:
            with self.running():
                value = await tool()
                while inspect.iscoroutine(value):
                    value = await value
        except Exception as error:
            return await to_its_end(self.end, None, error)
        return await to_its_end(self.end, value)


class HeldMarks:
    """The marks that one worker holds. Each says "a live worker has this", and dies with it."""

    def __init__(self, store: "Store") -> None:
        self._store = store
        self._held: list[AbstractContextManager[bool]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def take(self, session: str, place: int, *, shared: bool = False) -> bool:
        """False if another has the mark. It never waits."""
        mark = self._store.mark(session, place, shared)
        if ours := mark.__enter__():
            self._held.append(mark)
        else:
            mark.__exit__(None, None, None)
        return ours

    def release(self) -> None:
        """Unlike an `ExitStack`, this lets go of a mark even if Ctrl+C strikes while it does."""
        mark = None
        try:
            while self._held:
                (mark := self._held.pop()).__exit__(None, None, None)
        except BaseException:
            if mark:
                mark.__exit__(None, None, None)
            self.release()
            raise


def running_in(stream: Stream) -> Attempt | None:
    """The call of this session that the running code is inside."""
    attempt = current.get()
    return attempt if attempt and attempt.stream.is_same(stream) else None


def idempotency_key() -> str:
    """Inside a tool: a random key that is stored, and the same on every attempt at this call."""
    attempt = current.get()
    if attempt is None:
        raise InvalidInput(
            "Only a running tool has an idempotency key. Run it with chat.run_tools or chat.call."
        )
    return attempt.key


def pass_on_doubt(error: BaseException) -> None:
    """Raise an `UncertainCall` from inside a tool, rather than record it as the tool's error.

    Told of an error, the model would ask again for a tool whose inner call may have run.
    """
    if isinstance(error, UncertainCall):
        raise error
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            pass_on_doubt(inner)


def _is_replayed(call: OpenCall) -> bool:
    return bool((stand_in := rerun()) and call.made and stand_in.answers(call.made.name))


def _ask_now(question: Callable[[], Any]) -> Outcome:
    """What a tool's `check`, plain or async, returns or raises."""
    try:
        if inspect.iscoroutine(value := question()):
            import asyncio
            from concurrent.futures import ThreadPoolExecutor

            # This thread may have an event loop already, which is blocked.
            with ThreadPoolExecutor(1) as thread:
                value = thread.submit(copy_context().run, asyncio.run, value).result()
    except Exception as error:
        return Outcome(None, error=error)
    return Outcome(None, value)


async def _ask(question: Callable[[], Any]) -> Outcome:
    import asyncio

    try:
        value = await asyncio.to_thread(question)
        return Outcome(None, await value if inspect.isawaitable(value) else value)
    except Exception as error:
        return Outcome(None, error=error)
