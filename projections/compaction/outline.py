"""Choose the pieces that tell the most for their tokens, and write them out in order."""

import heapq
from collections import Counter
from collections.abc import Container, Iterable, Iterator

from msgspec import Struct

from .pieces import Piece, is_whole, shape
from .tokens import weight

AGAIN = "Again"
GIVEN = " with "
OUTPUT = " → "
GROUPS = " | "
FIELDS = "; "
VALUES = ", "
_VALUES_PER_LABEL = 4
# After this many of a kind the next is worth half, so that no list crowds out the rest.
_SAMENESS = 24
_RESERVED = 0.15


class Line(Struct):
    """One message or one tool call. A call's `pieces` are its output, after its `arguments`."""

    head: str
    pieces: list[Piece]
    arguments: list[Piece] | None = None


def outline(lines: list[Line], limit: float, favoured: Iterable[Piece] = ()) -> str:
    """The most telling part of `lines`, in at most `limit` estimated tokens.

    The `favoured` pieces have a share that no other can take.
    """
    choice, first = _Choice(lines), set(map(id, favoured))
    theirs = [at for at, (_, piece, _) in enumerate(choice.options) if id(piece) in first]
    text = _text(lines, choice.chosen) if choice.spend(limit * _RESERVED, theirs) else ""
    hopeful = list(range(len(choice.options)))
    # Costs are guessed high, as pieces share their labels; later rounds spend what that saved.
    for _ in range(3):
        if not choice.spend(limit - weight(text), hopeful):
            break
        text = _text(lines, choice.chosen)
    while (excess := weight(text) - limit) > 0 and choice.chosen:
        while excess > 0 and choice.chosen:
            excess -= _cost(choice.chosen.popitem()[1])
        text = _text(lines, choice.chosen)
    return text


def _cost(piece: Piece) -> float:
    return (
        weight(piece.label)
        + weight(piece.text)
        + (1.2 if piece.label else 0.3 if is_whole(piece.text) else 1.4)
    )


def anchors(line: Line) -> Iterator[tuple[Piece, list[Piece]]]:
    """Each piece with those it makes no sense without: a price needs the id of its item."""
    subject = [piece for piece in line.arguments or () if piece.names][:1]
    for side in line.arguments or [], line.pieces:
        first: dict[int, Piece] = {}
        for piece in side:
            if piece.group and piece.names:
                first.setdefault(piece.group, piece)
        for piece in side:
            needs = [*subject, first[piece.group]] if piece.group in first else subject
            yield piece, [other for other in needs if other is not piece]


class _Choice:
    """Greedy budgeted coverage: a fact counts once, wherever it is told most cheaply."""

    def __init__(self, lines: list[Line]) -> None:
        self.heads = [weight(line.head) + (1 if line.arguments is None else 3) for line in lines]
        self.options = [
            (number, piece, needs)
            for number, line in enumerate(lines)
            for piece, needs in anchors(line)
        ]
        self.costs = {id(piece): _cost(piece) for _, piece, _ in self.options}
        self.kinds = [piece.label or shape(piece.text) for _, piece, _ in self.options]
        self.in_line: dict[int, list[int]] = {}
        self.needing: dict[int, list[int]] = {}
        for index, (number, _, needs) in enumerate(self.options):
            self.in_line.setdefault(number, []).append(index)
            for other in needs:
                self.needing.setdefault(id(other), []).append(index)
        self.chosen: dict[int, Piece] = {}
        self.told: set[str] = set()
        self.alike: Counter[str] = Counter()

    def spend(self, limit: float, hopeful: list[int]) -> bool:
        """Choose more of the `hopeful` options for `limit` tokens, and say if there were any."""
        before = len(self.chosen)
        if limit < 5:
            return False
        # What has no worth or no room now will have none in a later round.
        queue = [rank for rank in map(self._ranked, hopeful) if rank[0] and rank[2] <= limit]
        hopeful[:] = [index for _, index, _ in queue]
        heapq.heapify(queue)
        while queue and limit > 2:
            promised, index, _ = heapq.heappop(queue)
            density, _, cost = now = self._ranked(index)
            if density > promised * 0.9 and density:
                heapq.heappush(queue, now)
            elif density and cost <= limit:
                limit -= cost
                for cheaper in self._take(index):
                    heapq.heappush(queue, self._ranked(cheaper))
        return len(self.chosen) > before

    def _ranked(self, index: int) -> tuple[float, int, float]:
        number, piece, needs = self.options[index]
        if id(piece) in self.chosen:
            return 0, index, 0
        cost, gain = self.heads[number], 0.0
        for part in (*needs, piece):
            if id(part) not in self.chosen:
                cost += self.costs[id(part)]
        for fact, worth in piece.facts.items():
            if fact not in self.told:
                gain += worth
        sameness = 1 + (self.alike[self.kinds[index]] / _SAMENESS) ** 2
        return -gain / cost / sameness, index, cost

    def _take(self, index: int) -> list[int]:
        """Choose an option, and return those whose head or anchor it has paid for."""
        number, piece, needs = self.options[index]
        cheaper = self.in_line.pop(number, [])
        self.heads[number] = 0
        self.alike[self.kinds[index]] += 1
        for part in (*needs, piece):
            self.chosen[id(part)] = part
            self.told.update(part.facts)
            cheaper += self.needing.pop(id(part), [])
        return cheaper


def _text(lines: list[Line], chosen: Container[int]) -> str:
    written, last = [], ""
    for line in lines:
        if body := _body(line, chosen):
            again = line.head == last and line.arguments is not None and "failed" not in last
            written.append((AGAIN if again and last else line.head) + body)
            last = line.head
    return "\n".join(written)


def _body(line: Line, chosen: Container[int]) -> str:
    pieces = [piece for piece in line.pieces if id(piece) in chosen]
    if line.arguments is None:
        said = "".join(piece.text + (" " if is_whole(piece.text) else " · ") for piece in pieces)
        return said.removesuffix(" · ").rstrip()
    given = _listed([piece for piece in line.arguments if id(piece) in chosen])
    output = _listed(pieces)
    return (given and GIVEN + given) + (output and OUTPUT + output) if line.head else output


def _listed(pieces: list[Piece]) -> str:
    groups: dict[int, list[Piece]] = {}
    for piece in pieces:
        groups.setdefault(piece.group, []).append(piece)
    text: list[str] = []
    last: Piece | None = None
    listed = 0
    for piece in (piece for group in groups.values() for piece in group):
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
