"""An outline: prose and JSON in small pieces, of which the most telling are written out.

Summaries and shortened results are outlines. Receipts name them only by their length, so a change
to what is chosen here needs a new `RECEIPT_VERSION`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from functools import cache
from heapq import heapify, heappop, heappush
from itertools import chain, count, islice
from operator import attrgetter, itemgetter

from msgspec import Struct

from .tokens import weight

# What a word is worth remembering for. From a date up, it counts as an id.
_ID, _WORD_LIKE_ID, _SHORT_ID, _DATE, _AMOUNT = 10.0, 7.0, 6.5, 6.0, 2.0
# The marks in a tool's line.
AGAIN, GIVEN, OUTPUT = "Again", " with ", " → "
_GROUPS, _FIELDS, _VALUES = " | ", "; ", ", "
_LABELLED = re.compile(r"([^\s=]+)=(.+)")
_VALUES_PER_LABEL = 4
# After this many of a kind the next is worth half, so that no list crowds out the rest.
_SAMENESS = 24
_LONGEST_SENTENCE = 200
_NESTED = (dict, list)
_names = attrgetter("names")
_NUMBERS = {int, float, bool}
_STOPS = (".", "!", "?", "。")
_INSIDE = r"[A-Za-z0-9_@./:+#-]"
# Plain words are worth nothing, so a run of them is passed over at once and found as "".
_WORD = re.compile(
    rf"[A-Za-z][a-z_ ,]*(?!{_INSIDE})"
    rf"|([A-Za-z0-9$€£₩#]{_INSIDE}*(?:(?<=\d),(?=\d{{3}}){_INSIDE}*)*)(?<![./:+#-])"
)
# A number that is no id: a time, a date, an amount or a count.
_FIGURE = re.compile(
    r"..?|(?P<time>(?:[\d-]{10}T)?\d\d?:\d\d.*)"
    r"|(?P<date>\d{4}[-./]\d\d?[-./]\d\d?|\d\d?/\d\d?/\d{2,4})"
    r"|[$€£₩].*|\d{1,3}(?:,\d{3})*|[\d,]+\.\d+|\d{1,3}-?[a-z]{1,7}|\d+000"
)
_FIGURE_WORTH: dict[str | None, float] = {"time": _AMOUNT / 3, "date": _DATE}
# An id without digits: an address, a code in capitals, a path or a link.
_NAMED = re.compile(r"\S+@\S+|[A-Z]{5,12}|\S*/\S+\.\w+|https?:.*")
_DIGITS = re.compile(r"\d\d*")  # `re` scans faster for this than for \d+.
# For text whose spaces are single.
_SENTENCE_END = re.compile(r" (?:(?<=[^\d\s][.!?。] )|(?<=\d\d[.!?] )|· )")
_HAS_SENTENCE_END = re.compile("[.!?。·] ").search
_MARKUP = re.compile(r"\*\*|`+|^[ \t]*(?:#+|[-*•]|\d\d?\.)\s", re.MULTILINE)
_ID_LABEL = re.compile(r"(?:\b|_)(?:ids?|code|number|no|key|sku|ref)$|[a-z]Ids?$|번호$|코드$")
_ID_ENDINGS = ("d", "ds", "code", "number", "no", "key", "sku", "ref", "번호", "코드")
# These say little without the key above them.
_VAGUE_LABELS = {"id", "value", "type", "name", "amount", "count", "total", "code", "number"}
_OUTCOME_LABEL = re.compile(r"error|status|message|result|reason|answer|상태|결과|오류")


class Piece(Struct, eq=False, gc=False):
    """A sentence, or a value under its `label`, and what it `cost`s to write."""

    text: str
    cost: float
    # What it is one more of: its label, or else its shape.
    kind: str
    # Its ids and dates with their worth, and the worth of its other figures together.
    ids: dict[str, float]
    figures: float
    # A group came from one object or list item. Its first piece that `names` an id says which.
    names: bool
    group: int = 0
    label: str = ""
    is_outcome: bool = False
    # What it tells, each with its worth, once its line is appraised.
    facts: dict[str, float] = {}
    # The pieces that it makes no sense without: a price needs the id of its item.
    needs: tuple["Piece", ...] = ()
    # Its place in the outline.
    line: int = 0
    index: int = 0


class Line(Struct):
    """One message or one tool call. A call's `pieces` are its output, after its `arguments`."""

    head: str
    pieces: list[Piece]
    arguments: list[Piece] | None = None

    def __post_init__(self) -> None:
        subject = tuple(islice(filter(_names, self.arguments), 1)) if self.arguments else ()
        for side in filter(None, (self.arguments, self.pieces)):
            anchors: dict[int, tuple[Piece, ...]] = {0: subject}
            for piece in filter(_names, side):
                if piece.group not in anchors:
                    anchors[piece.group] = (*subject, piece)
            for piece in side:
                needs = anchors.get(piece.group, subject)
                if needs and needs[-1] is piece:
                    needs = () if needs[0] is piece else subject
                piece.needs = needs


