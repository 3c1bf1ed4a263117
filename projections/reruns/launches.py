"""What `kernel capture` puts around a program: it begins a capture, or resumes one that died.

The starts of a captured command: which sessions each wrote to, and whether it died.

They are kept in a reserved session for each command, or for each named session. It holds ids and
seqs, and its own id is a hash, so nothing of a command line is stored.
"""

import secrets
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Self

from msgspec import Struct

from kernel.capture.http import handled_by, never_raising
from kernel.capture.recorder import Recorder
from kernel.errors import KernelError, StorageError
from kernel.events import Record, State, ToolStarted
from kernel.inputs import CAPTURES, UNOWNED, hashed
from kernel.journal import family
from kernel.journal.journal import Journal
from kernel.journal.stream import Stream
from kernel.log import Log, journal_of, stream_of
from kernel.polling import tries
from kernel.runs import workers as crashes

if TYPE_CHECKING:
    from .resume import Resumer


class Launch(Struct):
    """One start of a command, with any resumptions of it. It holds the mark `seq` while it lives.

    `sessions` gives the seq at which it found each. It has `left` if it was not killed, and did
    not fail, but may not have finished. It is `incomplete` if a marked tool ran unrecorded.
    """

    seq: int
    user: str
    sessions: dict[str, int] = {}
    left: bool = False
    incomplete: bool = False
    ended: bool = False


class Supervised:
    """For `with`. `resume` is True or False if the user has said, and `say` tells them of it."""

    def __init__(
        self,
        log: Log,
        command: list[str],
        *,
        session: str | None,
        user: str | None,
        tags: Mapping[str, object] | None,
        resume: bool | None,
        live_tools: Collection[str],
        say: Callable[[str], None],
    ) -> None:
        self._log, self._journal, self._user = log, journal_of(log), user
        self._root = None if session is None else stream_of(log.session(session, user=user))
        self._resume, self._live_tools, self._say = resume, live_tools, say
        self.recorder = Recorder(self._journal, self._root, tags, user, supervisor=self)
        self._launches = Launches(self._journal, command, session)
        self._resumer: Resumer | None = None
        self._marks, self._hooked, self._lock = ExitStack(), ExitStack(), threading.RLock()
        self._unowned: Stream | None = None

    @property
    def stopped(self) -> KernelError | None:
        """Why the program was not allowed to go on."""
        return (self._resumer and self._resumer.stopped) or self.recorder.exceeded

    def __enter__(self) -> Self:
        if self._root:
            self._root.now()  # Raises if it is another user's.
        # A named session has one user, whether or not the command says who that is.
        with self._launches.dead(None if self._root else self._user) as dead:
            dead.sort(key=lambda launch: not launch.sessions)
            if dead and self._is_to_resume(dead):
                self._resumer = self._resumer_of(dead[0])
            if self._resumer:
                self._launch = self._launches.take(dead[0], self._marks)
            else:
                self._begin(dead)
        self._hooked.enter_context(handled_by(self._resumer or self.recorder, every_thread=True))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._hooked.close()
        with self._marks:
            if self._resumer and self._resumer.stopped:
                self.recorder.presence.end(on_purpose=False)  # Its runs are as crashed as before.
                self.recorder.finish(None)
            else:
                self.recorder.finish(error)
            if self._resumer:
                self._resumer.report()
            if self.stopped:
                raise self.stopped
            with never_raising("The end of a capture"):
                self._end(error)

    def writes_to(self, stream: Stream, after: int) -> None:
        with self._lock:
            if stream.id not in self._launch.sessions:
                self._launches.note(self._launch, sessions={stream.id: after})

    def home_of_unowned(self, *, mixes_users: bool) -> Stream | None:
        with self._lock:
            if mixes_users:
                # Erasing the user that the call was made for would not reach it.
                if not self._launch.incomplete:
                    self._launches.note(self._launch, incomplete=True)
                return None
            if not self._unowned:
                id = next(filter(is_unowned, self._launch.sessions), None) or new_unowned()
                self.writes_to(stream := Stream(self._journal, id, self._user), 0)
                self._unowned = stream
            return self._unowned

    def _begin(self, dead: list[Launch]) -> None:
        for launch in dead:
            # A named session may be a loop's or an adapter's, which can still be resumed.
            for id in () if self._root else launch.sessions:
                crashes.give_up(Stream(self._journal, id))
            self._launches.note(launch, ended=True)
        self._launch = self._launches.begin(None if self._root else self._user, self._marks)
        if self._root:
            self.writes_to(self._root, self._root.now().seq)

    def _begin_anew(self) -> None:
        with self._launches.dead(None):
            self._begin([self._launch])

    def _end(self, error: BaseException | None) -> None:
        is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
        streams = (Stream(self._journal, id) for id in self.recorder.written)
        if is_clean and not any(_status(stream) == "unfinished" for stream in streams):
            self._launches.note(self._launch, ended=True)
        elif is_clean or isinstance(error, KeyboardInterrupt | EOFError):
            # That is also how a person leaves a chat.
            self._launches.note(self._launch, left=True)

    def _is_to_resume(self, dead: list[Launch]) -> bool:
        if self._resume is not None:
            return self._resume
        if self._root:
            return not dead[0].left or self._is_half_done(dead[0])
        if any(map(self._is_half_done, dead)):
            raise KernelError(
                "This command last died after a tool had started, and starting over could run "
                "that again. Pass --resume to go on from where it was, or --fresh to start over."
            )
        return False

    def _is_half_done(self, launch: Launch) -> bool:
        streams = {Stream(self._journal, id): after for id, after in launch.sessions.items()}
        if launch.left and all(_status(stream) == "completed" for stream in streams):
            return False
        return launch.incomplete or any(_started_a_tool(*each) for each in streams.items())

    def _resumer_of(self, launch: Launch) -> "Resumer | None":
        from .recording import Recording
        from .resume import Resumer

        if launch.incomplete:
            raise KernelError(
                "The capture that died served several users, and ran a tool that it could not tie "
                "to one of them. Resuming could run that again. Pass --fresh to start over."
            )
        if not (recording := Recording.of_sessions(self._log, launch.sessions, ())):
            return None
        if self._root and not all(step.asked for step in recording.steps):
            return None  # The kernel's loop or an adapter has the session, and resumes by itself.
        if recording.lost and not self._resume:
            return None
        for record in recording.lost[:1]:
            raise KernelError(
                f'Event {record.seq} of session "{record.session}" is erased or damaged, so the '
                "capture that died cannot be resumed. Pass --fresh to start over."
            )
        declined = None if self._resume else self._begin_anew
        return Resumer(
            recording, launch.sessions, self.recorder, self._live_tools, self._say, declined
        )


