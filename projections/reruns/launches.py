"""The launches of a captured command, by which `kernel capture` finds and resumes one that died.

They are kept in a reserved session for each command, or for each named session. It holds ids and
seqs, and its own id is a hash, so nothing of a command line is stored.
"""

import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from msgspec import Struct

from kernel.capture import (
    Captured,
    MarkedCall,
    Recorder,
    Unasked,
    handled_by,
    is_clean_exit,
    never_raising,
    new_session_id,
)
from kernel.errors import KernelError, StorageError
from kernel.events import State, ToolStarted
from kernel.inputs import CAPTURES, UNOWNED, hashed
from kernel.journal import Stream, descendants
from kernel.log import Log, journal_of, stream_of
from kernel.polling import tries
from kernel.runs import give_up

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

    def change(self, changes: dict[str, Any]) -> None:
        self.sessions.update(changes.get("sessions", {}))
        for name in changes.keys() & {"left", "incomplete", "ended"}:
            setattr(self, name, changes[name])


class Supervised(Recorder):
    """For `with` around a whole program. `resume` is True or False if the user has said."""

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
    ) -> None:
        root = None if session is None else stream_of(log.session(session, user=user))
        super().__init__(journal_of(log), root, tags, user)
        self._log, self._resume, self._live_tools = log, resume, live_tools
        # A named session has one user, whether or not the command says who that is.
        self._launches, self._whose = (
            _book(log, session or command),
            hashed(None if root else user),
        )
        self._resumer: Resumer | None = None
        self._marks, self._hooked, self._noting = ExitStack(), ExitStack(), threading.RLock()

    @property
    def stopped(self) -> KernelError | None:
        """Why the program was not allowed to go on."""
        return (self._resumer and self._resumer.stopped) or self.exceeded

    def __enter__(self) -> Self:
        if self.root:
            self.root.now()  # Raises if it is another user's.
        with self._dead() as dead:
            if dead and self._is_to_resume(dead):
                self._resumer = self._resumer_of(dead[0])
            if self._resumer:
                self._take(dead[0])
            else:
                self._start_over(dead)
        self._hooked.enter_context(handled_by(self._resumer or self, every_thread=True))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._hooked.close()
        with self._marks:
            if was_refused := self._resumer and self._resumer.stopped:
                self.presence.end(on_purpose=False)  # Its runs are as crashed as before.
            self.finish(None if was_refused else error)
            if self._resumer:
                self._resumer.report()
            if self.stopped:
                raise self.stopped
            with never_raising("The end of a capture"):
                statuses = (_status(Stream(self.journal, id)) for id in self.written)
                if is_clean_exit(error) and "unfinished" not in statuses:
                    self._note(self._launch, ended=True)
                elif is_clean_exit(error) or isinstance(error, KeyboardInterrupt | EOFError):
                    self._note(self._launch, left=True)  # That is how a person leaves a chat.

    def writes_to(self, stream: Stream, after: int) -> None:
        with self._noting:
            if not (self.root or stream.id in self._launch.sessions):
                self._note(self._launch, sessions={stream.id: after})

    def unowned_attempt(self, call: MarkedCall) -> Captured | None:
        with self._noting:
            if self.mixes_users:
                # It is not recorded, since erasing the user that it is for would not reach it.
                if not self._launch.incomplete:
                    self._note(self._launch, incomplete=True)
                return None
            return Unasked(self._unowned, call)

    @cached_property
    def _unowned(self) -> Stream:
        earlier = (id for id in self._launch.sessions if id.startswith(UNOWNED))
        id = next(earlier, None) or new_session_id(UNOWNED)
        self.writes_to(stream := Stream(self.journal, id, self.user), 0)
        return stream

    @contextmanager
    def _dead(self) -> Iterator[list[Launch]]:
        """This user's dead launches. No other process begins or takes one during the block."""
        store, id = self._launches.store, self._launches.id
        for _ in tries(max(store.options.timeout, 60)):
            with store.mark(id, 0) as ours:
                if ours:
                    own = (one for one in _open(self._launches) if one.user == self._whose)
                    dead = (one for one in own if not store.is_marked(id, one.seq))
                    # First comes the latest that recorded anything.
                    yield sorted(dead, key=lambda one: (not one.sessions, -one.seq))
                    return
        raise StorageError("Another capture of this command is still starting. Try again.")

    def _start_over(self, dead: list[Launch]) -> None:
        for launch in dead:
            # A named session may be a loop's or an adapter's, which can still be resumed.
            for id in () if self.root else launch.sessions:
                give_up(Stream(self.journal, id))
            self._note(launch, ended=True)
        oldest = min((one.seq for one in _open(self._launches)), default=0)
        began = State("kernel", "began", {"oldest": oldest, "user": self._whose})
        self._take(Launch(self._launches.append(began)[0].seq, self._whose))
        if self.root:
            self._note(self._launch, sessions={self.root.id: self.root.now().seq})

    def _decline(self) -> None:
        with self._dead():
            self._start_over([self._launch])

    def _take(self, launch: Launch) -> None:
        self._marks.enter_context(self._launches.store.mark(self._launches.id, launch.seq))
        self._launch = launch
        if launch.left:
            self._note(launch, left=False)

    def _note(self, launch: Launch, **changes: Any) -> None:
        self._launches.append(State("kernel", "changed", {"launch": launch.seq, **changes}))
        launch.change(changes)

    def _is_to_resume(self, dead: list[Launch]) -> bool:
        if self._resume is not None:
            return self._resume
        if self.root:
            return not dead[0].left or self._is_half_done(dead[0])
        if any(map(self._is_half_done, dead)):
            raise KernelError(
                "This command last died after a tool had started, and starting over could run "
                "that again. Pass --resume to go on from where it was, or --fresh to start over."
            )
        return False

    def _is_half_done(self, launch: Launch) -> bool:
        streams = {Stream(self.journal, id): after for id, after in launch.sessions.items()}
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
        recording = Recording.of_sessions(self._log, launch.sessions, ())
        if not recording or (recording.lost and not self._resume):
            return None
        if self.root and not all(step.asked for step in recording.steps):
            return None  # The kernel's loop or an adapter has the session, and resumes by itself.
        for record in recording.lost[:1]:
            raise KernelError(
                f'Event {record.seq} of session "{record.session}" is erased or damaged, so the '
                "capture that died cannot be resumed. Pass --fresh to start over."
            )
        declined = None if self._resume else self._decline
        return Resumer(recording, launch.sessions, self, self._live_tools, declined)


