"""Choose the pieces that tell the most for their tokens, and write them out in order.

Break prose and JSON into small pieces, and say what each is worth remembering for.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from functools import cache
from heapq import heapify, heappop, heappush
from itertools import chain, count

from msgspec import Struct

from .tokens import weight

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


AGAIN = "Again"
GIVEN = " with "
OUTPUT = " → "
GROUPS = " | "
FIELDS = "; "
VALUES = ", "
_VALUES_PER_LABEL = 4
# After this many of a kind the next is worth half, so that no list crowds out the rest.
_SAMENESS = 24


class Line(Struct):
    """One message or one tool call. A call's `pieces` are its output, after its `arguments`."""

    head: str
    pieces: list[Piece]
    arguments: list[Piece] | None = None


def outline(
    lines: list[Line], limit: float, favoured: Iterable[tuple[float, list[Piece]]] = ()
) -> str:
    """The most telling part of `lines`, in at most `limit` estimated tokens.

    Each list of `favoured` pieces comes with a share of the limit that no other can take.
    """
    choice = _Choice(lines)
    for share, pieces in favoured:
        if first := set(pieces):
            choice.spend(limit * share, [o for o in choice.options if o.piece in first])
    text = choice.text() if choice.chosen else ""
    hopeful = list(choice.options)
    # Costs are guessed high, as pieces share their labels; later rounds spend what that saved.
    for _ in range(3):
        if not choice.spend(limit - weight(text), hopeful):
            break
        text = choice.text()
    while (excess := weight(text) - limit) > 0 and choice.chosen:
        while excess > 0 and choice.chosen:
            excess -= choice.chosen.popitem()[1]
        text = choice.text()
    return text


def anchors(line: Line) -> Iterator[tuple[Piece, list[Piece]]]:
    """Each piece with those it makes no sense without: a price needs the id of its item."""
    subject = [piece for piece in line.arguments if piece.names][:1] if line.arguments else []
    for side in line.arguments or (), line.pieces:
        of_group: dict[int, list[Piece]] = {}
        for piece in side:
            if piece.names and piece.group and piece.group not in of_group:
                of_group[piece.group] = [*subject, piece]
        for piece in side:
            needs = of_group.get(piece.group, subject)
            if piece.names and piece in needs:
                needs = [other for other in needs if other is not piece]
            yield piece, needs


class _Option(Struct, gc=False):
    """A piece of a `line`. Its `cost` leaves out the line's head and what it `needs`."""

    index: int
    line: int
    piece: Piece
    needs: list[Piece]
    kind: str
    cost: float


