"""What one step of an agent loop costs at 1,000,000 events, against the same at 10,000."""

from functools import partial
from pathlib import Path

import kernel
import projections

from . import harness
from .harness import interleave, scratch, timed, verdict
from .messages import messages

STEPS = 100


def main(quick: bool) -> None:
    sizes = (1000, 20_000) if quick else (10_000, 1_000_000)
    with scratch() as folder:
        chats = {size: filled(folder / f"{size}.db", size) for size in sizes}
        for name, step in (("context(budget=8000) and append", turn), ("append alone", append)):
            contenders = {f"{size:,}": partial(timed, partial(step, chats[size])) for size in sizes}
            figures = interleave(contenders, 3 if quick else 9)
            for size, figure in figures.items():
                median, low, high = (s * 1000 / STEPS for s in vars(figure).values())
                print(f"{name}, {size} events: {median:.2f} ms ({low:.2f} to {high:.2f})")
            small, large = figures.values()
            verdict("  large / small", large.median / small.median, at_most=1.3)
        for chat in chats.values():
            chat.log.close()


def filled(path: Path, size: int) -> kernel.Session:
    """One session of `size` events, which ends as an agent loop leaves it: with a summary."""
    chat = kernel.open(path).session()
    chat.system("You are the stock assistant.")
    batch = [
        (kernel.Reply if number % 2 else kernel.UserTurn)(message["content"][:400])
        for number, message in enumerate(messages(1000))
    ]
    for _ in range(size // 1000):
        chat.append(*batch)
    print(f"{size:,} events: the first {STEPS} turns take {timed(partial(turn, chat)):.1f} s")
    return chat


def turn(chat: kernel.Session) -> None:
    for question, answer in zip(GIVEN[::2], GIVEN[1::2], strict=True):
        chat.user(question["content"])
        chat.record(answer, context=projections.context(chat, budget=8000))


def append(chat: kernel.Session) -> None:
    for message in GIVEN[:STEPS]:
        chat.user(message["content"])


GIVEN = messages(2 * STEPS)

if __name__ == "__main__":
    main(harness.quick())
