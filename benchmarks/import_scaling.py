"""How the time of an import grows with the number of conversations that open alike."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import kernel

from .harness import interleave, quick, scratch, timed, verdict


def messages(number: int) -> list[dict[str, str]]:
    texts = ["Hello", "Hello! How can I help?", f"Where is item {number}?", f"In bin {number}."]
    return [{"sender": ("human", "assistant")[at % 2], "text": t} for at, t in enumerate(texts)]


LAYOUTS: dict[str, Callable[[int], object]] = {
    "a Claude.ai export": lambda n: {"uuid": f"chat-{n}", "chat_messages": messages(n)},
    "chats that share one name": lambda n: {"log": messages(n)},
}


def seconds(file: Path, size: int) -> float:
    with scratch() as folder, kernel.open(folder / "log.db") as log:
        taken = timed(lambda: kernel.import_files(log, file))
        assert kernel.import_files(log, file).known == size
        return taken


def main(quick: bool) -> None:
    sizes = (25, 50, 100) if quick else (100, 200, 400, 1600)
    for layout, chat in LAYOUTS.items():
        with scratch() as folder:
            for size in sizes:
                (folder / f"{size}.json").write_text(json.dumps([*map(chat, range(size))]))
            runs = {str(size): partial(seconds, folder / f"{size}.json", size) for size in sizes}
            figures = interleave(runs, 3)
        print(
            layout,
            *(f"{size}: {figure.median:.2f} s" for size, figure in figures.items()),
            sep="; ",
        )
        first, *_, last = (figures[str(size)].median / size for size in sizes)
        verdict(
            f"time for a chat among {sizes[-1]}, to one among {sizes[0]}", last / first, at_most=1.5
        )


if __name__ == "__main__":
    main(quick())
