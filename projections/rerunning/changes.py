"""How a new run differs from the recorded one."""

from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec import Struct

from kernel.errors import Diverged
from kernel.events import Event, Failure, Reply, ToolCall, ToolResult

from .comparing import described, diff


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
        return "\n".join(self._lines()) if self.first else "No change."

    def _lines(self) -> Iterator[str]:
        old, new = self.recorded, self.new
        yield str(self.first)
        for name, was, now in ("calls", old.calls, new.calls), ("errors", old.errors, new.errors):
            yield f"{name}: {len(was)} -> {len(now)}"
            gone, come = Counter(was) - Counter(now), Counter(now) - Counter(was)
            yield from filter(None, [diff("\n".join(gone.elements()), "\n".join(come.elements()))])
        yield "answer:" + (f"\n{diff(old.answer, new.answer)}".rstrip() or " the same")
        yield f"tokens: {old.tokens:,} -> {new.tokens:,}"


def tally(events: Iterable[Event]) -> Tally:
    calls, errors, answer, tokens = [], [], "", 0
    for event in events:
        if isinstance(event, ToolCall):
            calls.append(described([event]))
        elif isinstance(event, Failure):
            errors.append(event.error)
        elif isinstance(event, ToolResult) and event.failed:
            errors.append(event.text)
        elif isinstance(event, Reply):
            answer = event.text
            tokens += event.usage.input + event.usage.output if event.usage else 0
    return Tally(calls, errors, answer, tokens)