class _Choice:
    """Greedy budgeted coverage: a fact counts once, wherever it is told most cheaply."""

    def __init__(self, lines: list[Line]) -> None:
        self.lines = lines
        self.options: list[_Option] = []
        # What is still to pay for each line's head and for each piece.
        self.heads = [weight(line.head) + (1 if line.arguments is None else 3) for line in lines]
        self.unpaid: dict[Piece, float] = {}
        self.in_line: list[list[_Option]] = []
        self.needing: dict[Piece, list[_Option]] = defaultdict(list)
        weigh = cache(weight)  # Labels repeat. Only for this call: erased text must not stay.
        for number, line in enumerate(lines):
            start = len(self.options)
            for index, (piece, needs) in enumerate(anchors(line), start):
                label, text = piece.label, piece.text
                joint = 1.2 if label else 0.3 if is_whole(text) else 1.4
                self.unpaid[piece] = cost = weigh(label) + weigh(text) + joint
                option = _Option(index, number, piece, needs, label or shape(text), cost)
                self.options.append(option)
                if needs:  # Any need before the last is paid for with the line's head.
                    self.needing[needs[-1]].append(option)
            self.in_line.append(self.options[start:])
        self.chosen: dict[Piece, float] = {}
        self.told: set[str] = set()
        self.alike: dict[str, int] = defaultdict(int)
        self.sameness: dict[str, float] = {}

    def spend(self, limit: float, hopeful: list[_Option]) -> bool:
        """Choose more of the `hopeful` options for `limit` tokens, and say if there were any."""
        before, options = len(self.chosen), self.options
        if limit < 5:
            return False
        # What has no worth or no room now will have none in a later round.
        ranks = [self._ranked(option) for option in hopeful if option.cost <= limit]
        queue = [rank for rank in ranks if rank[0] and rank[2] <= limit]
        hopeful[:] = [options[index] for _, index, _ in queue]
        heapify(queue)
        while queue and limit > 2:
            promised, index, _ = heappop(queue)
            if options[index].cost > limit:
                # The room is running out: drop at once all that can no longer fit.
                queue = [rank for rank in queue if options[rank[1]].cost <= limit]
                heapify(queue)
                continue
            density, _, cost = now = self._ranked(options[index])
            if density > promised * 0.9 and density:
                heappush(queue, now)
            elif density and cost <= limit:
                limit -= cost
                for cheaper in self._take(options[index]):
                    if cheaper.cost <= limit and (now := self._ranked(cheaper))[0]:
                        heappush(queue, now)
        return len(self.chosen) > before

    def text(self) -> str:
        """What is chosen, in the order of the lines."""
        written, last = [], ""
        for line, unpaid in zip(self.lines, self.heads, strict=True):
            if not unpaid and (body := _body(line, self.chosen)):
                again = line.head == last and line.arguments is not None and "failed" not in last
                written.append((AGAIN if again and last else line.head) + body)
                last = line.head
        return "\n".join(written)

    def _ranked(self, option: _Option) -> tuple[float, int, float]:
        gain, facts = 0.0, option.piece.facts
        for fact in facts:
            if fact not in self.told:
                gain += facts[fact]
        if not gain:
            return 0.0, option.index, 0.0
        cost = self.heads[option.line]
        for other in option.needs:
            cost += self.unpaid[other]
        cost += option.cost
        return -gain / cost / self.sameness.get(option.kind, 1.0), option.index, cost

    def _take(self, option: _Option) -> list[_Option]:
        """Choose an option, and return those whose head or anchor it has paid for."""
        self.alike[option.kind] += 1
        self.sameness[option.kind] = 1 + (self.alike[option.kind] / _SAMENESS) ** 2
        cheaper: list[_Option] = []
        for part in (*option.needs, option.piece):
            if part not in self.chosen:
                self.chosen[part], self.unpaid[part] = self.unpaid[part], 0.0
                self.told.update(part.facts)
                cheaper += self.needing.get(part, [])
        if self.heads[option.line]:
            self.heads[option.line] = 0.0
            return self.in_line[option.line]
        return cheaper


def _body(line: Line, chosen: Container[Piece]) -> str:
    pieces = [piece for piece in line.pieces if piece in chosen]
    if line.arguments is None:
        said = "".join(piece.text + (" " if is_whole(piece.text) else " · ") for piece in pieces)
        return said.removesuffix(" · ").rstrip()
    given = _listed([piece for piece in line.arguments if piece in chosen])
    output = _listed(pieces)
    return (given and GIVEN + given) + (output and OUTPUT + output) if line.head else output


def _listed(pieces: list[Piece]) -> str:
    groups: dict[int, list[Piece]] = {}
    for piece in pieces:
        groups.setdefault(piece.group, []).append(piece)
    text: list[str] = []
    last: Piece | None = None
    listed = 0
    for piece in chain(*groups.values()):
        if last is None:
            gap = ""
        elif piece.group == last.group:
            gap = FIELDS
        else:
            gap = GROUPS
        if (
            last
            and piece.label == last.label != ""
            and listed < _VALUES_PER_LABEL
            and " " not in piece.text + last.text
            and (gap == FIELDS or len(groups[piece.group]) == len(groups[last.group]) == 1)
        ):
            text += [VALUES, piece.text]
            listed += 1
        else:
            text += [gap, f"{piece.label}={piece.text}" if piece.label else piece.text]
            listed = 1
        last = piece
    return "".join(text)