def outline(
    lines: list[Line], limit: float, favoured: Iterable[tuple[float, list[Piece]]] = ()
) -> str:
    """The most telling part of `lines`, in at most `limit` estimated tokens.

    Each list of `favoured` pieces comes with a share of the limit that no other can take.
    """
    choice = _Choice(lines)
    hopeful = list(chain(*choice.by_line))
    for share, pieces in favoured:
        choice.spend(limit * share, pieces)
    text = choice.text()
    # Costs are guessed high, as pieces share their labels; later rounds spend what that saved.
    for _ in range(3):
        if not choice.spend(limit - weight(text), hopeful):
            break
        text = choice.text()
    while (excess := weight(text) - limit) > 0 and choice.chosen:
        while excess > 0 and choice.chosen:
            excess -= choice.drop_last()
        text = choice.text()
    return text


class _Choice:
    """Greedy budgeted coverage: a fact counts once, wherever it is told most cheaply."""

    def __init__(self, lines: list[Line]) -> None:
        self.lines, index = lines, 0
        self.by_line = [[*(line.arguments or ()), *line.pieces] for line in lines]
        # What is still to pay for each line's head.
        self.heads = [weight(line.head) + (1 if line.arguments is None else 3) for line in lines]
        # What was last written for each line, until the choice in it changes.
        self.bodies: dict[int, str] = {}
        self.needing: dict[Piece, list[Piece]] = defaultdict(list)
        for number, pieces in enumerate(self.by_line):
            for piece in pieces:
                piece.line, piece.index = number, (index := index + 1)
                if piece.needs:  # Any need before the last is paid for with the line's head.
                    self.needing[piece.needs[-1]].append(piece)
        self.chosen: dict[Piece, float] = {}
        self.told: set[str] = set()
        self.alike: dict[str, int] = defaultdict(int)
        self.sameness: dict[str, float] = {}

    def spend(self, limit: float, hopeful: list[Piece]) -> bool:
        """Choose more of the `hopeful` pieces for `limit` tokens, and say if there were any."""
        before, ranked = len(self.chosen), self._ranked
        if limit < 5:
            return False
        # What has no worth or no room now will have none in a later round.
        queue = [rank for rank in ranked(hopeful, limit) if rank[2] <= limit]
        hopeful[:] = map(itemgetter(3), queue)
        heapify(queue)
        while queue and limit > 2:
            promised, _, _, piece = heappop(queue)
            if piece.cost > limit:
                # The room is running out: drop at once all that can no longer fit.
                heapify(queue := [rank for rank in queue if rank[3].cost <= limit])
            elif piece not in self.chosen:
                for rank in ranked([piece], limit):
                    if rank[0] > promised * 0.9:
                        heappush(queue, rank)
                    elif rank[2] <= limit:
                        limit -= rank[2]
                        for cheaper in ranked(self._take(piece), limit):
                            heappush(queue, cheaper)
        return len(self.chosen) > before

    def text(self) -> str:
        """What is chosen, in the order of the lines."""
        written, last = [], ""
        for number, line in enumerate(self.lines):
            if not (self.heads[number] or number in self.bodies):
                self.bodies[number] = _body(line, self.chosen)
            if body := self.bodies.get(number):
                again = line.head == last and line.arguments is not None and "failed" not in last
                written.append((AGAIN if again and last else line.head) + body)
                last = line.head
        return "\n".join(written)

    def drop_last(self) -> float:
        """Take back the piece that was chosen last, and give its cost."""
        piece, cost = self.chosen.popitem()
        self.bodies.pop(piece.line, None)
        return cost

    def _ranked(self, pieces: list[Piece], limit: float) -> list[tuple[float, int, float, Piece]]:
        """Those that may fit and tell something new: minus worth per token, place, full cost."""
        told, chosen, heads, sameness, ranks = self.told, self.chosen, self.heads, self.sameness, []
        for piece in pieces:
            if piece.cost > limit:
                continue
            gain, facts = 0.0, piece.facts
            for fact in facts:
                if fact not in told:
                    gain += facts[fact]
            if gain:
                cost = heads[piece.line]
                for other in piece.needs:
                    if other not in chosen:
                        cost += other.cost
                cost += piece.cost
                density = -gain / cost / sameness.get(piece.kind, 1.0)
                ranks.append((density, piece.index, cost, piece))
        return ranks

    def _take(self, piece: Piece) -> list[Piece]:
        """Choose a piece, and return those whose head or anchor it has paid for."""
        self.alike[piece.kind] += 1
        self.sameness[piece.kind] = 1 + (self.alike[piece.kind] / _SAMENESS) ** 2
        cheaper: list[Piece] = []
        for part in (*piece.needs, piece):
            if part not in self.chosen:
                self.chosen[part] = part.cost
                self.told.update(part.facts)
                cheaper += self.needing.get(part, [])
        self.bodies.pop(piece.line, None)
        opens_line, self.heads[piece.line] = self.heads[piece.line], 0.0
        return self.by_line[piece.line] if opens_line else cheaper


