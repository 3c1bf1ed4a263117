"""The public objects. Each method checks its arguments and calls one function below it."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, Self

import msgspec

from .errors import InvalidInput
from .events import Event, Note, PendingCall, Record, Reply, Scope, Usage, UserTurn
from .inputs import CAPTURES, LEFT, When, check_count, check_name, check_session_id, moment
from .journal.journal import Journal, Limits, Policy, check_limits
from .journal.pages import log_records
from .journal.stream import Stream, undamaged
from .polling import to_its_end
from .runs import branches, notes, outcomes, replies
from .runs.run import Run, append_once, score
from .runs.terms import OnUncertain
from .runs.tools import Hold, Tools, arun_tools, call, run_tools
from .runs.workers import OnBusy
from .store import open_store

if TYPE_CHECKING:
    from .capture.recorder import Capture
    from .upkeep.backup import Backup
    from .upkeep.erase import ErasureReport
    from .upkeep.verify import Verification


class Log:
    """An open log, from `kernel.open`. Threads, tasks and forked processes may share it."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def __repr__(self) -> str:
        return f"<Log {self._journal.store.name}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def session(self, id: str = "default", *, user: str | None = None) -> "Session":
        """The session with this id. Raises `WrongUser` if it exists and is not that user's."""
        check_session_id(id)
        stream = Stream(self._journal, id, user)
        if user is not None:
            check_name("user", user)
            stream.head()
        return Session(self, stream)

    def read(self, after: int = 0) -> Iterator[Record]:
        """Every record after position `after`, in order, streamed."""
        check_count("after", after)
        return (r for r in log_records(self._journal.store, after) if _is_for_readers(r))

    def follow(self, after: int = 0) -> Iterator[Record]:
        """As `read`, then each new record as it comes, until the log is closed."""
        check_count("after", after)
        return (record for record in self._journal.follow(after) if _is_for_readers(record))

    def capture(self, tags: Mapping[str, object] | None = None) -> "Capture":
        """As `Session.capture`, but each conversation is given a new session of its own."""
        from .capture.recorder import Capture

        return Capture(self._journal, None, tags)

    def verify(self, *, against: str | None = None) -> "Verification":
        """Check the database and every hash chain, and name each event that is not as written.

        `against` is the `digest` of an earlier check: the log must still begin with those events.
        """
        from .upkeep.verify import verify

        return verify(self._journal.store, against)

    def backup(self, path: str | os.PathLike[str]) -> "Backup":
        """Write a verified copy, itself a SQLite log, while others go on writing.

        `path` is a new file, or a folder in which one is named after the time.
        """
        from .upkeep.backup import backup

        return backup(self._journal.store, path)

    def erase(
        self,
        *,
        session: str | None = None,
        seq: int | None = None,
        user: str | None = None,
        before: When | None = None,
        dry_run: bool = False,
    ) -> "ErasureReport":
        """Remove for good the content of a `session`, its event `seq`, or a `user`'s sessions.

        `before` picks sessions idle since then, less notes in force and what a live fork builds
        on. Given several, a session must match them all. Backups keep their copies. After
        `ErasureIncomplete` or a crash, the same call finishes the job.
        """
        from .upkeep.erase import erase
        from .upkeep.plan import selection

        return erase(self._journal, selection(session, seq, user, before), dry_run)

    def close(self) -> None:
        """Let go of the database. Nothing is waiting to be written."""
        self._journal.close()


