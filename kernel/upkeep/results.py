"""What verifying, backing up, recovering and erasing give back."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

from msgspec import Struct

Kind: TypeAlias = Literal[
    "changed", "missing", "reordered", "cut_off", "vanished", "head", "database", "digest", "lost"
]


class Problem(Struct, frozen=True):
    """One finding, in a sentence, with the `session` and the `seq` through `last` if known."""

    kind: Kind
    message: str
    session: str | None = None
    seq: int | None = None
    last: int | None = None


class Verification(Struct, frozen=True):
    """The outcome of `Log.verify`.

    A sound log has a `digest`, to keep elsewhere. `lost` is what earlier recoveries could not
    bring back, which does not count against `ok`.
    """

    ok: bool
    events: int
    sessions: int
    erased: int
    digest: str | None
    problems: list[Problem]
    lost: list[Problem]

    def __bool__(self) -> bool:
        return self.ok


class Backup(Struct, frozen=True):
    """A verified copy of a log."""

    path: str
    events: int
    digest: str


class Recovery(Struct, frozen=True):
    """`kept` is the damaged file's new name, or None if the log was sound and left alone.

    `ownerless` sessions lost the record of their user: the next to write to one takes it over.
    """

    kept: str | None
    events: int
    lost: list[Problem]
    ownerless: list[str]


class Restored(Struct, frozen=True):
    """The backup had `events`, of which some were `erased_again`. `uncertain` counts open calls.

    Unless the `old_log_read` was whole, erasures and calls that came after the backup may have been
    missed. `kept` is the old log's new name, if there was one.
    """

    events: int
    erased_again: int
    uncertain: int
    old_log_read: bool
    kept: str | None = None


class Place(Struct, frozen=True):
    """An event, by its session and seq."""

    session: str
    seq: int


class ErasureReport(Struct, frozen=True):
    """What `Log.erase` removed or, in a dry run, would remove.

    `events` includes `summaries` and `notes`. `sessions` includes forks that share the events.
    `spared` counts the events of idle sessions that are still needed. `quoted` are events that
    stay and seem to repeat erased text. `remains` says where else that text may be.
    """

    events: int
    summaries: int
    notes: int
    sessions: list[str]
    spared: int
    quoted: list[Place]
    remains: list[str]
    dry_run: bool


def ranges(seqs: Iterable[int]) -> tuple[tuple[int, int], ...]:
    """Numbers as the fewest inclusive ranges."""
    found: list[tuple[int, int]] = []
    for seq in sorted(seqs):
        first = found.pop()[0] if found and found[-1][1] == seq - 1 else seq
        found.append((first, seq))
    return tuple(found)
