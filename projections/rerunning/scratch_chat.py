"""`rerun.chat`: the session that a rerun writes to. It is made only if someone asks for it."""

from msgspec.structs import replace

from kernel.capture.http import Ending, MadeResponse, ModelCall, Watcher
from kernel.capture.recorder import Recorder
from kernel.events import Record, Reply
from kernel.journal import blocks
from kernel.log import Session, stream_of
from kernel.runs.replies import basis_of, offered, settings_at

from .fixtures import without_notes
from .progress import Progress
from .recording import RecordedStep
from .scratch import ScratchNotes, log_of


class ScratchChat:
    def __init__(self, progress: Progress) -> None:
        self._progress, self._recording = progress, progress.recording
        self._user = self._recording.chat.user_id
        self._chat: Session | None = None
        self._notes = self._next_notes()
        self._unwritten: list[tuple[ModelCall, MadeResponse]] = []
        # An agent that was captured does not record itself.
        self._captured = any(step.event.request is not None for step in self._recording.steps)
        # The replies that the agent has yet to record, and the last seq that was looked at.
        self._awaited: list[RecordedStep] = []
        self._seen = len(self._recording.before)

    @property
    def chat(self) -> Session:
        with self._progress.lock:
            if self._chat is None:
                before = (replace(r, event=without_notes(r.event)) for r in self._recording.before)
                log = log_of(before, self._user)
                self._chat = log.session(self._recording.chat.id, user=self._user)
                self._given = ScratchNotes(self._chat)
                self._given.become(self._notes)
                stream = stream_of(self._chat)
                self._recorder = Recorder(stream.journal, stream, None)
                self._write()
            return self._chat

    def took(self, step: RecordedStep, call: ModelCall, answer: MadeResponse) -> None:
        if self._captured:
            self._unwritten.append((call, answer))
        if step.chat is self._recording.chat and isinstance(step.event, Reply):
            self._awaited += [] if self._captured else [step]
            self._notes = self._next_notes()
        if self._chat:
            self._given.become(self._notes)
            self._write()

    def watch(self, call: ModelCall) -> Watcher | None:
        """For a request that is really sent."""
        return self._recorder.model(call) if self._captured and self.chat else None

    def has_own_loop(self) -> bool:
        """Whether the agent is in a run of the session, or has just built its context."""
        if self._chat is None:
            return False
        stream, basis = stream_of(self._chat), basis_of(offered())
        built = basis and basis.session == stream.id and basis.receipt.seen == stream.now().seq
        return bool(built or blocks.around(stream.journal, stream.id))

    def check_settings(self) -> None:
        """Compare the settings that the agent stored with each reply to the recorded ones."""
        if self._chat is None or not self._awaited or self._progress.first:
            return
        stream = stream_of(self._chat)
        for record in stream.read(self._seen):
            self._seen = record.seq
            if isinstance(record.event, Reply) and self._awaited:
                step = self._awaited.pop(0)
                old = settings_at(stream_of(step.chat).at(step.record.seq))
                new = old and settings_at(stream.at(record.seq))
                for found in self._progress.comparer.settings(old, new) if new else ():
                    self._progress.differs(step.chat.id, step.record.seq, found)

    def _next_notes(self) -> list[Record]:
        recording = self._recording
        due = (step for step in recording.steps if not step.used and step.chat is recording.chat)
        step = next(due, None)
        return recording.notes_for(step) if step or not self._progress.taken else self._notes

    def _write(self) -> None:
        for call, answer in self._unwritten:
            if watch := self._recorder.model(call):
                watch.ended(Ending(answer.status, answer.content, 0.0, error=answer.error))
        self._unwritten.clear()
