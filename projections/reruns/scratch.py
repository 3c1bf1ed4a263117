"""`rerun.chat`: the session that a rerun writes to. It is made only if someone needs it."""

from collections.abc import Sequence

from msgspec.structs import replace

from kernel.capture.http import Ending, MadeResponse, ModelCall, Watcher
from kernel.capture.recorder import Recorder
from kernel.events import Note, Record, Reply, Retraction
from kernel.journal import blocks
from kernel.log import Session, journal_of, stream_of
from kernel.runs.notes import note_of, notebook
from kernel.runs.replies import basis_of, offered, settings_at

from .fixtures import by_age, log_of, without_notes
from .progress import Progress
from .recording import RecordedStep


class Scratch:
    """An agent on the kernel's loop or an adapter writes to it. For any other, a `recorder` does.

    If the new run is to be `kept`, it is written from its first step on.
    """

    def __init__(self, progress: Progress, *, kept: bool) -> None:
        self._progress, self._recording, self._kept = progress, progress.recording, kept
        # Read now, since a fixture's log is closed when the block ends.
        self._user = self._recording.chat.user_id
        self._chat: Session | None = None
        self.recorder: Recorder | None = None
        self._captured = any(step.event.request is not None for step in self._recording.steps)
        # The notes that the next step needs, those that were last given, and their copies here.
        self._notes = self._next_notes()
        self._given: Sequence[Record] = []
        self._copies: list[Record] = []
        # The replies that the agent has yet to record, and the last seq that was looked at.
        self._awaited: list[RecordedStep] = []
        self._seen = len(self._recording.before)

    @property
    def chat(self) -> Session:
        with self._progress.lock:
            return self._chat or self._open()

    def begin_step(self) -> None:
        """Before a model call or a marked tool."""
        with self._progress.lock:
            if self._kept and not self._chat:
                self._captured = True  # An agent that has not asked for it does not write to it.
                self._open()

    def took(self, step: RecordedStep, call: ModelCall, answer: MadeResponse) -> None:
        if self.recorder and (watch := self.recorder.model(call)):
            watch.ended(Ending(answer.status, answer.content, 0.0, error=answer.error))
        if step.chat is self._recording.chat and isinstance(step.event, Reply):
            self._awaited += [] if self._captured else [step]
            self._notes = self._next_notes()
            self._give_notes()

    def watch(self, call: ModelCall) -> Watcher | None:
        """For a request that is really sent."""
        recorder = self._captured and self.chat and self.recorder
        return recorder.model(call) if recorder else None

    def has_own_loop(self) -> bool:
        """Whether the agent is in a run of the session, or has just built its context."""
        if self._chat is None:
            return False
        stream, basis = stream_of(self._chat), basis_of(offered())
        built = basis and basis.session == stream.id and basis.receipt.seen == stream.now().seq
        return bool(built or blocks.around(stream.journal, stream.id))

    def check_settings(self) -> None:
        """Compare the settings that the agent stored with each reply to the recorded ones."""
        progress = self._progress
        if self._chat is None or not self._awaited or progress.first:
            return
        stream = stream_of(self._chat)
        for record in stream.read(self._seen):
            self._seen = record.seq
            if not (isinstance(record.event, Reply) and self._awaited):
                continue
            step = self._awaited.pop(0)
            stored = settings_at(stream_of(step.chat).at(step.record.seq))
            old = step.setup.settings if step.setup else stored
            new = old and settings_at(stream.at(record.seq))
            for found in progress.comparer.settings(old, new) if new else ():
                if progress.renews:
                    was, wanted = progress.setups[step]
                    progress.needs(step, was, replace(wanted, settings=new))
                else:
                    progress.differs(*step.place, found)

    def _open(self) -> Session:
        recording, user = self._recording, self._user
        past = (
            replace(r, event=without_notes(r.event)) for r in recording.records[: self._reach()]
        )
        self._chat = chat = log_of(past, user).session(recording.chat.id, user=user)
        if self._captured:
            self.recorder = Recorder(journal_of(chat.log), stream_of(chat), None)
        self._give_notes()
        return chat

    def _reach(self) -> int:
        """The last seq to copy. Captured steps that were taken are as the recording has them."""
        recording, seqs = self._recording, []
        if self._captured:
            own = (step for step in self._progress.taken if step.chat is recording.chat)
            seqs += [step.record.seq + len(step.calls) for step in own]
            seqs += [c.ended for c in recording.calls if c.used and c.session == recording.chat.id]
        return max([len(recording.before), *seqs])

    def _next_notes(self) -> list[Record]:
        recording = self._recording
        step = next((s for s in self._progress.unused() if s.chat is recording.chat), None)
        return recording.notes_for(step) if step or not self._progress.taken else self._notes

    def _give_notes(self) -> None:
        """The notes change as they did in the recording."""
        if self._chat and self._notes != self._given:
            gone = [Retraction(r.seq, r.seq, note_of(r).scope) for r in self._copies]
            new = [Note(n.text, n.scope) for n in map(note_of, sorted(self._notes, key=by_age))]
            book = notebook(journal_of(self._chat.log), self._chat.user_id)
            self._given, self._copies = self._notes, book.append(*gone, *new)[len(gone) :]
