"""How far a rerun has come: what it has used of the recording, and how it differs from that."""

import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from msgspec import Struct

from kernel.errors import Diverged
from kernel.events import Event, Failure, Reply, ToolCall, ToolResult
from kernel.redaction.masking import mask
from kernel.store.codec import dump

from .compare import Comparer, Mismatch, described, diff
from .recording import RecordedStep, Recording, Setup

_MOST_ANSWERS = 5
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

    `first` is the first difference, and `stopped` the one that ended the rerun. While it `renews`
    a fixture, a new prompt or setting is no difference: `setups` has each step's stored
    setup and the one that it needs. Change these only with `lock` held.
    """

    def __init__(
        self,
        recording: Recording,
        comparer: Comparer,
        live_tools: Collection[str],
        *,
        live: bool,
        renews: bool,
    ) -> None:
        self.recording, self.comparer = recording, comparer
        self.live, self.live_tools, self.renews = live, live_tools, renews
        self.lock = threading.RLock()
        self.taken: list[RecordedStep] = []
        self.events: list[Event] = []
        self.first: Diverged | None = None
        self.stopped: Diverged | None = None
        self.setups: dict[RecordedStep, tuple[Setup, Setup]] = {}
        self.outdated = False
        self._distinct: dict[bytes, Setup] = {}

    def unused(self) -> Iterator[RecordedStep]:
        return (step for step in self.recording.steps if not step.used)

    def needs(self, step: RecordedStep, stored: Setup, wanted: Setup) -> None:
        """Note the setup of a step, for an update. Steps that have the same share one copy."""
        stored, wanted = (self._distinct.setdefault(dump(one), one) for one in (stored, wanted))
        self.setups[step] = stored, wanted
        self.outdated |= wanted != (step.setup or stored)

    def differs(
        self, session: str, seq: int, found: Mismatch, *, stop: bool = False, saying: str = ""
    ) -> None:
        """Report a difference. It is raised, unless the rerun is live and need not `stop`."""
        saying = saying or _SAYINGS.get(found.field, f'the setting "{found.field}" differs')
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
        self.differs(*self.due, Mismatch("extra step", diff))

    def left_out(self, unseen: Collection[str]) -> tuple[str, int, Mismatch] | None:
        """The first recorded step or call that was not taken, but for calls to `unseen` tools."""
        unused: list[tuple[str, int, list[Event]]] = [
            (call.session, call.seq, [call.made])
            for call in self.recording.calls
            if call.claimed and not call.used and call.made.name not in unseen
        ]
        if step := next(self.unused(), None):
            unused.append((*step.place, [step.event, *(call.made for call in step.calls)]))
        if not unused:
            return None
        # Those of one session by seq, and the calls of a step that was not taken after it.
        last = unused[-1][0]
        session, seq, events = min(unused, key=lambda one: (one[0] != last, one[1]))
        return session, seq, Mismatch("unused step", diff(described(events), ""))

    @property
    def due(self) -> tuple[str, int]:
        """Where to report what was not recorded: at the next step, or at the recording's end."""
        return next((step.place for step in self.unused()), self.end)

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


class Tally(Struct, frozen=True):
    """A run's tool `calls`, the `errors` of its tools and model, last `answer`, and `tokens`."""

    calls: list[str]
    errors: list[str]
    answer: str
    tokens: int


class Changes(Struct, frozen=True):
    """The `recorded` run beside the `new` one, and the `first` difference, if there was one.

    It is true if anything differs, and prints as a short report.
    """

    recorded: Tally
    new: Tally
    first: Diverged | None

    def __bool__(self) -> bool:
        return self.first is not None

    def __str__(self) -> str:
        return f"{self.first}\n{report([self.recorded], [self.new])}" if self else "No change."


def tally(events: Iterable[Event]) -> Tally:
    calls, errors, answer, tokens = [], [], "", 0
    for event in events:
        if isinstance(event, ToolCall):
            calls.append(described([event]))
        elif isinstance(event, Failure):
            errors.append(mask(event.error))
        elif isinstance(event, ToolResult) and event.failed:
            errors.append(mask(event.text))
        elif isinstance(event, Reply):
            answer = event.text
            tokens += event.usage.input + event.usage.output if event.usage else 0
    return Tally(calls, errors, mask(answer), tokens)


def report(recorded: Sequence[Tally], new: Sequence[Tally]) -> str:
    """What changed, over all of these runs together."""
    lines = []
    for name in ("calls", "errors"):
        was, now = (Counter(x for t in side for x in getattr(t, name)) for side in (recorded, new))
        lines.append(f"{name}: {was.total():,} -> {now.total():,}")
        lines.append(diff("\n".join((was - now).elements()), "\n".join((now - was).elements())))
    pairs = zip(recorded, new, strict=True)
    changed = [found for was, now in pairs if (found := diff(was.answer, now.answer))]
    if len(new) == 1:
        lines.append("answer:" if changed else "answer: the same")
    else:
        lines.append(f"answers: {len(changed):,} of {len(new):,} differ")
    before, after = (sum(each.tokens for each in side) for side in (recorded, new))
    lines += [*changed[:_MOST_ANSWERS], f"tokens: {before:,} -> {after:,}"]
    return "\n".join(filter(None, lines))
