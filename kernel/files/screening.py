"""What a reader made of a file, checked before any of it is written."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from ..errors import InvalidInput, LimitExceeded
from ..events import Event, Reply, ToolCall, ToolResult, UserTurn
from ..formats.payloads import obj
from ..store import codec
from .branches import Doubtful
from .comparing import is_repeat
from .findings import Findings
from .messages import cause, unknown_part
from .spool import Spool
from .transcripts import Item, Transcript

# So many broken entries do not cost a small file its whole ones.
_A_LITTLE_DAMAGE = 4
# The parts that only their own provider takes. They are kept for it, so they are no loss.
_PROVIDERS_OWN = re.compile(
    r"reasoning|compaction|fallback|unknown|item_reference|additional_tools|program|mcp_\w+"
    r"|\w+_(?:call|output|tool_use|tool_result)|search_result|container_upload|tool_reference"
    r"|connector_text|tool_addition|tool_removal|executable_?code|code_?execution_?result"
    r"|tool_?response|toolCall|thought|video_?metadata|media_?resolution",
    re.IGNORECASE,
)


def screened(found: Iterable[Transcript], findings: Findings, limit: int) -> Iterator[Transcript]:
    """The conversations, once the whole file has been read. One that is mostly lost is refused."""
    held, heads, kept = Spool[Item](), [], 0
    for conversation in found:
        before, sound = len(held), True
        try:
            for item in storable(_without_repeats(conversation.items), findings, limit):
                held.add(item, item.size)
                kept += _is_understood(item, findings) and not isinstance(item.event, ToolCall)
        except Doubtful as doubt:
            named = f'conversation "{conversation.name}": ' if conversation.name else ""
            findings.lose_part(doubt.line, f"{named}{doubt}")
            sound = False
        heads.append((conversation._replace(items=()), len(held) - before, sound))
    if held and max(findings.foreign, findings.lost - _A_LITTLE_DAMAGE) > kept:
        lost, total = findings.lost, findings.lost + kept
        raise InvalidInput(f"most of it cannot be read ({lost:,} of {total:,} entries)")
    items = iter(held)
    for conversation, count, sound in heads:
        own = held if count == len(held) else Spool.of(islice(items, count))
        if sound:
            yield conversation._replace(items=own)


def storable(items: Iterable[Item], findings: Findings, limit: int) -> Iterator[Item]:
    """The events as the log would hold them, so that none can fail a whole transaction."""
    at = None
    for item in items:
        at = item.at or at
        try:
            stored, body = codec.encode(item.event, limit)
        except (InvalidInput, LimitExceeded) as error:
            findings.lose(item.line, cause(error))
        else:
            yield Item(item.line, len(body), stored, at, item.live)


def _is_understood(item: Item, findings: Findings) -> bool:
    """Reports the parts that no reader knew. False if the event holds nothing else."""
    event, wire = item.event, getattr(item.event, "wire", None)
    kinds = obj(wire.data).get("private", ()) if wire else ()
    # Other programs put their calls among a message's content, where these two have none.
    no_calls = wire is not None and wire.format in ("openai", "anthropic")
    unknown = [
        kind
        for kind in kinds
        if not _PROVIDERS_OWN.fullmatch(kind) or (no_calls and kind.lower().endswith("call"))
    ]
    if not unknown:
        return True
    empty = isinstance(event, UserTurn | Reply) and not (event.text or event.media)
    findings.foreign += empty
    (findings.lose if empty else findings.lose_part)(item.line, unknown_part(", ".join(unknown)))
    return not empty


def _without_repeats(items: Iterable[Item]) -> Iterator[Item]:
    """Leaves out a result that was saved twice, which would be taken for an older call's."""
    waiting = Counter[str | None]()
    before: Event | None = None
    for item in items:
        event = item.event
        if isinstance(event, ToolResult):
            fitting = waiting[event.id] + waiting[None] if event.id else waiting.total()
            if fitting <= 0 and is_repeat(event, before):
                continue
            waiting[event.id] -= 1
        elif isinstance(event, UserTurn) or isinstance(before, ToolResult):
            waiting.clear()
        if isinstance(event, ToolCall):
            waiting[event.id] += 1
        before = event
        yield item
