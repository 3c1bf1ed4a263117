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
_NESTED = (dict, list)
_INSIDE = r"[A-Za-z0-9_@./:+#-]"
# Plain words are worth nothing, so a run of them is passed over at once and found as "".
_WORD = re.compile(
    rf"[A-Za-z][a-z_ ,]*(?!{_INSIDE})"
    rf"|([A-Za-z0-9$€£₩#]{_INSIDE}*(?:(?<=\d),(?=\d{{3}}){_INSIDE}*)*)(?<![./:+#-])"
)
_FIGURE = re.compile(
    r"..?|(?P<time>(?:[\d-]{10}T)?\d\d?:\d\d.*)"
    r"|(?P<date>\d{4}[-./]\d\d?[-./]\d\d?|\d\d?/\d\d?/\d{2,4})"
    r"|[$€£₩].*|\d{1,3}(?:,\d{3})*|[\d,]+\.\d+|\d{1,3}-?[a-z]{1,7}|\d+000"
)
_FIGURE_WORTH: dict[str | None, float] = {"time": AMOUNT / 3, "date": DATE}
_NAMED = re.compile(r"\S+@\S+|[A-Z]{5,12}|\S*/\S+\.\w+|https?:.*")
_DIGITS = re.compile(r"\d\d*")  # `re` scans faster for this than for \d+.
# For text whose spaces are single.
_SENTENCE_END = re.compile(r" (?:(?<=[^\d\s][.!?。] )|(?<=\d\d[.!?] )|· )")
_MARKUP = re.compile(r"\*\*|`+|^[ \t]*(?:#+|[-*•]|\d\d?\.)\s", re.MULTILINE)
_ID_LABEL = re.compile(r"(?:\b|_)(?:ids?|code|number|no|key|sku|ref)$|[a-z]Ids?$|번호$|코드$")
_ID_ENDINGS = ("d", "ds", "code", "number", "no", "key", "sku", "ref", "번호", "코드")
_VAGUE_LABELS = {"id", "value", "type", "name", "amount", "count", "total", "code", "number"}
_OUTCOME_LABEL = re.compile(r"error|status|message|result|reason|answer|상태|결과|오류")


class Piece(Struct, eq=False, gc=False):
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
    facts = {}
    for word in _WORD.findall(text):
        if word and word not in facts and (worth := _worth(word)):
            facts[word] = worth
    return facts


def _worth(word: str) -> float:
    if len(word) > 120:
        return 0
    if not _DIGITS.search(word):
        return _WORD_LIKE_ID if len(word) > 4 and _NAMED.fullmatch(word) else 0
    if figure := _FIGURE.fullmatch(word):
        return _FIGURE_WORTH.get(figure.lastgroup, AMOUNT)
    return _SHORT_ID if len(word) < 5 else ID


def shape(text: str) -> str:
    """`text` without its numbers, to tell when much the same is said again."""
    return _DIGITS.sub("0", text)


def sentences(text: str) -> Iterator[str]:
    """The sentences of `text`, each on one line. A long one comes in parts."""
    if "\n" in text or "*" in text or "`" in text or not text[:1].isalpha():
        text = _MARKUP.sub("", text)
    for line in text.splitlines():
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
        names = bool(facts) and max(facts.values()) > DATE
        if is_whole(sentence):
            group = 0
        elif names:
            group = next(groups)
        yield Piece(sentence, facts, "", group, names)


def is_whole(sentence: str) -> bool:
    return sentence.endswith((".", "!", "?", "。"))


def field(label: str, text: str, group: int) -> Piece:
    """One value of a tool's arguments or output."""
    if label.endswith(_ID_ENDINGS) and text and " " not in text and _ID_LABEL.search(label):
        return Piece(text, {text: ID}, label, group, True)
    facts = facts_in(text)
    worth = facts.get(text, 0.0)
    if worth == _SHORT_ID and label:
        facts[text] = worth = AMOUNT  # Under a label that names no id, 1250 is a quantity.
    return Piece(text, facts, label, group, worth > DATE)


def is_outcome(piece: Piece) -> bool:
    return not piece.group and bool(_OUTCOME_LABEL.search(piece.label.lower()))


def fields(value: object) -> Iterator[Piece]:
    """The values in what `json.loads` gave, each labelled by its key."""
    return _fields(value, "", 0, count(1))


def _fields(value: object, label: str, group: int, groups: Iterator[int]) -> Iterator[Piece]:
    if isinstance(value, dict):
        in_table = label and _is_table(value)
        for key, item in value.items():
            name = (key if key.isidentifier() else "_".join(key.replace("=", " ").split()))[:40]
            if isinstance(item, _NESTED) and _worth(name) >= DATE:
                own = next(groups)
                yield field(label or "id", name, own)
                yield from _fields(item, label, own, groups)
                continue
            if label and (in_table or name in _VAGUE_LABELS):
                name = f"{label.rpartition('.')[2]}.{name}"
            yield from _fields(item, name, group, groups)
    elif isinstance(value, list):
        for item in value:
            own = next(groups) if isinstance(item, _NESTED) else group
            yield from _fields(item, label, own, groups)
    elif isinstance(value, str):
        if " " in value or "\n" in value:
            for sentence in sentences(value):
                yield field(label, sentence, group)
        elif value:
            yield field(label, " ".join(value[:200].split()), group)
    elif value is not None:
        yield field(label, str(value).lower(), group)


def _is_table(value: dict[object, object]) -> bool:
    """Whether its keys only make sense under their parent, as in prices: {economy: 121}."""
    return {int, float, bool}.issuperset(map(type, value.values()))
