"""Break prose and JSON into small pieces, and say what each is worth remembering for."""

import re
from collections.abc import Iterator
from itertools import count

from msgspec import Struct

ID = 10.0
_WORD_LIKE_ID = 7.0
_SHORT_ID = 6.5
DATE = 6.0
AMOUNT = 2.0

_LONGEST_SENTENCE = 200
_WORD = re.compile(r"[A-Za-z0-9$€£₩#](?:[A-Za-z0-9_@./:+#-]|(?<=\d),(?=\d{3}))*(?<![./:+#-])")
_TIME = re.compile(r"(?:[\d-]{10}T)?\d\d?:\d\d.*")
_DATE = re.compile(r"\d{4}[-./]\d\d?[-./]\d\d?|\d\d?/\d\d?/\d{2,4}")
_QUANTITY = re.compile(r"[$€£₩].*|\d{1,3}(?:,\d{3})*|[\d,]+\.\d+|\d{1,3}-?[a-z]{1,7}|\d+000")
_NAMED = re.compile(r"\S+@\S+|[A-Z]{5,12}|\S*/\S+\.\w+|https?:.*")
_DIGITS = re.compile(r"\d+")
_SENTENCE_END = re.compile(r"(?<=[^\d\s][.!?。])\s+|(?<=\d\d[.!?])\s+| · ")
_MARKUP = re.compile(r"\*\*|`+|^[ \t]*(?:#+|[-*•]|\d\d?\.)\s", re.MULTILINE)
_ID_LABEL = re.compile(r"(?:\b|_)(?:ids?|code|number|no|key|sku|ref)$|[a-z]Ids?$|번호$|코드$")
_VAGUE_LABEL = re.compile(r"id|value|type|name|amount|count|total|code|number")
_OUTCOME_LABEL = re.compile(r"error|status|message|result|reason|answer|상태|결과|오류")


class Piece(Struct):
    """A sentence, or a value under its `label`.

    `facts` are what it tells, each with its worth. Pieces of one `group` came from one object
    or list item, and the first that `names` an id says which.
    """

    text: str
    facts: dict[str, float]
    label: str = ""
    group: int = 0
    names: bool = False


def facts_in(text: str) -> dict[str, float]:
    """The ids, dates and amounts in `text`."""
    return {word: worth for word in _WORD.findall(text) if (worth := _worth(word))}


def _worth(word: str) -> float:
    if len(word) > 120:
        return 0
    if not _DIGITS.search(word):
        return _WORD_LIKE_ID if len(word) > 4 and _NAMED.fullmatch(word) else 0
    if _TIME.fullmatch(word):
        return AMOUNT / 3
    if _DATE.fullmatch(word):
        return DATE
    if len(word) < 3 or _QUANTITY.fullmatch(word):
        return AMOUNT
    return _SHORT_ID if len(word) < 5 else ID


def shape(text: str) -> str:
    """`text` without its numbers, to tell when much the same is said again."""
    return _DIGITS.sub("0", text)


def sentences(text: str) -> Iterator[str]:
    """The sentences of `text`, each on one line. A long one comes in parts."""
    for line in _MARKUP.sub("", text).splitlines():
        for sentence in _SENTENCE_END.split(" ".join(line.split())):
            start = 0
            while len(sentence) - start > _LONGEST_SENTENCE * 1.25:
                low, high = start + _LONGEST_SENTENCE // 3, start + _LONGEST_SENTENCE
                end = sentence.rfind(", ", low, high) + 1 or sentence.rfind(" ", low, high) + 1
                yield sentence[start : end or high].strip()
                start = end or high
            if rest := sentence[start:].strip():
                yield rest


def prose(text: str) -> Iterator[Piece]:
    """Its sentences. List items that follow one with an id are taken to be about that id."""
    group, groups = 0, count(1)
    for sentence in sentences(text):
        facts = facts_in(sentence)
        names = max(facts.values(), default=0) > DATE
        if is_whole(sentence):
            group = 0
        elif names:
            group = next(groups)
        yield Piece(sentence, facts, "", group, names)


def is_whole(sentence: str) -> bool:
    return sentence.endswith((".", "!", "?", "。"))


def field(label: str, text: str, group: int) -> Piece:
    """One value of a tool's arguments or output."""
    facts = facts_in(text)
    single = " " not in text
    if single and text and _ID_LABEL.search(label):
        facts = {text: ID}
    elif single and facts.get(text) == _SHORT_ID and label:
        facts = {text: AMOUNT}  # Under a label that names no id, 1250 is a quantity.
    return Piece(text, facts, label, group, facts.get(text, 0) > DATE)


def is_outcome(piece: Piece) -> bool:
    return not piece.group and bool(_OUTCOME_LABEL.search(piece.label.lower()))


def fields(value: object) -> Iterator[Piece]:
    """The values in some JSON, each labelled by its key."""
    return _fields(value, "", 0, count(1))


def _fields(value: object, label: str, group: int, groups: Iterator[int]) -> Iterator[Piece]:
    if isinstance(value, dict):
        for key, item in value.items():
            name = "_".join(str(key).replace("=", " ").split())[:40]
            if isinstance(item, dict | list) and _worth(name) >= DATE:
                own = next(groups)
                yield field(label or "id", name, own)
                yield from _fields(item, label, own, groups)
                continue
            if label and (_is_table(value) or _VAGUE_LABEL.fullmatch(name)):
                name = f"{label.rpartition('.')[2]}.{name}"
            yield from _fields(item, name, group, groups)
    elif isinstance(value, list | tuple):
        for item in value:
            own = next(groups) if isinstance(item, dict | list) else group
            yield from _fields(item, label, own, groups)
    elif isinstance(value, str):
        for sentence in sentences(value) if " " in value or "\n" in value else [value[:200]]:
            if sentence:
                yield field(label, " ".join(sentence.split()), group)
    elif value is not None:
        yield field(label, str(value).lower(), group)


def _is_table(value: dict[object, object]) -> bool:
    """Whether its keys only make sense under their parent, as in prices: {economy: 121}."""
    return all(isinstance(item, int | float) for item in value.values())
