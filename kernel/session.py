"""One conversation in a log."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import msgspec

from . import appending, view
from .actions import branching, recording
from .actions.runs import Run
from .errors import InvalidInput
from .events import (
    Damaged,
    Event,
    Instructions,
    Record,
    Reply,
    Scope,
    Usage,
    UserTurn,
)
from .folds.calls import PendingCall, open_calls
from .inputs import When, check_count, check_name, moment
from .journal import pages as reading
from .store.chain import Head
from .tools import answering as running
from .tools import claims, direct

if TYPE_CHECKING:
    from .log import Log


class Session:
    """One conversation, from `Log.session`. It exists from its first event."""

    id: str
    log: "Log"

    def __init__(self, log: "Log", id: str, user: str | None) -> None:
        self.id, self.log, self._user = id, log, user
        self._tip: appending.Tip | None = None

    def __repr__(self) -> str:
        return f"<Session {self.id!r}>"

    @property
    def user_id(self) -> str | None:
        """The user whose session this is, if it has one."""
        head = self._head()
        appending.check_user(head, self._user)
        return self._user or (head and head.user) or None

    def append(
        self,
        *events: Event,
        key: str | None = None,
        expect: int | None = None,
        at: When | None = None,
    ) -> list[Record]:
        """Store the events, all or none, before returning.

        A retry with the same `key` returns the first records. `expect` is the last seq seen:
        if anything but a summary came since, this raises `Conflict`. `at` replaces the time.
        """
        if key is not None:
            check_name("key", key)
        if expect is not None:
            check_count("expect", expect)
        return appending.append(self, events, key, expect, None if at is None else moment(at))

    def events(self, after: int = 0, last: int | None = None) -> Iterator[Record]:
        """Its records after seq `after`, or only the `last` so many, with those a fork shares."""
        check_count("after", after)
        if last is None:
            return _whole(self._read(after))
        check_count("last", last)
        newest_first = self._read(after, backward=True, page=min(last, 1024))
        return reversed(list(islice(_whole(newest_first), last)))

    def system(self, text: str) -> Record:
        """Set the opening instructions. If they are the same already, nothing is appended."""
        ((event, _),) = appending.encode(self, [Instructions(text)])
        current: list[Record | None] = []

        def decide(_: int) -> list[Event]:
            current[:] = [found := next(self._read(backward=True, topic="instructions"), None)]
            same = found and getattr(found.event, "text", None) == getattr(event, "text", None)
            return [] if same else [event]

        return next(filter(None, [*self._transact(decide), *current]))

    def user(self, text: str) -> Record:
        """Append what the person said, which begins a run."""
        return self.append(UserTurn(text))[0]

    def reply(
        self, text: str, *, model: str | None = None, usage: Usage | Mapping[str, int] | None = None
    ) -> Record:
        """Append what the model said. For a provider's response, use `record`."""
        if isinstance(usage, Mapping):
            if unknown := set(usage) - set(Usage.__struct_fields__):
                known = ", ".join(Usage.__struct_fields__)
                raise InvalidInput(f"usage has no {min(map(str, unknown))!r}. It takes: {known}.")
            usage = Usage(**usage)
        return self.append(Reply(text, model=model, usage=usage))[0]

    def note(self, text: str, *, scope: Scope) -> Record:
        """Remember a fact for the whole `project`, or for this session's `user`."""
        from .actions.notes import write

        return write(self, text, scope)

    def record(
        self,
        payload: object,
        *,
        format: str | None = None,
        context: recording.HasBasis | None = None,
    ) -> list[Record]:
        """Append a provider's response, message, list of messages or request body.

        With the `context` that was sent, the reply keeps a receipt for `projections.explain`,
        and this raises `Conflict` if a user turn, reply, undo or erasure came meanwhile.
        """
        return recording.record(self, payload, format, context)

    def run(
        self,
        text: str | UserTurn | None = None,
        *,
        key: str | None = None,
        tags: Mapping[str, object] | None = None,
    ) -> Run:
        """For `with`: begin a run, and record a `Failure` if an exception escapes it.

        With no text it continues the last run, and with a known `key`, the run that has it.
        """
        if key is not None:
            check_name("key", key)
        return Run(self, text, key, tags)

    def call(self, function: Callable[..., Any], arguments: Mapping[str, Any] | None = None) -> Any:
        """Record a call, run it, record the outcome, and return or raise as the function did.

        In a continued run, a call that had finished gives its recorded output instead.
        Await the result if the function is async.
        """
        return direct.call(self, function, arguments)

    def run_tools(
        self,
        tools: running.Tools,
        *,
        hold: running.Hold = None,
        uncertain: running.OnUncertain = "raise",
    ) -> list[Record]:
        """Run the current run's open calls, each at most once, and return their results.

        `hold` (tool names, or a test of a `PendingCall`) picks calls that wait for `settle`.
        A call that may have run raises `UncertainCall`, or is reported to the model as such.
        """
        return running.run_tools(self, tools, hold, uncertain)

    async def arun_tools(
        self,
        tools: running.Tools,
        *,
        hold: running.Hold = None,
        uncertain: running.OnUncertain = "raise",
    ) -> list[Record]:
        """`run_tools` for async and plain functions, concurrently, without blocking the loop."""
        return await running.arun_tools(self, tools, hold, uncertain)

    def pending(self) -> list[PendingCall]:
        """The calls that have no result, in any run of the history."""
        calls = open_calls(view.standing(self, nested=True))
        return [msgspec.structs.replace(call, session=self.id) for call in calls]

    def settle(
        self,
        seq: int,
        *,
        output: Any = msgspec.UNSET,
        error: str | None = None,
        allow: bool | None = None,
    ) -> Record:
        """Record an open call's real `output` or `error`, or `allow` it one try, or deny it."""
        return claims.settle(self, seq, output, error, allow)

    def undo(self, runs: int = 1) -> Record:
        """Take the last runs out of the history. The timeline and the reports keep them."""
        return branching.undo(self, runs)

    def fork(self, upto: int | None = None, id: str | None = None) -> "Session":
        """Start a session of the same user that shares this one's events through seq `upto`."""
        return branching.fork(self, upto, id)

    @property
    def _last_written(self) -> int:
        return self._tip.seq if self._tip else 0

    def _head(self) -> Head | None:
        return reading.checked_head(self.log._store, self.id)

    def _read(
        self,
        after: int = 0,
        upto: int | None = None,
        backward: bool = False,
        topic: str | None = None,
        page: int | None = None,
    ) -> Iterator[Record]:
        """As `events`, but with a `Damaged` record where events are lost."""
        if self._user is not None:
            # Another user may have begun the session since this object was made.
            appending.check_user(self._head(), self._user)
        page = page or ((2 if topic else 16) if backward and not after else 128)
        return chain.from_iterable(
            reading.session_pages(self.log._store, self.id, after, upto, backward, topic, page)
        )

    def _keyed(self, key: str) -> list[Record] | None:
        found = self.log._store.keyed(self.id, key)
        return found and list(_whole(self._read(found[0] - found[1], found[0])))

    def _salts(self, after: int, upto: int) -> dict[int, bytes]:
        store, salts = self.log._store, {}
        for part in reading.lineage(store, self._head() or Head(self.id), after, upto):
            salts.update(store.salts(*part))
        return salts

    def _transact(
        self,
        decide: Callable[[int], Sequence[Event]],
        key: str | None = None,
        at: appending.Times = None,
        sync: bool = False,
    ) -> list[Record]:
        """Append what `decide` makes of the session at a seq, provided that it is still there."""
        return appending.transact(self, decide, key, at, sync)


def _whole(records: Iterator[Record]) -> Iterator[Record]:
    return (record for record in records if type(record.event) is not Damaged)