def _body(line: Line, chosen: Container[Piece]) -> str:
    pieces = [piece for piece in line.pieces if piece in chosen]
    if line.arguments is None:
        said = "".join([p.text + (" " if p.text.endswith(_STOPS) else " · ") for p in pieces])
        return said.removesuffix(" · ").rstrip()
    given = _listed([piece for piece in line.arguments if piece in chosen])
    output = _listed(pieces)
    return (given and GIVEN + given) + (output and OUTPUT + output) if line.head else output


def _listed(pieces: list[Piece]) -> str:
    groups: dict[int, list[Piece]] = {}
    for piece in pieces:
        groups.setdefault(piece.group, []).append(piece)
    text, last, listed = "", None, 0
    for piece in chain(*groups.values()):
        gap = "" if last is None else _FIELDS if piece.group == last.group else _GROUPS
        if (
            last
            and piece.label == last.label != ""
            and listed < _VALUES_PER_LABEL
            and " " not in piece.text + last.text
            and (gap == _FIELDS or len(groups[piece.group]) == len(groups[last.group]) == 1)
        ):
            text, listed = text + _VALUES + piece.text, listed + 1
        else:
            text += f"{gap}{piece.label}={piece.text}" if piece.label else gap + piece.text
            listed = 1
        last = piece
    return text


def sentence(text: str, telling: str | None = None) -> Piece:
    """A piece of prose. Its ids and figures are those in `telling`, by default all of its own."""
    words = _words_in(text if telling is None else telling)
    cost = weight(text) + (0.3 if text.endswith(_STOPS) else 1.4)
    if not words:
        return Piece(text, cost, shape(text), {}, 0, False)
    return Piece(text, cost, shape(text), *_ids_and_figures(words), max(words.values()) > _DATE)


