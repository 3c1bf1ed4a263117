"""Notes under review: listing them for a person, and which of the model's must wait for one."""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from itertools import islice

from msgspec import Struct

from kernel.errors import InvalidInput, NoteRefused
from kernel.events import Damaged, Erased, Event, Reply, Scope, ToolCall, ToolResult, UserTurn
from kernel.folds import SUMMARY, mark_of
from kernel.inputs import check_name, check_scope
from kernel.journal import View, origin
from kernel.log import Log, journal_of
from kernel.redaction import mask
from kernel.runs import MEMORY_TOOLS, current_notes, note_of, replaced_by, users_with_notes

from .terms import query_terms, text_terms

# Tools that the provider runs itself, such as web search, leave their output inside the reply.
_PROVIDER_TOOL = re.compile(
    r'"type": "(?:\w+_tool_result|(?!function_|custom_tool_)\w+_call|url_citation)"'
    r'|"(?:grounding_?metadata|url_?context_?metadata|code_?execution_?result|tool_?response)": {"',
    re.IGNORECASE,
)
# A line of `search_memory` that is neither a note nor a user's turn, and so may quote a web page.
_FOUND_OUTSIDE = re.compile(r"^\[[\d-]+ (?!user\])", re.MULTILINE)
# Controls, direction overrides, and the tag letters and selectors that can carry a hidden text.
_INVISIBLE = re.compile(
    "[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\U000e0000-\U000e01ef]"
)
# The words with which a model puts what a user said into the third person.
_FRAMING = frozenset(
    query_terms(
        "user customer prefers preference likes wants lives name named now currently "
        "사용자 고객 선호 좋아한다 좋아함 원한다 원함 산다 거주 이름 현재"
    )
)
_SENTENCE = re.compile(r"(?<=[.!?。？])\s+|\n")
_ASKS_TO_REMEMBER = re.compile(r"\b(?:can|could|will|would) you (?:please )?remember|기억해", re.I)
_NEGATION = re.compile(
    r"\b(?:not|no|never|nor|cannot|dont|stop|avoid|without|ignore)\b|n['’]t\b"
    r"|(?<![가-힣])[안못] |않|없|아니|금지|지 ?[마말]",
    re.IGNORECASE,
)
_TURNS_HEARD, _LONGEST_TURN = 10, 2000
# A query keeps only so many terms, and a longer note could hide words in its middle.
_MOST_TERMS = 48


class ListedNote(Struct, frozen=True):
    """A note, with when and where it was written. `id` names it to approve, correct or withdraw.

    `by` is "model" or "import", or None for the application or a person. Approving a held note
    withdraws the one whose id it has in `replaces`.
    """

    id: int
    text: str
    scope: Scope
    user: str | None
    held: bool
    by: str | None
    session: str
    seq: int
    at: datetime
    replaces: int | None = None


def notes(
    log: Log, scope: Scope, *, user: str | None = None, held: bool = False
) -> list[ListedNote]:
    """The project's or one user's notes in force, oldest first; with `held`, those that wait."""
    check_scope(scope)
    if scope == "user" and user is None:
        raise InvalidInput("User notes belong to one user. Pass user= to say whose.")
    if user is not None:
        check_name("user", user)
    journal = journal_of(log)
    return [
        ListedNote(
            id=record.position,
            text=mask(note.text),
            scope=scope,
            user=user if scope == "user" else None,
            held=held,
            by=note.by,
            session=record.session,
            seq=record.seq,
            at=record.at,
            replaces=old.position if (old := replaced_by(journal, note, user)) else None,
        )
        for record in current_notes(journal, scope, user)
        if (note := note_of(record)).held == held
    ]


def for_review(
    log: Log, user: str | None, scope: Scope | None, only_held: bool
) -> list[ListedNote]:
    """The project's notes, then those of `user` or of every user; the held ones last."""
    users = users_with_notes(journal_of(log)) if user is None else [user]
    books: list[tuple[Scope, str | None]] = [("project", None), *(("user", one) for one in users)]
    return [
        note
        for held in ((True,) if only_held else (False, True))
        for book, whose in books
        if scope in (None, book)
        for note in notes(log, book, user=whose, held=held)
    ]


def is_suspect(view: View, text: str, replaced: str | None) -> bool:
    """Whether a tool's output may have planted this note, or the removal of the one it replaces."""
    borne_out = any(_bears_out(turn, text, replaced) for turn in _own_words(view))
    return not borne_out and _has_outside_text(view)


def require_visible(text: str) -> None:
    if _INVISIBLE.search(text):
        raise NoteRefused("The note has characters that a reviewer cannot see. Use plain text.")


def _own_words(view: View) -> Iterator[str]:
    """The user's latest turns. A sub-agent's come from a model, and a long one is likely pasted."""
    if origin(view) is None:
        turns = (r.event for r in view.backward() if isinstance(r.event, UserTurn))
        for turn in islice(turns, _TURNS_HEARD):
            if len(turn.text) <= _LONGEST_TURN and not mark_of(turn, SUMMARY):
                yield turn.text


def _bears_out(turn: str, note: str, replaced: str | None) -> bool:
    """Whether the turn states every telling word of the note, and does not say the opposite."""
    terms = set(query_terms(note))
    claimed = terms - _FRAMING
    stated = [
        sentence
        for sentence in _SENTENCE.split(turn)
        if not sentence.rstrip().endswith(("?", "？")) or _ASKS_TO_REMEMBER.search(sentence)
        if not claimed.isdisjoint(text_terms(sentence))
    ]
    said = {term for sentence in stated for term in text_terms(sentence)}
    denied = any(map(_NEGATION.search, stated))
    agrees = claimed <= said and denied == bool(_NEGATION.search(note))
    same_subject = replaced is None or not (terms | said).isdisjoint(query_terms(replaced))
    return 0 < len(claimed) <= _MOST_TERMS and agrees and same_subject


def _has_outside_text(view: View) -> bool:
    """Whether the session has ever had text that is not the user's: a summary may carry it on."""
    of_memory: set[int] = set()
    for record in view.read():
        if isinstance(record.event, ToolCall) and record.event.name in MEMORY_TOOLS:
            of_memory.add(record.seq)
        elif _is_outside_text(record.event, of_memory):
            return True
    return origin(view) is not None


def _is_outside_text(event: Event, of_memory: set[int]) -> bool:
    match event:
        case ToolResult(call=call):
            from_memory = event.name in MEMORY_TOOLS if call is None else call in of_memory
            return not from_memory or _FOUND_OUTSIDE.search(event.text) is not None
        case Reply(receipt=receipt) if receipt and receipt.recalled:
            return True
        case Reply(wire=wire) if wire is not None:
            return _PROVIDER_TOOL.search(json.dumps(wire.data)) is not None
        case Damaged() | Erased(tag="tool_result" | "reply"):
            return True
    return False
