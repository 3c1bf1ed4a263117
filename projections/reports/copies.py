"""Which replies are copies of a response that is counted elsewhere.

A resumed session, a fork, a parent agent and a second import all hold responses again. An equal id
alone proves nothing, since some servers give every response the same one. So the replies that share
an id are weighed together, whenever one is added, and the order of their coming does not matter.
"""

from collections import defaultdict
from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import astuple
from sqlalchemy import Connection, bindparam, func, select

from ..stored import insert_rows
from . import tables

# `capture` and `timer` each watched a call being made, and so see no response twice. A `restamped`
# reply came too soon after the event before it for a model to have answered.
Witness: TypeAlias = Literal["capture", "timer", "restamped"]

# No response has more copies. Later replies with its id are a mock's, and all count.
_MOST_COPIES = 500
_KEYS_A_QUERY = 500


class Sighting(Struct, gc=False):
    """A reply that may be a copy. `said`, `asked` and `thread` are checksums; None is unknown."""

    response: int
    position: int
    at: int
    session: str
    witness: Witness | None
    duration: float | None
    input: int | None
    output: int | None
    said: int | None
    asked: int | None
    thread: int | None


def mark_copies(connection: Connection, new: list[Sighting]) -> None:
    """Store the sightings, and set `copy` on the replies of each response that they bear on."""
    insert_rows(connection, tables.sightings, [astuple(one) for one in new])
    c, keys = tables.sightings.c, list({one.response for one in new})
    shared = select(c.response).where(c.response.in_(bindparam("keys", expanding=True)))
    shared = shared.group_by(c.response).having(func.count() > 1)
    theirs = select(tables.sightings).where(c.response == bindparam("key"))
    theirs = theirs.order_by(c.position).limit(_MOST_COPIES)
    marks = []
    for start in range(0, len(keys), _KEYS_A_QUERY):
        for key in connection.scalars(shared, {"keys": keys[start : start + _KEYS_A_QUERY]}).all():
            seen = [Sighting(*row) for row in connection.execute(theirs, {"key": key})]
            copies = _copies(seen)
            marks += [
                {"when": one.at, "place": one.position, "flag": int(one.position in copies)}
                for one in seen
            ]
    if marks:
        c = tables.replies.c
        its = (c.at == bindparam("when")) & (c.position == bindparam("place"))
        connection.execute(tables.replies.update().where(its).values(copy=bindparam("flag")), marks)


def _copies(seen: list[Sighting]) -> set[int]:
    """The positions of those that do not count. The fullest counts, and then the earliest."""
    wholes: list[Sighting] = []
    latest: dict[str, Sighting] = {}
    positions = {one.position: [one.position] for one in seen}
    for one in seen:
        # A reply that was imported half written is followed by its rest, which has no input.
        if one.input == 0 and (begun := latest.get(one.session)) and begun.input:
            begun.output, begun.said = (begun.output or 0) + (one.output or 0), None
            positions[begun.position].append(one.position)
        else:
            wholes.append(one)
            latest[one.session] = one
    wholes.sort(key=lambda one: (-(one.output or 0), one.at, one.position))
    copies = (one for same in _responses(wholes) for one in same[1:])
    return {position for one in copies for position in positions[one.position]}


def _responses(seen: list[Sighting]) -> list[list[Sighting]]:
    if any(one.witness == "restamped" for one in seen):
        return _grouped(seen)
    if all(_may_be_same(one, other) for at, one in enumerate(seen) for other in seen[:at]):
        return [seen]
    # The id was given to several responses, so a copy must have its original's time too.
    by_time = defaultdict[int, list[Sighting]](list)
    for one in seen:
        by_time[one.at].append(one)
    return [same for at_once in by_time.values() for same in _grouped(at_once)]


def _grouped(seen: list[Sighting]) -> list[list[Sighting]]:
    groups: list[list[Sighting]] = []
    for one in seen:
        fitting = (same for same in groups if all(_may_be_same(one, other) for other in same))
        if same := next(fitting, None):
            same.append(one)
        else:
            groups.append([one])
    return groups


def _may_be_same(a: Sighting, b: Sighting) -> bool:
    def agree(*names: str) -> bool:
        return all(len({getattr(a, name), getattr(b, name)} - {None}) < 2 for name in names)

    if a.session == b.session and (a.witness == "capture") == (b.witness == "capture"):
        return False
    if not agree("input", "said", "thread"):
        return False
    if (a.at, a.duration) == (b.at, b.duration):
        # One of them may have been written before the response had ended.
        return agree("output") or None in (a.said, b.said) or agree("asked")
    are_two_calls = a.witness == b.witness and a.witness in ("capture", "timer")
    return not are_two_calls and agree("output", "asked")