def last_sessions(log: Log, command: list[str]) -> dict[str, int]:
    """The `sessions` of the command's last launch that recorded anything."""
    launches = _book(log, command)
    wrote = (data["launch"] for _, data in _read(launches, backward=True) if "sessions" in data)
    found = _since(launches, seq) if (seq := next(wrote, 0)) else []
    return found[0].sessions if found else {}


def _book(log: Log, name: str | list[str]) -> Stream:
    return Stream(journal_of(log), CAPTURES + hashed(name))


def _open(launches: Stream) -> list[Launch]:
    """Each start says how far back the open ones go, so the rest are never read again."""
    starts = (
        data["oldest"] or at for at, data in _read(launches, backward=True) if "oldest" in data
    )
    return [one for one in _since(launches, next(starts, 1)) if not one.ended]


def _since(launches: Stream, first: int) -> list[Launch]:
    found: dict[int, Launch] = {}
    for seq, data in _read(launches, first - 1):
        if "oldest" in data:
            found[seq] = Launch(seq, data["user"])
        elif launch := found.get(data["launch"]):
            launch.change(data)
    return list(found.values())


def _read(launches: Stream, after: int = 0, *, backward: bool = False) -> Iterator[tuple[int, Any]]:
    records = launches.read(after, backward=backward)
    return ((r.seq, r.event.data) for r in records if isinstance(r.event, State))


def _status(stream: Stream) -> str:
    state = stream.now().state
    return state.status if state.turn or state.calls.open else "completed"


def _started_a_tool(stream: Stream, after: int) -> bool:
    below = (Stream(stream.journal, id) for id in descendants(stream.journal, stream.id))
    parts = [stream.read(after), *(child.read() for child in below)]
    return any(type(record.event) is ToolStarted for part in parts for record in part)
