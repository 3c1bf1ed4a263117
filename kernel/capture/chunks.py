"""A reply in several messages. Gemini's chat sends a streamed one back a chunk to a message."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..events import Reply, ToolCall


def chunked(events: Sequence[Any]) -> Iterator[list[int]]:
    """The indexes of each row of replies that have nothing but their calls between them."""
    row: list[int] = []
    for at, event in enumerate((*events, None)):
        if type(event) is Reply:
            row.append(at)
        elif row and type(event) is not ToolCall:
            if len(row) > 1:
                yield row
            row = []


def whole(events: Sequence[Any], row: list[int]) -> Reply:
    media = tuple(item for at in row for item in events[at].media)
    return Reply("".join(events[at].text for at in row), media=media)


def joined(events: Sequence[Any], rows: list[list[int]]) -> list[Any]:
    """With one reply in the place of each of these rows."""
    first, later = {row[0]: whole(events, row) for row in rows}, {n for r in rows for n in r[1:]}
    return [first.get(at, event) for at, event in enumerate(events) if at not in later]