def _ids_and_figures(words: dict[str, float]) -> tuple[dict[str, float], float]:
    ids, figures = {}, []
    for word, worth in words.items():
        if worth < _DATE:
            figures.append(worth)
        else:
            ids[word] = _as_id(worth, weight(word))
    return ids, sum(figures)


def _as_id(worth: float, cost: float) -> float:
    """An id cannot be worked out again, and a long one is needed no less than a short one."""
    return worth * (1 + (cost if cost < 15 else 15) / 4)


def _words_in(text: str) -> dict[str, float]:
    """The ids, dates and amounts in `text`, with their worth."""
    words = {}
    for word in _WORD.findall(text):
        if word and word not in words and (worth := _worth(word)):
            words[word] = worth
    return words


def ids_in(text: str) -> dict[str, float]:
    return {word: worth for word, worth in _words_in(text).items() if worth >= _DATE}


def _worth(word: str) -> float:
    if len(word) > 120:
        return 0
    if word.isalpha() or not _DIGITS.search(word):
        return _WORD_LIKE_ID if len(word) > 4 and _NAMED.fullmatch(word) else 0
    if figure := _FIGURE.fullmatch(word):
        return _FIGURE_WORTH.get(figure.lastgroup, _AMOUNT)
    return _SHORT_ID if len(word) < 5 else _ID


def shape(text: str) -> str:
    """`text` without its numbers, to tell when much the same is said again."""
    return _DIGITS.sub("0", text)


def sentences(text: str) -> Iterator[str]:
    """The sentences of `text`, each on one line. A long one comes in parts."""
    if "\n" in text or "*" in text or "`" in text or not text[:1].isalpha():
        text = _MARKUP.sub("", text)
    for line in text.splitlines():
        line = " ".join(line.split())
        for whole in _SENTENCE_END.split(line) if _HAS_SENTENCE_END(line) else (line,):
            start = 0
            while len(whole) - start > _LONGEST_SENTENCE * 1.25:
                low, high = start + _LONGEST_SENTENCE // 3, start + _LONGEST_SENTENCE
                end = whole.rfind(", ", low, high) + 1 or whole.rfind(" ", low, high) + 1
                yield whole[start : end or high].strip()
                start = end or high
            if rest := whole[start:].strip():
                yield rest


def prose(text: str, most: int) -> list[Piece]:
    """Its first sentences. List items that follow one with an id are taken to be about that id."""
    pieces, group, groups = [*map(sentence, islice(sentences(text), most))], 0, count(1)
    for piece in pieces:
        group = 0 if piece.text.endswith(_STOPS) else next(groups) if piece.names else group
        piece.group = group
    return pieces