class Session:
    """One conversation, from `Log.session`. It exists from its first event."""

    id: str
    log: Log

    def __init__(self, log: Log, stream: Stream) -> None:
        self.id, self.log, self._stream = stream.id, log, stream

    def __repr__(self) -> str:
        return f"<Session {self.id!r}>"

    @property
    def user_id(self) -> str | None:
        """The user whose session this is, if it has one."""
        return self._stream.user_id()

    def append(
        self,
        *events: Event,
        key: str | None = None,
        expect: int | None = None,
        at: When | None = None,
    ) -> list[Record]:
        """Store the events, all or none, before returning.

        A retry with the same `key` returns the first records, and is refused if its content
        differs or they were erased. `expect` is the last seq seen: if anything but a summary or a
        score came since, this raises `Conflict`. `at` replaces the time.
        """
        if key is not None:
            check_name("key", key)
        if expect is not None:
            check_count("expect", expect)
        if key is None and expect is None and at is None and events and type(events[0]) is Reply:
            return replies.answer(self._stream, events)
        when = None if at is None else moment(at)
        if key is not None:
            return append_once(self._stream, events, key, expect, when)
        return self._stream.append(*events, expect=expect, at=when)

    async def aappend(
        self,
        *events: Event,
        key: str | None = None,
        expect: int | None = None,
        at: When | None = None,
    ) -> list[Record]:
        """`append` without blocking the event loop. If cancelled, it still finishes the write."""
        return await to_its_end(partial(self.append, *events, key=key, expect=expect, at=at))

    def events(self, after: int = 0, last: int | None = None) -> Iterator[Record]:
        """Its records after seq `after`, or only the `last` so many, with those a fork shares."""
        check_count("after", after)
        if last is None:
            return undamaged(self._stream.read(after))
        check_count("last", last)
        newest_first = self._stream.read(after, backward=True, page=min(last, 1024))
        return reversed(list(islice(undamaged(newest_first), last)))

    def system(self, text: str) -> Record:
        """Set the opening instructions. If they are the same already, nothing is appended."""
        return replies.instruct(self._stream, text)

    def user(self, text: str) -> Record:
        """Append what the person said, which begins a run."""
        return self._stream.append(UserTurn(text))[0]

    def reply(
        self, text: str, *, model: str | None = None, usage: Usage | Mapping[str, Any] | None = None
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
        return notes.add(self._stream, Note(text, scope))[0]

    def record(
        self,
        payload: object,
        *,
        format: str | None = None,
        context: replies.HasBasis | None = None,
        request: Mapping[str, Any] | None = None,
    ) -> list[Record]:
        """Append a provider's response, message, list of messages or request body.

        With the `context` that was sent, the reply keeps its duration and a receipt for
        `projections.explain`, and this raises `Conflict` if a user turn, reply, undo or erasure
        came meanwhile. `request` is the rest of what was sent, such as the model and the tools.
        """
        return replies.record(self._stream, payload, format, context, request)

    async def arecord(
        self,
        payload: object,
        *,
        format: str | None = None,
        context: replies.HasBasis | None = None,
        request: Mapping[str, Any] | None = None,
    ) -> list[Record]:
        """`record` without blocking the event loop. If cancelled, it still finishes the write."""
        return await to_its_end(replies.record, self._stream, payload, format, context, request)

    def run(
        self,
        text: str | UserTurn | None = None,
        *,
        key: str | None = None,
        tags: Mapping[str, object] | None = None,
        busy: OnBusy = "wait",
        limits: Limits | None = None,
    ) -> Run:
        """For `with`: begin a run, and record a `Failure` if an exception escapes it.

        With no text it continues the last run, and with a known `key`, the run that has it.
        While another live worker is inside a run of the session, `busy` says what to do:
        "wait" takes turns, "replace" begins at once, and "reject" raises `Busy`. `limits` take
        the place of the log's.
        """
        if key is not None:
            check_name("key", key)
        return Run(self._stream, text, key, tags, busy, limits)

    def capture(self, tags: Mapping[str, object] | None = None) -> "Capture":
        """For `with` or `async with`: record the model calls that the code inside makes.

        It sees the openai, anthropic, google-genai and ollama SDKs. `tags` go on its runs.
        """
        from .capture.recorder import Capture

        return Capture(self._stream.journal, self._stream, tags)

    def child(self, name: str) -> "Session":
        """A sub-agent's session: of the same user, tied to this run and, inside a tool, that call.

        Asking again from the same call or run gives the same session.
        """
        return Session(self.log, branches.child(self._stream, name))

    def call(self, function: Callable[..., Any], arguments: Mapping[str, Any] | None = None) -> Any:
        """Record a call, run it, record the outcome, and return or raise as the function did.

        In a continued run, a call that had finished gives its recorded output instead.
        Await the result if the function is async.
        """
        return call(self._stream, function, arguments)

    def run_tools(
        self, tools: Tools, *, hold: Hold = None, uncertain: OnUncertain = "raise"
    ) -> list[Record]:
        """Run the current run's open calls, each at most once, and return their results.

        `hold` (tool names, or a test of a `PendingCall`) picks calls that wait for `settle`.
        A call that may have run raises `UncertainCall`, or is reported to the model as such. It
        waits while a live worker runs one of the calls, or an equal one.
        """
        return run_tools(self._stream, tools, hold, uncertain)

    async def arun_tools(
        self, tools: Tools, *, hold: Hold = None, uncertain: OnUncertain = "raise"
    ) -> list[Record]:
        """`run_tools` for async and plain functions, concurrently, without blocking the loop."""
        return await arun_tools(self._stream, tools, hold, uncertain)

    def pending(self) -> list[PendingCall]:
        """The calls that have no result, in any run of the history."""
        return outcomes.in_session(self._stream)

    def settle(
        self,
        seq: int,
        *,
        output: Any = msgspec.UNSET,
        error: str | None = None,
        allow: bool | None = None,
    ) -> Record:
        """Record an open call's real `output` or `error`, or `allow` it one try, or deny it.

        Raises `Busy` while a live worker runs it.
        """
        return outcomes.settle(self._stream, seq, output, error, allow)

    def score(
        self, name: str, value: float | str, *, run: int | None = None, comment: str | None = None
    ) -> Record:
        """Rate the current run, or the one numbered `run`, with a number or a word.

        The latest score of a name holds. The model never sees it, and no status changes.
        """
        return score(self._stream, name, value, run, comment)

    def undo(self, runs: int = 1) -> Record:
        """Take the last runs out of the history. The timeline and the reports keep them."""
        return branches.undo(self._stream, runs)

    def fork(self, upto: int | None = None, id: str | None = None) -> "Session":
        """Start a session of the same user that shares this one's events through seq `upto`."""
        if id is not None:
            check_session_id(id)
        return Session(self.log, branches.fork(self._stream, upto, id))


def journal_of(log: Log) -> Journal:
    """What is behind a `Log`, for our own code above this module."""
    return log._journal  # noqa: SLF001


def stream_of(chat: Session) -> Stream:
    """What is behind a `Session`, for our own code above this module."""
    if not isinstance(chat, Session):
        raise InvalidInput(
            f"This needs a session, not a {type(chat).__name__}. Pass log.session(id)."
        )
    return chat._stream  # noqa: SLF001


def open(
    target: str | os.PathLike[str] | None = None,
    *,
    durability: Literal["full", "normal"] = "full",
    read_only: bool = False,
    redact: bool | None = None,
    recover: bool = False,
    timeout: float = 15.0,
    max_event_bytes: int = 32 * 1024 * 1024,
    max_note_chars: int = 500,
    limits: Limits | None = None,
) -> Log:
    """Open a log, creating it if need be.

    `target` is a path, ":memory:" or a URL: by default $KERNEL_LOG, then agent_data/log.db.
    `durability="normal"` is faster, and may lose the last appends if the power fails.
    Secrets are stored sealed, unless `redact` is True (masked for good) or False (as given).
    `recover` verifies the file first, and rebuilds it if it is damaged. `timeout` is the seconds
    to wait for another writer.
    `limits` are for each run.
    """
    # Imported here so that `import kernel` does not pay for SQLAlchemy.
    from .store.base import Options

    if durability not in ("full", "normal"):
        raise InvalidInput(f'durability must be "full" or "normal", not {durability!r}.')
    if not isinstance(timeout, int | float) or not 0 <= timeout <= 86_400:
        raise InvalidInput(f"timeout must be from 0 to 86,400 seconds, not {timeout!r}.")
    if redact is not None and not isinstance(redact, bool):
        raise InvalidInput(f"redact is True or False, or is left out to seal, not {redact!r}.")
    if recover and read_only:
        raise InvalidInput("Recovery writes a fresh log, so it cannot go with read_only=True.")
    check_count("max_event_bytes", max_event_bytes, least=1024)
    check_count("max_note_chars", max_note_chars, least=1)
    check_limits(limits)
    options = Options(durability == "full", read_only, timeout)
    if recover:
        from .upkeep.recover import open_recovered
    store = (open_recovered if recover else open_store)(target, options)
    return Log(Journal(store, Policy(redact, max_event_bytes, max_note_chars, limits)))


def _is_for_readers(record: Record) -> bool:
    """False for the kernel's own notes on how workers and captures ended."""
    return not record.session.startswith((LEFT, CAPTURES))


def approve_note(log: Log, id: int) -> None:
    """Put a held note in force. `id` is from `projections.notes`, or the note's `position`."""
    notes.approve(journal_of(log), id)


def withdraw_note(log: Log, id: int) -> None:
    """Take back a note, in force or held. Its text stays in the log until that is erased."""
    notes.withdraw(journal_of(log), id)


def correct_note(log: Log, id: int, text: str) -> Record:
    """Replace a note, in force or held, with `text`, which is in force at once."""
    return notes.correct(journal_of(log), id, text)
