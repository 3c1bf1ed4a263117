"""Shorten a tool's output, keeping the lines that say how it went, and its labelled ids."""

from typing import TypeAlias

from msgspec.structs import replace

from kernel import first_release
from kernel.events import Receipt, ToolResult, UserTurn
from kernel.folds.notes import MEMORY_TOOLS

from .builtin import appraise_call, data_pieces
from .outcome_lines import outcome_lines
from .outline import Line, outline
from .pieces import DATE, Piece, facts_in, sentences
from .tokens import end_of, estimate, start_of, weight

Bulky: TypeAlias = ToolResult | UserTurn

SHORTEST = 50
# In place of a length: the pictures go, and all the text stays.
TEXT_ONLY = -1
_MOST_IDS = 30
_OUTCOME_SHARE = 0.8
_OLD_OUTCOME = 150


def shortened_as(receipt: Receipt, seq: int, event: Bulky, limit: int) -> Bulky:
    """The event at `seq` in at most `limit` estimated tokens, marked, and with no attachments."""
    if limit == TEXT_ONLY or isinstance(event, UserTurn):
        return without_pictures(event)
    text = event.text
    attached = f" and {len(event.media)} attachment(s)" if event.media else ""
    readable = receipt.read_result and event.name not in MEMORY_TOOLS
    how = f"; read_result(seq={seq}) has the text" if readable else ""
    mark = f"\n[shortened from {len(text)} characters{attached}{how}]"
    room = limit - weight(mark)
    if weight(text) > room:
        old = receipt.version == first_release.VERSION
        ending = "" if old else outcome_lines(text, room * _OUTCOME_SHARE)
        ending = ending and f"\n{ending}"
        room -= weight(ending)
        pieces = data_pieces(text, 400 + limit)
        text = (_fields(pieces, room) if pieces else _prose(text, room, not ending)) + ending
    return _with_only(event, (text + mark).lstrip())


def without_pictures(event: Bulky) -> Bulky:
    mark = f"[{len(event.media)} old picture(s) left out]"
    return _with_only(event, f"{event.text}\n{mark}" if event.text else mark)


def needed_length(result: ToolResult) -> int:
    """A length that holds the outcome, ids and dates of `result`; 0 if it only lists too many."""
    text = result.text
    length = estimate(outcome_lines(text, _OLD_OUTCOME))
    # Doubled, since `outcome_lines` gives each kind of line only a share of the room.
    length = length and SHORTEST + min(2 * length, _OLD_OUTCOME)
    if len(text) > 20_000:
        return length
    ids = [fact for fact, worth in facts_in(text).items() if worth >= DATE]
    if len(ids) > _MOST_IDS:
        return length
    return max(length, SHORTEST) + estimate("".join(ids)) + 6 * len(ids)


def _with_only(event: Bulky, text: str) -> Bulky:
    if isinstance(event, UserTurn):
        return replace(event, text=text, media=(), wire=None)
    if event.error is not None:
        return replace(event, error=text, output=None, media=(), wire=None)
    return replace(event, output=text, media=(), wire=None)


def _fields(pieces: list[Piece], room: float) -> str:
    line = Line("", pieces, [])
    appraise_call(line)
    return outline([line], room)


def _prose(text: str, room: float, with_end: bool) -> str:
    """Its start and its end, around those sentences between them that name an id."""
    start, end = start_of(text, room * 0.4), end_of(text, room * 0.15) if with_end else ""
    between = text[len(start) : len(text) - len(end)][:200_000]
    pieces = [
        Piece(sentence, ids)
        for sentence in sentences(between)
        if (ids := {fact: worth for fact, worth in facts_in(sentence).items() if worth >= DATE})
    ]
    middle = outline([Line("", pieces)], room * 0.4)
    rest = f" … {middle} … {end}" if middle else f" … {end}"
    return start_of(text, room - weight(rest)) + rest
