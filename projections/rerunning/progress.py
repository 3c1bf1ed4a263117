"""How far a rerun has come: what it has used of the recording, and where it left that."""

import threading
from collections.abc import Collection

from kernel.errors import Diverged
from kernel.events import Event

from .comparing import Comparer, Mismatch
from .recording import RecordedStep, Recording

_SAYINGS = {
    "extra step": "the agent took a step that was not recorded",
    "unused step": "the agent did not take this recorded step",
    "erased": "this step needs an event that was erased",
    "damaged": "this event is damaged",
    "system": "the system prompt differs",
    "user": "a user message differs",
    "reply": "an assistant message differs",
    "tool_call": "a call in the request differs",
    "tool_result": "a tool's result differs",
    "arguments": "a tool was called with other arguments",
    "no result": "this call has no recorded result. Name its tool in live_tools to run it",
    "unguarded": "the model may ask for a tool that would really run. Put @kernel.tool on a "
    "function of that name, run it through rerun.chat, or name it in live_tools",
}


class Progress:
    """`taken` has the steps that were handed over, and `events` what the new run has done.

    `first` is the first difference, and `stopped` the one that ended the rerun. Change them only
    with `lock` held.
    """

    def __init__(
        self, recording: Recording, comparer: Comparer, live: bool, live_tools: Collection[str]
    ) -> None:
        self.recording, self.comparer = recording, comparer
        self.live, self.live_tools = live, live_tools
        self.lock = threading.RLock()
        self.taken: list[RecordedStep] = []
        self.events: list[Event] = []
        self.first: Diverged | None = None
        self.stopped: Diverged | None = None

    def differs(self, session: str, seq: int, found: Mismatch, *, stop: bool = False) -> None:
        """Report a difference. It is raised, unless the rerun is live and need not `stop`."""
        saying = _SAYINGS.get(found.field, f'the setting "{found.field}" differs')
        error = Diverged(
            f'Diverged at event {seq} of session "{session}": {saying}.\n{found.diff}'.rstrip(),
            session=session,
            seq=seq,
            field=found.field,
            diff=found.diff,
        )
        self.first = self.first or error
        if stop or not self.live:
            self.stopped = self.stopped or error
        self.require_going()

    def extra(self, diff: str) -> None:
        """Report an unrecorded step, at the one that was due or else at the recording's end."""
        record = next((s.record for s in self.recording.steps if not s.used), None)
        place = (record.session, record.seq) if record else self.end
        self.differs(*place, Mismatch("extra step", diff))

    @property
    def end(self) -> tuple[str, int]:
        return self.recording.chat.id, self.recording.last

    def end_now(self) -> None:
        session, seq = self.end
        self.stopped = self.stopped or Diverged(
            f'The rerun of session "{session}" has ended, and a thread or task that began in it '
            "took another step. Wait for it inside the block.",
            session=session,
            seq=seq,
            field="extra step",
            diff="",
        )

    def require_going(self) -> None:
        if self.stopped:
            raise self.stopped
