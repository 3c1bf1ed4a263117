"""What the adapters share about a framework's run: its turn, its model calls, its tokens, its end.

A framework adds the tokens of a run and of its sub-agents to one counter. An `Account` says how
much of that counter is in the log, so that the tokens which no reply holds are recorded once.
"""

import threading
from collections.abc import Callable, Sequence
from importlib.metadata import version
from operator import add, attrgetter
from typing import Any, TypeAlias
from weakref import WeakSet, WeakValueDictionary

from ..errors import InvalidInput, MissingExtra
from ..events import Done, Event, Record, Reply, Retraction, Usage, UserTurn
from ..journal.stream import Stream
from ..journal.view import View
from ..log import Session, stream_of
from ..polling import to_its_end
from ..runs import guard, limits, replies
from ..runs.branches import child_at
from ..runs.equal_calls import is_current_turn
from ..runs.guard import Attempt
from ..runs.run import fail
from ..runs.terms import OnUncertain
from ..runs.workers import OnBusy, Turn

# A function of the session that gives a `projections.Conversation`, which the kernel cannot name.
Projection: TypeAlias = Callable[[Session], Any]

_NO_TOKENS = Usage()
_counts = attrgetter("input", "output", "cached", "reasoning", "cache_write")
# By the id of the counter, which is not hashable.
_accounts: "WeakValueDictionary[int, Account]" = WeakValueDictionary()


class Recorder:
    """Writes one run to `chat`. Each framework's subclass works out which messages are new."""

    def __init__(self, chat: Session, uncertain: OnUncertain = "raise", busy: OnBusy = "wait"):
        self.chat, self.stream, self.uncertain = chat, stream_of(chat), uncertain
        self.turn = Turn(self.stream, busy)
        self.lock = threading.RLock()
        self.account: Account | None = None
        # Whether the session's current run is this one. Until then, a failure is not recorded.
        self.begun = False
        # Of the model call whose reply is not stored yet: what it was sent, and when.
        self.context: Any = None
        self.settings: dict[str, Any] | None = None
        self.asked = 0.0

    def is_retry(self, turn: Event) -> bool:
        """Whether this is the user turn of the current run, and that run did not complete."""
        if not isinstance(turn, UserTurn) or self.stream.now().state.status == "completed":
            return False
        return is_current_turn(self.stream, turn)

    def marked(self, event: Event) -> Event:
        """The event as it is to be stored. A user turn says if it had to wait for an equal one."""
        return self.turn.marked(event) if isinstance(event, UserTurn) else event

    def instruct(self, prompt: str | None) -> None:
        """Make the opening instructions those that the agent sends, even if it sends none."""
        opening = self.stream.now().instructions()
        # Instructions with a wire came as a message, so they stay if the agent has no prompt.
        if prompt or (opening and getattr(opening.event, "wire", None) is None):
            replies.instruct(self.stream, prompt or "")

    def append(self, events: Sequence[Event]) -> list[Record]:
        """Append events. A reply among them gets the settings, and the receipt of the context."""
        context, self.context = self.context, None
        if not any(isinstance(event, Reply) for event in events):
            return self.stream.append(*events)
        sent = context if replies.basis_of(context) else None
        return replies.answer(self.stream, events, sent, self.settings)

    def count_discarded(self, reply: Reply) -> None:
        """Keep the settings, tokens and time of a model call whose reply the framework dropped."""
        self.context = None
        replies.answer(self.stream, [], None, self.settings)
        self._count(facts_of(reply))

    def close_account(self) -> None:
        """Record the tokens that are left as the run's own: a summariser's, or failed attempts'."""
        if self.account and (rest := self.account.take(self)):
            self._count(Reply("", usage=rest))
        self.leave_account()

    def leave_account(self) -> None:
        if self.account:
            self.account.runs.discard(self)

    def complete(self) -> None:
        """Complete a run whose answer is a tool's result, as with structured output."""

        def decide(view: View) -> list[Event]:
            state = view.state
            is_open = state.status != "completed" and view.current_run()
            return [Done()] if is_open and not state.unanswered else []

        self.stream.transact(decide)

    def fail(self, error: BaseException) -> None:
        self.leave_account()
        if self.begun:
            fail(self.stream, error)

    def _count(self, facts: Reply) -> None:
        """An empty reply that is retracted at once is in the reports, and not in the history."""
        self.stream.transact(lambda view: [facts, Retraction(view.seq + 1, view.seq + 1)])


class Account:
    """How much of a framework's `counter` is in the log. `runs` may still record more of it."""

    def __init__(self, counter: Any, read: Callable[[Any], Usage]) -> None:
        self._counter, self._read, self._recorded = counter, read, read(counter)
        self.runs: WeakSet[object] = WeakSet()

    @classmethod
    def join(cls, run: object, counter: Any, read: Callable[[Any], Usage]) -> "Account":
        account = _accounts.setdefault(id(counter), cls(counter, read))
        account.runs.add(run)
        return account

    def recorded(self, usage: Usage) -> None:
        self._recorded = Usage(*map(add, _counts(self._recorded), _counts(usage)))

    def unrecorded(self, less: Usage = _NO_TOKENS) -> Usage:
        every = map(_counts, (self._read(self._counter), self._recorded, less))
        rest: list[Any] = [max(n - done - left, 0) for n, done, left in zip(*every, strict=True)]
        return Usage(*rest)

    def take(self, run: object, less: Usage = _NO_TOKENS) -> Usage | None:
        """The unrecorded tokens, which `run` must now record. None if another run still may."""
        if set(self.runs) - {run} or (rest := self.unrecorded(less)) == _NO_TOKENS:
            return None
        self.recorded(rest)
        return rest


def facts_of(reply: Reply) -> Reply:
    """What the reports need of a model call, with none of its content."""
    return Reply("", model=reply.model, usage=reply.usage, id=reply.id, duration=reply.duration)


async def session_for_run(chat: Session) -> Session:
    """A run inside one of the session's own tools is a sub-agent's, and goes in a child."""
    inside = guard.running_in(stream_of(chat))
    return await to_its_end(chat.child, inside.name[:40]) if inside else chat


async def require_within_limits(stream: Stream, model: str | None) -> None:
    if limits.are_set(stream.journal):
        await to_its_end(lambda: limits.require_within(stream.now(), model))


def limited_caller() -> Attempt | None:
    """The call that this code is inside, if it has limits that a sub-agent must keep to."""
    call = guard.current.get()
    return call if call and limits.are_set(call.stream.journal) else None


def record_sub_agent(
    call: Attempt, usage: Usage, model: str | None = None, counter: object = None
) -> None:
    """Leave the tokens of a sub-agent with no session in a child of the `call` that it ran in.

    Give the `counter` that they were added to, unless they were taken from its account.
    """
    if account := _accounts.get(id(counter)):
        account.recorded(usage)
    state = call.stream.now().state
    child = child_at(call.stream, call.name, state.run, state.turn, call.seq)
    child.append(Reply("", model=model, usage=usage, stop="end"))


def check_projection(context: object) -> None:
    if not callable(context):
        raise InvalidInput(
            "context is a function of the session, such as "
            "functools.partial(projections.context, budget=8000)."
        )


def unsupported(extra: str, package: str, tested: str, name: str) -> MissingExtra:
    """The error for a version of a framework that lacks a private `name` which we rely on."""
    return MissingExtra(
        f"The adapter needs {name}, which {package} {version(package)} lacks. "
        f'Install a version that has it: pip install "{package}=={tested}.*"',
        extra=extra,
    )
