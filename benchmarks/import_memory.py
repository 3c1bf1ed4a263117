"""The peak memory of `kernel import` on large inputs, as the operating system counts it."""

import json
import os
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from .harness import quick, scratch, verdict

MB = 1_000_000


def conversation(number: int) -> list[dict[str, object]]:
    call = {"id": "c", "type": "function", "function": {"name": "stock", "arguments": "{}"}}
    return [
        {"role": "user", "content": f"{number}번 재고가 몇 개 남았나요? " * 10},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": f"item {number}, bin 22, 12 left; " * 150},
        {"role": "assistant", "content": "Twelve are left, all of them in bin 22. " * 20},
    ]


def conversations() -> Iterator[object]:
    return ({"id": f"chat-{n}", "messages": conversation(n) * 5} for n in count())


def messages() -> Iterator[object]:
    return (message for n in count() for message in conversation(n))


def claude_code(session: str) -> Iterator[object]:
    """A turn, a call, its result and a reply, over and over."""
    for n in count():
        asked, _, result, answered = (message["content"] for message in conversation(n))
        said = (
            ("user", asked),
            ("assistant", [{"type": "tool_use", "id": f"c{n}", "name": "stock", "input": {}}]),
            ("user", [{"type": "tool_result", "tool_use_id": f"c{n}", "content": result}]),
            ("assistant", [{"type": "text", "text": answered}]),
        )
        for id, (role, content) in enumerate(said, 4 * n):
            yield {
                "type": role,
                "sessionId": session,
                "uuid": f"u{id}",
                "parentUuid": f"u{id - 1}" if id else None,
                "message": {"id": f"m{id}", "role": role, "content": content},
            }


def write(path: Path, lines: Iterator[object], size: int) -> None:
    with path.open("wb") as file:
        while size > 0:
            size -= file.write(json.dumps(next(lines), ensure_ascii=False).encode() + b"\n")


def peak(*arguments: object) -> float:
    """Run the command in a process of its own, and give its peak resident memory in MB."""
    command = [sys.executable, "-c", "from cli.main import main; main()", *map(str, arguments)]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    if status:
        raise SystemExit(f"kernel {arguments[0]} failed")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / MB


def main(quick: bool) -> None:
    size = (5 if quick else 200) * MB
    for layout, lines in (("conversation", conversations()), ("message", messages())):
        with scratch() as folder:
            write(folder / "chats.jsonl", lines, size)
            used = peak("import", folder / "chats.jsonl", "--log", folder / "log.db")
            verdict(f"MB of memory for {size // MB} MB, one {layout} a line", used, at_most=200)
    size = (10 if quick else 500) * MB
    with scratch() as folder:
        (sessions := folder / "projects").mkdir()
        # One long session, and two hundred that share the rest.
        for n, share in enumerate([size // 5, *[size // 250] * 200]):
            write(sessions / f"{n}.jsonl", claude_code(f"session-{n}"), share)
        used = peak("import", sessions, "--log", folder / "log.db")
        verdict(f"MB of memory for a folder of {size // MB} MB of sessions", used, at_most=200)


if __name__ == "__main__":
    main(quick())