class Fields:
    """Makes pieces of the values in tools' arguments and output. A repeated value is read once."""

    def __init__(self) -> None:
        # Never kept longer than one outline, since erased text must not stay in memory.
        self._label, self._value = cache(_label), cache(_value)
        self._found: list[Piece] = []

    def of(self, text: str, most: int) -> list[Piece] | None:
        """The first values in `text`, each labelled by its key, if it is a JSON object or list."""
        self._found, self._most, self._groups = [], most, count(1)
        if text.lstrip().startswith(("{", "[")):
            with suppress(ValueError, RecursionError):
                self._add(json.loads(text), "", 0)
                return self._found[:most]
        return None

    def read_back(self, text: str) -> list[Piece]:
        """The values in a call's arguments or output as an outline wrote them."""
        pieces = []
        for group, listed in enumerate(text.strip().split(_GROUPS)):
            for item in filter(None, listed.split(_FIELDS)):
                found = _LABELLED.fullmatch(item)
                label, value = found.groups() if found else ("", item)
                is_list = label and " " not in value.replace(_VALUES, "")
                for each in value.split(_VALUES) if is_list else [value]:
                    pieces.append(self._one(label, each, group))
        return pieces

    def _add(self, value: object, label: str, group: int) -> None:
        found = self._found
        if type(value) is str:
            if " " in value or "\n" in value:
                found += [self._one(label, s, group) for s in islice(sentences(value), self._most)]
            elif value:
                found.append(self._one(label, " ".join(value[:200].split()), group))
        elif type(value) is dict:
            # The keys of a table only make sense under their parent, as in prices: {economy: 121}.
            in_table = label and _NUMBERS.issuperset(map(type, value.values()))
            for key, item in value.items():
                if len(found) >= self._most:
                    break
                name = (key if key.isidentifier() else "_".join(key.replace("=", " ").split()))[:40]
                if type(item) in _NESTED and _worth(name) >= _DATE:
                    found.append(self._one(label or "id", name, own := next(self._groups)))
                    self._add(item, label, own)
                elif label and (in_table or name in _VAGUE_LABELS):
                    self._add(item, f"{label.rpartition('.')[2]}.{name}", group)
                else:
                    self._add(item, name, group)
        elif type(value) is list:
            for item in value:
                if len(found) >= self._most:
                    break
                self._add(item, label, next(self._groups) if type(item) in _NESTED else group)
        elif value is not None:
            found.append(self._one(label, str(value).lower(), group))

    def _one(self, label: str, text: str, group: int) -> Piece:
        names_id, is_outcome, label_cost = self._label(label)
        cost, ids, figures, names = self._value(text, names_id, label != "")
        cost = label_cost + cost + (1.2 if label else 0.3 if text.endswith(_STOPS) else 1.4)
        kind = label or shape(text)
        return Piece(text, cost, kind, ids, figures, names, group, label, is_outcome and not group)


def _label(label: str) -> tuple[bool, bool, float]:
    """Whether its value is an id, whether that is an outcome, and its cost."""
    names_id = label.endswith(_ID_ENDINGS) and _ID_LABEL.search(label)
    return bool(names_id), bool(_OUTCOME_LABEL.search(label.lower())), weight(label)


def _value(text: str, is_id: bool, labelled: bool) -> tuple[float, dict[str, float], float, bool]:
    """Its cost, its ids, its figures, and whether it is itself an id."""
    cost = weight(text)
    if is_id and text and " " not in text:
        worth = _ID
    elif text not in (words := _words_in(text)):
        return (cost, *_ids_and_figures(words), False) if words else (cost, words, 0, False)
    elif (worth := words[text]) == _SHORT_ID and labelled:
        worth = _AMOUNT  # Under a label that names no id, 1250 is a quantity.
    if worth < _DATE:
        return cost, {}, worth, False
    return cost, {text: _as_id(worth, cost)}, 0, worth > _DATE


def appraise_call(line: Line) -> None:
    """Weigh each field: an id for itself, anything else for what it says of its object."""
    failed, arguments = line.head.endswith(" failed"), line.arguments or []
    call = f"{line.head} " + " ".join([piece.text for piece in arguments[:3]])
    for side in arguments, line.pieces:
        told = 0
        for piece in side:
            piece.facts = facts = piece.ids.copy()
            if piece.text in facts:
                continue
            if side is arguments:
                worth = 3.0 if len(piece.text) < 30 else 1.0
            else:
                worth = 25.0 if failed else 5.0 if not piece.label or piece.is_outcome else 1.0
            worth += piece.figures if piece.figures < 1 else 1
            owner = piece.needs[-1].text if piece.needs and not failed else f"{call}{piece.group}"
            # The first few fields of a call say what it did; the hundredth adds little.
            facts[f"{owner} {piece.label}={piece.text}"] = worth * (0.3 + 1 / (told := told + 1))
    # That the call was made is a fact too. Any of its output tells it, and its outcome best.
    for piece in line.pieces or arguments[:1] if line.head else ():
        piece.facts[call] = 8.0 if piece.names or piece.is_outcome else 4.0
