"""Records as a framework wants them: a reply with its calls, each under an id of its own."""

import re
from collections.abc import Iterable

from ..events import Record, Reply, ToolCall

_SAFE = re.compile(r"[A-Za-z0-9_-]{1,40}")


def messages_of(records: Iterable[Record]) -> list[list[Record]]:
    """Each record alone, except that calls go with the reply that made them."""
    groups: list[list[Record]] = []
    for record in records:
        opener = groups[-1][0].event if groups else None
        if isinstance(record.event, ToolCall) and isinstance(opener, Reply | ToolCall):
            groups[-1].append(record)
        else:
            groups.append([record])
    return groups


def call_ids(records: Iterable[Record], format: str) -> dict[int, str | None]:
    """Each call's id by seq. A call from another format gets a new one if unsafe or taken."""
    ids: dict[int, str | None] = {}
    taken: set[str | None] = set()
    for record in records:
        if isinstance(call := record.event, ToolCall):
            own = call.wire is not None and call.wire.format == format
            fits = call.id and _SAFE.fullmatch(call.id) and call.id not in taken
            ids[record.seq] = call.id if own or fits else f"call_seq{record.seq}"
            taken.add(ids[record.seq])
    return ids
