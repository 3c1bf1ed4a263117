"""Pydantic AI's own history: the session's, with the changes that history processors made.

It is handled as a list of pieces: the system prompt, responses, and parts of requests. A stored
change has the number `of` pieces before it, and the `pieces` after it. Each of those is a range
`[start, end]` of the old ones, or a new piece in full.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelRequest, SystemPromptPart

from ...errors import LimitExceeded
from ...events import State, tag_of
from ...folds.alignment import as_ranges
from ...folds.history import OWN_HISTORY, history, is_own_history
from ...formats.payloads import Json, read_arguments, without
from ...journal.stream import Stream
from .reading import from_pieces, pieces_of, unanswered
from .writing import FORMAT, dumped

# Each run works the system prompt out anew, so only its place is kept.
_PROMPT: Json = {"prompt": True}


def load(stream: Stream) -> list[Json]:
    """The pieces of the session's history, with each stored change applied where it was made."""
    records = stream.at().visible()
    said = pieces_of(history(records))
    # An older release may have erased an event, and left a change that repeats it.
    erased = max((r.seq for r in records if tag_of(r.event) == "erasure"), default=0)
    pieces, done = [_PROMPT], 0
    for record in records:
        if record.seq > erased and is_own_history(change := record.event, FORMAT):
            pieces += [piece for seq, piece in said if done < seq < record.seq]
            done = record.seq
            if change.data["of"] == len(pieces):
                pieces = [new for entry in change.data["pieces"] for new in _taken(entry, pieces)]
    return pieces + [piece for seq, piece in said if seq > done]


def messages(pieces: list[Json], prompt: Iterable[SystemPromptPart] = ()) -> list[ModelMessage]:
    opening = _split([ModelRequest(list(prompt))])
    return from_pieces(new for old in pieces for new in (opening if old == _PROMPT else [old]))


def keep(stream: Stream, final: list[ModelMessage], prompt: list[str]) -> None:
    """Store how the history that a run ends with differs from the one that the log would give."""
    pieces = load(stream)
    found = iter(_split(messages(pieces)))
    old = [piece if piece == _PROMPT else next(found) for piece in pieces]
    new = _with_prompt(_split(final), prompt) if _PROMPT in old else _split(final)
    # After `run_stream`, `final` lacks the results of its last response's calls.
    waiting = unanswered(final)
    new += {p["tool_call_id"]: p for p in old if p.get("tool_call_id") in waiting}.values()
    if stream.journal.policy.redact:
        # Arguments are masked by their names, which needs them parsed.
        for part in (part for piece in (*old, *new) for part in piece.get("parts", ())):
            if isinstance(part.get("args"), str):
                part["args"] = read_arguments(part["args"])[0]
    with suppress(LimitExceeded):
        if (entries := _entries(_keys(stream, old), _keys(stream, new), new)) != [[0, len(old)]]:
            stream.append(State(FORMAT, OWN_HISTORY, {"of": len(old), "pieces": entries}))


def _taken(entry: Any, pieces: list[Json]) -> list[Json]:
    return pieces[entry[0] : entry[1]] if isinstance(entry, list) else [entry]


def _split(messages: list[ModelMessage]) -> list[Json]:
    forms = map(dumped, messages)
    return [piece for f in forms for piece in (f["parts"] if f["kind"] == "request" else [f])]


def _with_prompt(pieces: list[Json], prompt: list[str]) -> list[Json]:
    """The pieces, with `_PROMPT` in place of the system prompt's texts."""
    texts = [p.get("part_kind") == "system-prompt" and p["content"] for p in pieces]
    for at in range(len(pieces)):
        if texts[at : at + len(prompt)] == prompt:
            return [*pieces[:at], _PROMPT, *pieces[at + len(prompt) :]]
    return pieces


def _keys(stream: Stream, pieces: list[Json]) -> list[str]:
    """What a model is sent of each piece, as the log would store it."""
    sent = [piece.get("parts") or without(piece, "timestamp") for piece in pieces]
    if stream.journal.policy.redact:
        sent = getattr(stream.encode([State(FORMAT, OWN_HISTORY, sent)])[0][0], "data", sent)
    return [repr(piece) for piece in sent]


def _entries(old: list[str], new: list[str], pieces: list[Json]) -> list[Any]:
    """The new `pieces`, with a range in place of each stretch that is also among the old."""
    entries: list[Any] = []
    at = 0
    for part in as_ranges(old, new):
        entries.append([part.start, part.stop] if isinstance(part, range) else pieces[at])
        at += len(part) if isinstance(part, range) else 1
    return entries