def _status(stream: Stream) -> str:
    state = stream.now().state
    return state.status if state.turn or state.calls.open else "completed"


def _started_a_tool(stream: Stream, after: int) -> bool:
    below = (Stream(stream.journal, id) for id in family.descendants(stream.journal, stream.id))
    parts = [stream.read(after), *(child.read() for child in below)]
    return any(type(record.event) is ToolStarted for part in parts for record in part)


class Launches:
    def __init__(self, journal: Journal, command: list[str], session: str | None = None) -> None:
        self._stream = Stream(journal, CAPTURES + hashed(session or command))

    @contextmanager
    def dead(self, user: str | None) -> Iterator[list[Launch]]:
        """This user's, latest first. No other process begins or takes one during the block."""
        store, id = self._stream.store, self._stream.id
        for _ in tries(max(store.options.timeout, 60)):
            with store.mark(id, 0) as ours:
                if ours:
                    own = (one for one in reversed(self._open()) if one.user == hashed(user))
                    yield [one for one in own if not store.is_marked(id, one.seq)]
                    return
        raise StorageError("Another capture of this command is still starting. Try again.")

    def begin(self, user: str | None, marks: ExitStack) -> Launch:
        oldest = min((one.seq for one in self._open()), default=0)
        began = State("kernel", "began", {"oldest": oldest, "user": hashed(user)})
        (record,) = self._stream.append(began)
        return self.take(Launch(record.seq, hashed(user)), marks)

    def take(self, launch: Launch, marks: ExitStack) -> Launch:
        marks.enter_context(self._stream.store.mark(self._stream.id, launch.seq))
        if launch.left:
            self.note(launch, left=False)
        return launch

    def note(self, launch: Launch, **changes: Any) -> None:
        self._stream.append(State("kernel", "changed", {"launch": launch.seq, **changes}))
        _change(launch, changes)

    def latest(self) -> Launch | None:
        """The last that recorded anything."""
        wrote = (data for _, data in self._read(0, backward=True) if "sessions" in data)
        last = next(wrote, None)
        return next(iter(self._since(last["launch"])), None) if last else None

    def _open(self) -> list[Launch]:
        """Each start says how far back the open ones go, so the rest are never read again."""
        for record, data in self._read(0, backward=True):
            if "oldest" in data:
                return [one for one in self._since(data["oldest"] or record.seq) if not one.ended]
        return []

    def _since(self, seq: int) -> list[Launch]:
        found: dict[int, Launch] = {}
        for record, data in self._read(seq - 1):
            if "oldest" in data:
                found[record.seq] = Launch(record.seq, data["user"])
            elif launch := found.get(data["launch"]):
                _change(launch, data)
        return list(found.values())

    def _read(self, after: int, *, backward: bool = False) -> Iterator[tuple[Record, Any]]:
        records = self._stream.read(after, backward=backward)
        return ((r, r.event.data) for r in records if isinstance(r.event, State))


def new_unowned() -> str:
    """The id of a session for the calls of marked tools that no one conversation owns."""
    return f"{UNOWNED}{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(6)}"


def is_unowned(session: str) -> bool:
    return session.startswith(UNOWNED)


def _change(launch: Launch, changes: dict[str, Any]) -> None:
    launch.sessions.update(changes.get("sessions", {}))
    for name in changes.keys() & {"left", "incomplete", "ended"}:
        setattr(launch, name, changes[name])
