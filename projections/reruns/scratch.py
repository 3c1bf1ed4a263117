"""`rerun.chat`: the session that a rerun writes to. It is made only if someone needs it."""

from collections.abc import Iterator

from msgspec.structs import replace

from kernel.capture.http import Ending, MadeResponse, ModelCall
from kernel.capture.recorder import Recorder
from kernel.events import Note, Record, Reply, Retraction
from kernel.formats.payloads import Json
from kernel.journal import blocks
from kernel.log import Session, journal_of, stream_of
from kernel.runs.notes import note_of, notebook
from kernel.runs.replies import basis_of, offered, settings_at

from .fixtures import by_age, log_of, without_notes
from .playback import Playback
from .recording import RecordedStep


class Scratch:
    """An agent on the kernel's loop or an adapter writes to it. For any other, a `recorder` does.

    If the new run is to be `kept`, it is written from its first step on.
    """

    def __init__(self, playback: Playback, *, kept: bool) -> None:
        self._playback, self._recording, self._kept = playback, playback.recording, kept
        # Read now, since a fixture's log is closed when the block ends.
        self._user = self._recording.chat.user_id
        self._chat: Session | None = None
        self.recorder: Recorder | None = None
        self._captured = any(step.event.request is not None for step in self._recording.steps)
        # The notes that the next step needs, those that were last given, and their copies here.
        self._notes = self._next_notes()
        self._given: list[Record] = []
        self._copies: list[Record] = []
        # The replies that the agent has yet to record, and the last seq that was looked at.
        self._awaited: list[RecordedStep] = []
        self._seen = len(self._recording.before)

    @property
    def chat(self) -> Session:
        with self._playback.lock:
            return self._chat or self._open()

    def begin_step(self) -> None:
        """Before a model call or a marked tool."""
        with self._playback.lock:
            if self._kept and not self._chat:
                self._captured = True  # An agent that has not asked for it does not write to it.
                self._open()

    def took(self, step: RecordedStep, call: ModelCall, answer: MadeResponse) -> None:
        """For a request that the recording has answered."""
        if self.recorder:
            self.recorder.model(call)
            call.response.tell(Ending(answer.status, answer.content, 0.0, error=answer.error))
        if step.chat is self._recording.chat and isinstance(step.event, Reply):
            self._awaited += [] if self._captured else [step]
            self._notes = self._next_notes()
            self._give_notes()

    def sent(self, call: ModelCall) -> None:
        """For a request that goes to the real model."""
        if self._captured and self.chat and self.recorder:
            self.recorder.model(call)

    def has_own_loop(self) -> bool:
        """Whether the agent is in a run of the session, or has just built its context."""
        if self._chat is None:
            return False
        stream, basis = stream_of(self._chat), basis_of(offered())
        built = basis and basis.session == stream.id and basis.receipt.seen == stream.now().seq
        return bool(built or blocks.around(stream.journal, stream.id))

    def stored_settings(self) -> Iterator[tuple[RecordedStep, Json, Json]]:
        """For each reply that the agent has stored since, the recorded settings and its own."""
        if not (self._chat and self._awaited):
            return
        for record in (stream := stream_of(self._chat)).read(self._seen):
            self._seen = record.seq
            if isinstance(record.event, Reply) and self._awaited:
                step = self._awaited.pop(0)
                stored = settings_at(stream_of(step.chat).at(step.record.seq))
                old = step.setup.settings if step.setup else stored
                if new := old and settings_at(stream.at(record.seq)):
                    yield step, old, new

    def _open(self) -> Session:
        recording, user, id = self._recording, self._user, self._recording.chat.id
        # Captured steps that were taken already are as the recording has them.
        ends = [
            s.record.seq + len(s.calls) for s in self._playback.taken if s.chat is recording.chat
        ]
        ends += [call.ended for call in recording.calls if call.used and call.session == id]
        past = recording.records[: max([len(recording.before), *(ends if self._captured else ())])]
        log = log_of((replace(record, event=without_notes(record.event)) for record in past), user)
        self._chat = chat = log.session(id, user=user)
        if self._captured:
            self.recorder = Recorder(journal_of(log), stream_of(chat))
        self._give_notes()
        return chat

    def _next_notes(self) -> list[Record]:
        recording = self._recording
        step = next((s for s in self._playback.unused() if s.chat is recording.chat), None)
        return recording.notes_for(step) if step or not self._playback.taken else self._notes

    def _give_notes(self) -> None:
        """The notes change as they did in the recording."""
        if self._chat and self._notes != self._given:
            gone = [Retraction(r.seq, r.seq, note_of(r).scope) for r in self._copies]
            new = [Note(n.text, n.scope) for n in map(note_of, sorted(self._notes, key=by_age))]
            book = notebook(journal_of(self._chat.log), self._chat.user_id)
            self._given, self._copies = self._notes, book.append(*gone, *new)[len(gone) :]
