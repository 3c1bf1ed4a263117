"""A conversation that is sent as one text: the turns that it repeats, and the one that is new."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ..events import Erased, Record, Reply, ToolResult, UserTurn, tag_of

_NAMES = "user|human|customer|사용자|유저|고객"
_USER = re.compile(
    rf"^[#* ]*(?:(?:\w+ ){{0,2}}(?:{_NAMES})(?: \w+)?\** ?:\**|\[(?:{_NAMES})\]:?|<(?:{_NAMES})>)",
    re.IGNORECASE | re.MULTILINE,
)
_LABEL = re.compile(r"^[#* ]*(?:\w[\w ]{0,24}:|\[\w+\]:?)", re.MULTILINE)
_NEXT_SPEAKER = re.compile(r"\n[#* ]*(?:\w[\w ]{0,24}:\**|\[\w+\]:?|<\w+>)")
_CUE = re.compile(r"(?:</\w+>)?(?:\s*\n[#* ]*(?:\w[\w ]{0,24}:\**|\[\w+\]:?|<\w+>))?\s*\Z")
_ONLY_LABELS = re.compile(r"(?:\W*\w{1,12} ?[:\]>])*\W*")
_RUNS_MISSED = 2


class Extent(NamedTuple):
    """A stretch of the text. It is all the text of the event at `seq`, unless that is 0."""

    start: int
    end: int
    seq: int = 0


class Flat(NamedTuple):
    """`turn` is the seq of the last user turn that the text quotes.

    `erased` is that of an erased event which it may quote too, or else 0.
    """

    quoted: list[Extent]
    turn: int
    erased: int


def quoted_in(text: str, newest_first: Iterable[Record]) -> Flat:
    """Where the session's latest runs are in the text, looked for from its end."""
    spans: list[Extent] = []
    run: list[tuple[int, str]] = []
    turn = erased = missed = 0
    finished: bool | None = None
    for record in newest_first:
        event, tag = record.event, tag_of(record.event)
        if isinstance(event, Erased) and tag in ("user", "reply", "tool_result"):
            erased = record.seq
        elif isinstance(event, UserTurn | Reply | ToolResult) and event.text.strip():
            run.insert(0, (record.seq, event.text))
        if finished is None and tag in ("reply", "tool_call", "tool_result"):
            finished = isinstance(event, Reply) and len(run) == 1
        if tag != "user":
            continue
        end = spans[0].start if spans else len(text)
        if found := run and _run_in(text[:end], run, bool(finished)):
            spans, turn = found + spans, turn or record.seq
        elif (spans and run) or (missed := missed + 1) > _RUNS_MISSED:
            break
        run, finished = [], None
    return Flat(spans, turn, erased)


def new_turn(text: str, quoted: list[Extent], *, answered: bool) -> Extent | None:
    """What the person has just said: the labelled text after all that is quoted."""
    start = quoted[-1].end if quoted else 0
    labels = list(_USER.finditer(text, start))
    if label := (labels[0 if quoted else -1] if labels else None):
        start = label.end()
    elif not (quoted and answered):
        return None
    elif label := _LABEL.search(text, start):
        start = label.end()
    elif quoted[0].start:
        return None
    cue = _CUE.search(text, start)
    said = text[start : cue.start() if cue else None]
    start += len(said) - len(said.lstrip())
    return Extent(start, start + len(said.strip())) if said.strip() else None


def turns_in(text: str) -> list[UserTurn | Reply]:
    """The messages that a text labels, from its first of the user's on."""
    events: list[UserTurn | Reply] = []
    for exchange in _USER.split(text)[1:]:
        asked, *answer = _NEXT_SPEAKER.split(exchange.strip(), maxsplit=1)
        said = [_CUE.sub("", part, count=1) for part in (asked, *answer)]
        events += [UserTurn(said[0]), *(Reply(part) for part in said[1:] if part.strip())]
    return events


def has_whole(text: str, words: str) -> bool:
    """Whether `words` are in the text as a message would be, and not as part of a longer one."""
    return _find(text, words, 0, len(text)) >= 0


def is_only_labels(text: str) -> bool:
    return len(text) < 60 and bool(_ONLY_LABELS.fullmatch(text))


def _run_in(text: str, run: list[tuple[int, str]], finished: bool) -> list[Extent]:
    """Where a run's texts are. The first must be there, and so must a `finished` run's last."""
    end = _find(text, run[-1][1].strip(), 0, len(text), last=True) if finished else len(text)
    if end < 0:
        return []
    start = end if finished and len(run) == 1 else _find(text, run[0][1].strip(), 0, end, last=True)
    spans: list[Extent] = []
    for seq, whole in run if start >= 0 else ():
        words = whole.strip()
        # A step of the run comes before its final reply, or is left out.
        limit = end if finished and seq != run[-1][0] else len(text)
        if (at := _find(text, words, start, limit)) >= 0:
            lead = at - whole.index(words)
            intact = lead >= (spans[-1].end if spans else 0) and text.startswith(whole, lead)
            spans.append(
                Extent(lead, lead + len(whole), seq) if intact else Extent(at, at + len(words))
            )
            start = spans[-1].end
    return spans


def _find(text: str, words: str, start: int, end: int, last: bool = False) -> int:
    """Where `words` are, such that they begin a word and end a line or an element."""
    while (at := (text.rfind if last else text.find)(words, start, end)) >= 0:
        after = at + len(words)
        ends = text[after : after + 8].lstrip(" \t")[:1] in '\r\n<"'
        if ends and not text[at - 1 : at].isalnum():
            break
        start, end = (start, after - 1) if last else (at + 1, end)
    return at
