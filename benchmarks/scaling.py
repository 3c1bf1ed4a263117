"""How each kind of work grows with its input, and the memory of many sessions."""

import contextlib
import io
import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import kernel
import projections
from kernel import Note, Reply, ToolCall, ToolResult, UserTurn

from . import harness
from .harness import interleave, scratch, timed, verdict
from .turn import airline_turns


@contextlib.contextmanager
def new_log() -> Iterator[kernel.Log]:
    """Unsynced, so that the disk does not hide the rest."""
    with scratch() as folder, kernel.open(folder / "log.db", durability="normal") as log:
        yield log


def typical(work: Callable[[], object], times: int = 9) -> float:
    work()
    return statistics.median(timed(work) for _ in range(times))


def step_in_a_run(calls: int, with_context: bool = True) -> float:
    """The mean of 30 steps: is it done, the context, a reply with one call, and its tool."""
    turns = airline_turns(calls + 35)
    with new_log() as log, (chat := log.session()).run("Go.") as run:
        for number, turn in enumerate(turns[:calls]):
            result = ToolResult(turn.output, id="c")
            chat.append(Reply(""), ToolCall("find", {"number": number}, "c"), result)

        def step(number: int) -> None:
            assert not run.done
            context = projections.context(chat, budget=8000) if with_context else None
            if context:
                context.to("openai")
            name = turns[number].call["tool_calls"][0]["function"]["name"]
            chat.record(turns[number].call, context=context)
            chat.run_tools({name: lambda **_: turns[number - calls].output})

        times = [timed(partial(step, number)) for number in range(calls, calls + 35)]
    return statistics.mean(times[5:])


def step_with_no_context(calls: int) -> float:
    return step_in_a_run(calls, with_context=False)


def many_calls(calls: int) -> float:
    with new_log() as log:
        chat = log.session()
        chat.append(UserTurn("Go."), Reply(""), *(ToolCall("f", {"n": n}) for n in range(calls)))
        return timed(lambda: chat.run_tools({"f": lambda n: n}))


def large_result(kilobytes: int) -> float:
    rows = [{"id": f"ORD{n:06}", "status": "shipped", "total": n} for n in range(kilobytes * 17)]
    with new_log() as log:
        chat = log.session()
        result = ToolResult(json.dumps(rows), id="c")
        chat.append(UserTurn("List."), Reply(""), ToolCall("f", {}, "c"), result)
        return typical(lambda: projections.context(chat, budget=8000), 3)


def regenerated(undos: int) -> float:
    with new_log() as log:
        chat = log.session()
        chat.append(UserTurn("Hello."), Reply("Hi."))
        for _ in range(undos):
            chat.append(UserTurn("Write a poem."), Reply("A poem."))
            chat.undo()
        projections.runs(kernel.open(":memory:"))
        return timed(lambda: projections.runs(log))


def deep_fork(depth: int) -> float:
    with new_log() as log:
        chat = log.session()
        chat.append(UserTurn("Hello."), Reply("Hi."))
        for number in range(depth):
            chat = chat.fork(id=f"fork-{number}")
        chat.user("And now?")
        return typical(lambda: projections.context(chat, budget=8000))


def unnamed_forks(forks: int) -> float:
    with new_log() as log:
        (chat := log.session()).user("Hello.")
        return timed(lambda: [chat.fork() for _ in range(forks)])


def pending(sessions: int) -> float:
    from cli.main import run

    with scratch() as folder:
        with kernel.open(folder / "log.db", durability="normal") as log:
            for number in range(sessions):
                result = [ToolResult("ok", call=3), Reply("Done.")] * bool(number % 1000)
                log.session(str(number)).append(
                    UserTurn("Go."), Reply(""), ToolCall("f", {}), *result
                )
        with contextlib.redirect_stdout(io.StringIO()):
            return timed(lambda: run(["pending", "--json", "--log", str(folder / "log.db")]))


def many_notes(notes: int) -> float:
    with new_log() as log:
        log.session("book").append(*(Note(f"Fact number {n}.", "project") for n in range(notes)))
        (chat := log.session()).user("Hello.")
        return typical(lambda: projections.context(chat, budget=8000))


def peak_megabytes(sessions: int) -> float:
    """Linux only. One turn in each session, all through one log."""
    with new_log() as log:
        for number, turn in enumerate(airline_turns(sessions)):
            chat = log.session(str(number))
            call = ToolCall("find", {}, "c"), ToolResult(turn.output, id="c")
            chat.append(UserTurn(turn.question), Reply(""), *call)
            context = projections.context(chat, budget=8000)
            context.to("openai")
            chat.record(turn.answer, context=context)
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


# The work, its small and large input, and the most that the time may grow if not with the input.
ROWS: list[tuple[str, int, int, float | None]] = [
    ("step_in_a_run", 50, 5000, 1.5),
    ("step_with_no_context", 50, 5000, 1.5),
    ("many_calls", 50, 800, None),
    ("large_result", 18, 178, None),
    ("regenerated", 100, 1000, None),
    ("deep_fork", 5, 500, None),
    ("unnamed_forks", 200, 2000, None),
    ("pending", 10_000, 100_000, None),
    ("many_notes", 1000, 10_000, None),
]


def in_a_new_process(work: str, size: int) -> float:
    program = f"import benchmarks.scaling as m; print(m.{work}({size}))"
    command = [sys.executable, "-c", program]
    return float(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


def main(quick: bool) -> None:
    for work, small, large, most in ROWS:
        large = small * 2 if quick else large
        sizes = {str(size): partial(in_a_new_process, work, size) for size in (small, large)}
        low, high = (figure.median for figure in interleave(sizes, 3).values())
        print(f"{work}: {low * 1000:,.2f} ms at {small:,} and {high * 1000:,.2f} ms at {large:,}")
        verdict("  large / small", high / low, at_most=most or large / small)
    sessions = 2000 if quick else 50_000
    megabytes = in_a_new_process("peak_megabytes", sessions)
    verdict(f"MB for {sessions:,} sessions", megabytes, at_most=150)


if __name__ == "__main__":
    main(harness.quick())
