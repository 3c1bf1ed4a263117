"""The text of an event that search reads, and the part of it that a hit shows."""

import json
import re
from collections import Counter, deque
from collections.abc import Mapping
from contextlib import suppress

from kernel.events import Event, Failure, Note, Reply, ToolCall, ToolResult, UserTurn
from kernel.redaction.masking import redact

from .terms import matches

_MOST_SEARCHED = 1_000_000
_MOST_SHOWN = 1000
_LEAD_IN = 150
_ESCAPE = re.compile(r"\\(.)")


def searchable_text(event: Event) -> str:
    """Masked, and empty for an event that is no turn, call, result, failure or note."""
    match event := redact(event):
        case UserTurn() | Reply() | Note():
            return event.text[:_MOST_SEARCHED]
        case ToolResult(output=None, error=None):
            return ""
        case ToolResult():
            return _unescaped(event.text)[:_MOST_SEARCHED]
        case ToolCall(arguments=given):
            written = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            return f"{event.name} {_unescaped(written)}"[:_MOST_SEARCHED]
        case Failure():
            return event.error[:_MOST_SEARCHED]
    return ""


def best_span(text: str, rarity: Mapping[str, float]) -> tuple[int, int]:
    """All of a short text; of a long one, the stretch with the most telling terms."""
    if len(text) <= _MOST_SHOWN:
        return 0, len(text)
    window: deque[tuple[int, str]] = deque()
    counts: Counter[str] = Counter()
    best, best_start = 0.0, 0
    for start, _, term in matches(text, rarity):
        window.append((start, term))
        counts[term] += 1
        while start - window[0][0] > _MOST_SHOWN - 2 * _LEAD_IN:
            counts[window.popleft()[1]] -= 1
        score = sum(rarity[term] for term, count in counts.items() if count)
        if score > best:
            best, best_start = score, window[0][0]
    start = min(max(best_start - _LEAD_IN, 0), len(text) - _MOST_SHOWN)
    return start, start + _MOST_SHOWN


def excerpt(event: Event, span: tuple[int, int]) -> str:
    """That span of the event's searchable text, with a mark where more was left out."""
    text, (start, end) = searchable_text(event), span
    return ("…" if start else "") + text[start:end] + ("…" if end < len(text) else "")


def _unescaped(text: str) -> str:
    """JSON as it reads: escapes hide Korean, and glue an `n` to the first word of a line."""
    if "\\" not in text or not text.lstrip().startswith(("{", "[", '"')):
        return text
    with suppress(ValueError, RecursionError):
        readable = json.dumps(json.loads(text), ensure_ascii=False)
        return _ESCAPE.sub(lambda escape: " " if escape[1] in "nrt" else escape[0], readable)
    return text
