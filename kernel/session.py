"""One conversation in a log."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import msgspec

from . import appending, branching, claims, direct, pairing, reading, recording, view
from . import tools as running
from .calls import PendingCall, open_calls
from .chain import RELEASED, Head
from .errors import Conflict, InvalidInput
from .events import (
    Damaged,
    Event,
    Instructions,
    Record,
    Reply,
    Scope,
    Summary,
    ToolResult,
    Usage,
    UserTurn,
)
from .names import check_count, check_name
from .recording import Basis as Basis
from .runs import Run
from .times import When, moment

if TYPE_CHECKING:
    from .log import Log


class Session:
    """One conversation, from `Log.session`. It exists from its first event."""

    id: str
    log: "Log"

    def __init__(self, log: "Log", id: str, user: str | None) -> None:
        self.id, self.log, self._user = id, log, user
        self._tip: appending.Tip | None = None
        # Direct calls: those that a resumed run will make again, and those in flight here.
        self._replay: list[int] = []
        self._made: set[int] = set()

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
        time = None if at is None else moment(at)
        if any([type(event) is ToolResult and event.call is None for event in events]):  # noqa: C419
            return self._transact(lambda last: self._expecting(expect, last, events), key, time)
        encoded, tip = appending.encode(self, events), self._tip
        done = None
        if encoded and tip is not None and (expect is None or expect == tip.seq):
            done = appending.commit(self, tip, encoded, key, time)
        if done is not None:
            records, self._tip = done
        else:
            records = appending.commit_locked(
                self, lambda last: self._expecting(expect, last, encoded), key, time
            )
        if self.log._redact:
            appending.remember_unmasked(self, events, records)
        return records

    def events(self, after: int = 0, last: int | None = None) -> Iterator[Record]:
        """Its records after seq `after`, or only the `last` so many, with those a fork shares."""
        check_count("after", after)
        if last is None:
            return (r for r in self._read(after) if type(r.event) is not Damaged)
        check_count("last", last)
        pages = reading.session_pages(
            self.log._store, self.id, after, backward=True, first_page=max(1, min(last, 1024))
        )
        whole = (r for r in chain.from_iterable(pages) if type(r.event) is not Damaged)
        return reversed(list(islice(whole, last)))

    def system(self, text: str) -> Record:
        """Set the opening instructions. If they are the same already, nothing is appended."""
        ((event, _),) = appending.encode(self, [Instructions(text)])
        current: list[Record | None] = []

        def decide(_: int) -> list[Event]:
            current[:] = [found := view.instructions(self)]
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
                raise InvalidInput(f"usage has no {min(unknown)!r}. It takes: {known}.")
            usage = Usage(**usage)
        return self.append(Reply(text, model=model, usage=usage))[0]

    def note(self, text: str, *, scope: Scope) -> Record:
        """Remember a fact for the whole `project`, or for this session's `user`."""
        from .notes import write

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
    ) -> Iterator[Record]:
        """As `events`, but with a `Damaged` record where events are lost."""
        first_page = (2 if topic else 16) if backward and not after else 128
        return chain.from_iterable(
            reading.session_pages(
                self.log._store, self.id, after, upto, backward, topic, first_page
            )
        )

    def _keyed(self, key: str) -> list[Record] | None:
        found = self.log._store.keyed(self.id, key)
        return found and list(self._read(found[0] - found[1], found[0]))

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
        events: list[Event] = []

        def plan(last: int) -> appending.Encoded:
            events[:] = pairing.link(self, decide(last), last)
            return appending.encode(self, events)

        head, done = self._head(), None
        appending.check_user(head, self._user)
        # The first try holds no lock while it reads.
        if head is not None and head.user != RELEASED and key is None:
            if not (encoded := plan(head.seq)):
                return []
            tip = appending.Tip(head.seq, head.hash, head.run)
            tip = self._tip if self._tip and self._tip.hash == head.hash else tip
            done = appending.commit(self, tip, encoded, None, at, sync)
        if done is not None:
            records, self._tip = done
        else:
            records = appending.commit_locked(self, plan, key, at, sync)
        if self.log._redact:
            appending.remember_unmasked(self, events, records)
        return records

    def _expecting(self, expect: int | None, last: int, value: Any) -> Any:
        """`value`, unless something has come since seq `expect`."""
        if expect is None or expect == last:
            return value
        if expect < last and all(type(r.event) is Summary for r in self._read(expect, last)):
            return value
        raise Conflict(
            f'Session "{self.id}" is at event {last}, not {expect}. Read it again, then retry.',
            session=self.id,
            expected=expect,
            actual=last,
        )
