"""Shorten a tool's output, keeping its ids with their labels."""

from msgspec.structs import replace

from kernel.events import ToolResult

from .builtin import appraise_call, data_pieces
from .outline import Line, outline
from .pieces import DATE, Piece, facts_in, sentences
from .tokens import end_of, estimate, start_of, weight

SHORTEST = 50
_MOST_IDS = 30


def shorten(result: ToolResult, limit: int) -> ToolResult:
    """`result` in at most `limit` estimated tokens, marked, and without its attachments."""
    text = result.text
    attached = f" and {len(result.media)} attachment(s)" if result.media else ""
    mark = f"\n[shortened from {len(text)} characters{attached}]"
    room = limit - weight(mark)
    if weight(text) > room:
        pieces = data_pieces(text, 400 + limit)
        text = _fields(pieces, room) if pieces else _prose(text, room)
    text = (text + mark).lstrip()
    if result.error is not None:
        return replace(result, error=text, output=None, media=(), wire=None)
    return replace(result, output=text, media=(), wire=None)


def length_for_ids(result: ToolResult) -> int:
    """A length that holds every id and date of `result`; 0 if it is a listing of too many."""
    text = result.text
    if len(text) > 20_000:
        return 0
    ids = [fact for fact, worth in facts_in(text).items() if worth >= DATE]
    return SHORTEST + estimate("".join(ids)) + 6 * len(ids) if len(ids) <= _MOST_IDS else 0


def _fields(pieces: list[Piece], room: float) -> str:
    line = Line("", pieces, [])
    appraise_call(line)
    return outline([line], room)


def _prose(text: str, room: float) -> str:
    """Its start and its end, around those sentences between them that name an id."""
    start, end = start_of(text, room * 0.4), end_of(text, room * 0.15)
    between = text[len(start) : len(text) - len(end)][:200_000]
    pieces = [
        Piece(sentence, ids)
        for sentence in sentences(between)
        if (ids := {fact: worth for fact, worth in facts_in(sentence).items() if worth >= DATE})
    ]
    middle = outline([Line("", pieces)], room * 0.4)
    rest = f" … {middle} … {end}" if middle else f" … {end}"
    return start_of(text, room - weight(rest)) + rest
