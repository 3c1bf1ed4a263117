"""What events cost once they are rendered, in whichever format."""

from collections.abc import Callable, Sequence
from math import ceil, isfinite
from numbers import Real
from typing import TypeVar

from kernel import events as e
from kernel.errors import InvalidInput
from kernel.events import tag_of
from kernel.formats import unseen_text
from kernel.formats.arguments import as_text
from kernel.formats.turns import ERASED, NO_MESSAGE

from ..arrangement import MAY_HAVE_RUN, MISSING, notice
from .attachments import attachment_cost
from .tokens import Count, estimate

MESSAGE = 4
_AS_TEXT = "[Result from an earlier tool call of ]\n"

T = TypeVar("T")


class _Counted(dict[str, int]):
    """`functools.cache` takes longer to set up than a small context takes to count."""

    def __init__(self, count: Count) -> None:
        self.count = count

    def __missing__(self, text: str) -> int:
        tokens = self[text] = self.count(text)
        return tokens


def counter(count: Count | None) -> Count:
    """`count` for one context: checked, and asked about each text once."""
    if count is None:
        return _Counted(estimate).__getitem__
    if not callable(count):
        raise InvalidInput("count must be a function from text to its number of tokens.")

    def checked(text: str) -> int:
        tokens: object = count(text)
        if not isinstance(tokens, Real) or not isfinite(tokens) or tokens < 0:
            raise InvalidInput(
                f"count must return a number of tokens, 0 or more, not {tokens!r:.40}. "
                "For a tokenizer, pass lambda text: len(tokenizer.encode(text))."
            )
        return ceil(float(tokens))

    return _Counted(checked).__getitem__


def costs(records: Sequence[e.Record], count: Count) -> list[int]:
    """Each record's cost, with that of the repair that it will need among these."""
    calls = {record.seq for record in records if type(record.event) is e.ToolCall}
    answered = {answered_by(record.event) for record in records}
    due = due_in(records)
    found = []
    for record in records:
        event = record.event
        tokens = cost(event, count)
        if type(event) is e.ToolCall and record.seq not in answered:
            tokens += cost(e.ToolResult(error=MAY_HAVE_RUN), count)
        elif tag_of(event) == "tool_result" and answered_by(event) not in calls:
            tokens += count(_AS_TEXT + (getattr(event, "name", None) or ""))
        elif due and answered_by(event) in due:
            erased = e.ToolResult(ERASED)
            tokens += cost(notice(event if type(event) is e.ToolResult else erased), count)
        found.append(tokens)
    return found


def due_in(records: Sequence[e.Record]) -> set[int]:
    """The seqs of the calls that a person has allowed the loop to run."""
    return {r.event.target for r in records if type(r.event) is e.Decision and r.event.due}


def answered_by(event: e.Event) -> int | None:
    """The seq of the call that `event` answers, if it is a result."""
    return getattr(event, "call", None) if tag_of(event) == "tool_result" else None


def cost(event: e.Event, count: Count) -> int:
    match event:
        case e.UserTurn():
            tokens = count(event.text if event.text.strip() else event.text + NO_MESSAGE)
        case e.Reply():
            tokens = count(event.text) + _reasoning(event, count)
        case e.ToolCall():
            tokens = MESSAGE + count(event.name) + count(as_text(event.arguments, "spaced"))
        case e.ToolResult():
            tokens = count(event.text if event.error is None else f"Error: {event.error}")
        case e.Instructions():
            tokens = count(f"<system>\n{event.text}\n</system>" if event.inline else event.text)
        case e.Erased("user" | "reply" | "tool_result"):
            return MESSAGE + count(ERASED)
        case e.Damaged():
            return MESSAGE + count(MISSING)
        case _:
            return 0
    if event.wire and (unseen := unseen_text(event)):
        tokens += count(unseen)
    return MESSAGE + tokens + sum(attachment_cost(m, count) for m in getattr(event, "media", ()))


def fitted(
    make: Callable[[int], T], price: Callable[[T], int], room: int, overhead: int = MESSAGE
) -> tuple[int, T]:
    """A length at which what `make` gives is priced within `room`, else 0, and what it gives."""
    length = max(room - overhead, 0)
    while (tokens := price(made := make(length))) > room and length:
        scale = (room - overhead) / max(tokens - overhead, 1)
        length = max(0, int(length * min(scale, 1) * 0.98) - 1)
    return length, made


def _reasoning(reply: e.Reply, count: Count) -> int:
    written = count(reply.reasoning) if reply.reasoning else 0
    data = reply.wire.data if reply.wire else None
    # Encrypted reasoning goes back whole, and only the provider's own figure says how long it is.
    if reply.usage and isinstance(data, dict) and "reasoning" in data.get("private", ()):
        return max(written, reply.usage.reasoning)
    return written
