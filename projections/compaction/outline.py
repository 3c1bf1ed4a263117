"""Choose the pieces that tell the most for their tokens, and write them out in order."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from functools import cache
from heapq import heapify, heappop, heappush
from itertools import chain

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
