"""`status`, and a `resume` with nothing to do, among few and among many finished sessions."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import kernel
import projections
from kernel import Decision, Reply, ToolCall, ToolResult, ToolStarted, UserTurn

from . import harness
from .harness import interleave, scratch, timed, verdict

_ASKS = UserTurn("Refund A."), Reply(""), ToolCall("refund", {"order": "A"})
_FAILS = ToolResult(error="No.", call=3)


def fill(log: kernel.Log, sessions: int) -> None:
    """Each has run a tool today. In five the tool failed, and five more wait for approval."""
    for number in range(sessions):
        result = ToolResult("paid", call=3) if number >= 5 else _FAILS
        log.session(str(number)).append(*_ASKS, ToolStarted(3), result, Reply("Done."))
    for number in range(5):
        log.session(f"held-{number}").append(*_ASKS, Decision(3, None))
    projections.refresh(log)


def compare(name: str, work: Callable[[kernel.Log], object], logs: dict[int, kernel.Log]) -> None:
    sizes = {f"{size:,}": partial(timed, partial(work, log)) for size, log in logs.items()}
    figures = interleave(sizes, 21)
    print(name, ", ".join(f"{f.median * 1000:.1f} ms among {n}" for n, f in figures.items()))
    few, many = (figure.median for figure in figures.values())
    verdict("  many / few", many / few, at_most=1.5)


def main(quick: bool) -> None:
    with ExitStack() as stack:
        folder, logs = stack.enter_context(scratch()), {}
        for size in (1000, 3000 if quick else 100_000):
            logs[size] = stack.enter_context(
                kernel.open(folder / f"{size}.db", durability="normal")
            )
            fill(logs[size], size)
        compare("status", projections.status, logs)
        compare("resume", partial(projections.resume, handler=print), logs)
        for log in logs.values():
            log.session("yesterday").append(*_ASKS, _FAILS, Reply("Sorry."), at="30h")
        compare("status, when a failure is not new", projections.status, logs)


if __name__ == "__main__":
    main(harness.quick())
