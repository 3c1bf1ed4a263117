"""Making whole sessions of the rows that can still be read in a damaged file.

Each event keeps its seq and, unless that is damaged, its position. A `LOST` row fills each seq
that is gone, and the hashes are made anew from there on.
"""

from collections import defaultdict
from collections.abc import Iterator
from heapq import heappop, heappush, merge
from itertools import repeat

from msgspec import Struct
from msgspec.structs import replace

from ..events import Fork
from ..inputs import stamp
from ..store import chain, codec
from ..store.chain import GENESIS, RELEASED, Head, Row, hash_after
from ..store.codec import LOST, NO_TIME
from ..store.sqlite.pages import Cell, Pages
from ..store.sqlite.store import SQLiteStore
from ..values import UNSTORABLE

# No checksum covers a head's seq. One that claims more lost events than this is itself damaged.
_MOST_LOST = 1_000_000


class _Salvaged(Struct):
    head: Head
    cells: dict[int, Cell]
    erased: set[int]
    # By seq. At first the positions that the rows had, and after `_place` those that they get.
    positions: dict[int, int]


class Salvage:
    """`unrecorded` gives, by session, the erased seqs whose `Erasure` has to be written again.

    `lost_keys` gives the keys that can still be read in damaged rows, by session and seq.
    """

    def __init__(self, pages: Pages) -> None:
        self.ownerless: list[str] = []
        self.unrecorded: dict[str, list[int]] = defaultdict(list)
        self._pages = pages
        cells: dict[str, dict[int, Cell]] = defaultdict(dict)
        keys: dict[tuple[str, int], str] = {}
        for _, row, cell in pages.rows():
            if isinstance(row.key, str) and row.key and not UNSTORABLE.search(row.key):
                keys.setdefault((row.session, row.seq), row.key)
            if chain.is_readable(row) and row.tag != LOST:
                cells[row.session].setdefault(row.seq, cell)
        versions, self._users = pages.heads_and_users()
        heads = {
            head.id: head for head in reversed(versions) if head.crc == chain.head_checksum(head)
        }
        self._sessions = {
            id: self._session(id, heads.get(id), cells[id]) for id in sorted({*cells, *heads})
        }
        self.events = sum(len(session.cells) for session in self._sessions.values())
        self._reach_forks()
        self.lost_keys = {place: key for place, key in keys.items() if self._is_lost(*place)}
        _place(list(self._sessions.values()))

    def write_to(self, store: SQLiteStore) -> None:
        # Parents first, since a fork's chain starts from the hash of a row of theirs.
        sessions = sorted(self._sessions.values(), key=lambda session: session.head.base)
        forked = {(session.head.parent, session.head.base): GENESIS for session in sessions}
        with store.exclusive(None):
            for session in sessions:
                head = session.head
                store.create_session(replace(head, hash=forked[head.parent, head.base]))
                store.insert_at(self._rows(session, forked))

    def _is_lost(self, id: str, seq: int) -> bool:
        session = self._sessions.get(id)
        if session is None or type(seq) is not int or seq in session.cells:
            return False
        return session.head.base < seq <= session.head.seq and seq not in session.erased

    def _session(self, id: str, head: Head | None, cells: dict[int, Cell]) -> _Salvaged:
        """Keep the rows that the chain vouches for, and work out how long the session was."""
        session = _Salvaged(head or Head(id, self._user(id)), cells, set(), {})
        blank, last = set(), None
        # The hashes that the next row may follow. A changed row leaves two: stored, and computed.
        previous: list[bytes] = [GENESIS]
        for seq in sorted(cells):
            position, row = self._pages.row(cells[seq])
            if head is None and row.tag == "fork" and last is None:
                session.head = _forked(session.head, row)
            adjacent = seq == (last.seq if last else 0) + 1
            expected = [hash_after(before, row) for before in previous if adjacent]
            previous, last = [row.hash], row
            if expected and row.hash not in expected:
                previous.append(expected[0])
                # The row is whole if only its stored hash was damaged.
                if not self._vouched(expected[0], cells.get(seq + 1), head):
                    continue
            session.positions[seq] = position
            if row.body is None:
                blank.add(seq)
            session.erased.update(*codec.erased_by(row))
        # A row with no `batch` was not the last of its append.
        end = last.seq + (last.batch is None) if last else session.head.base
        if head and head.hash not in previous and head.seq > end:
            end = head.seq if head.seq - end <= _MOST_LOST else end + 1
        session.head = replace(session.head, seq=end)
        self._explain(session, blank - session.erased)
        session.cells = {seq: cells[seq] for seq in session.positions}
        return session

    def _explain(self, session: _Salvaged, blank: set[int]) -> None:
        """An empty row with no `Erasure` is damage, unless that may be among the events lost."""
        last_lost = session.head.seq
        while last_lost in session.positions:
            last_lost -= 1
        for seq in blank:
            if seq < last_lost:
                self.unrecorded[session.head.id].append(seq)
            else:
                del session.positions[seq]

    def _vouched(self, hash: bytes, following: Cell | None, head: Head | None) -> bool:
        """Whether the next row, or else the head, goes on from this hash."""
        if following is None:
            return head is not None and head.hash == hash
        row = self._pages.row(following)[1]
        return hash_after(hash, row) == row.hash

    def _user(self, id: str) -> str | None:
        if id not in self._users:
            self.ownerless.append(id)
        return self._users.get(id, RELEASED)

    def _reach_forks(self) -> None:
        """A fork shows that its parent existed, and how long it was."""
        for fork in [session.head for session in self._sessions.values()]:
            if fork.parent is not None:
                empty = _Salvaged(Head(fork.parent, fork.user), {}, set(), {})
                parent = self._sessions.setdefault(fork.parent, empty)
                parent.head = replace(parent.head, seq=max(parent.head.seq, fork.base))

    def _rows(
        self, session: _Salvaged, forked: dict[tuple[str | None, int], bytes]
    ) -> Iterator[tuple[int, Row]]:
        head = session.head
        chained, run, at = forked[head.parent, head.base], 0, stamp(NO_TIME)
        keys: set[str | None] = set()
        for seq in range(head.base + 1, head.seq + 1):
            if seq in session.cells:
                row = self._pages.row(session.cells[seq])[1]
                run, at = row.run, row.at
                # A damaged index can have let a key in twice.
                row = row._replace(key=None) if row.key in keys else row
                keys.add(row.key)
                # An old copy of a page must not undo an erasure.
                if seq in session.erased:
                    row = row._replace(key=None, salt=None, digest=chain.digest_of(row), body=None)
            else:
                row = codec.lost_row(head.id, seq, run, at, 1)
            row = chain.rechained(chained, row)
            chained = row.hash
            if (head.id, seq) in forked:
                forked[head.id, seq] = chained
            yield session.positions[seq], row


def _forked(head: Head, row: Row) -> Head:
    """A head that was lost, with the origin that the session's first row gives."""
    fork = codec.decode(row.tag, row.version, row.body) if row.body else None
    if isinstance(fork, Fork) and fork.upto == row.seq - 1:
        return replace(head, parent=fork.parent, base=fork.upto)
    return head


def _place(sessions: list[_Salvaged]) -> None:
    """Give every seq a position. Lost ones take the free positions, the most urgent first."""
    claims = [session.positions for session in sessions]
    # Each lost seq, under the position of the next row that its session still has.
    waiting: list[tuple[float, int, int]] = []
    last = 0

    def queue_lost(number: int, after: int) -> None:
        end = after + 1
        while end <= sessions[number].head.seq and end not in claims[number]:
            end += 1
        for seq in range(after + 1, end):
            heappush(waiting, (claims[number].get(end, float("inf")), number, seq))

    def give(number: int, seq: int, least: int = 0) -> None:
        nonlocal last
        sessions[number].positions[seq] = last = max(least, last + 1)

    for number, session in enumerate(sessions):
        session.positions = {session.head.base: 0}
        queue_lost(number, session.head.base)
    # Merged rather than sorted, so that a damaged position cannot reorder its session.
    streams = [zip(claim.values(), repeat(n), claim) for n, claim in enumerate(claims)]
    for position, number, seq in merge(*streams):
        while waiting and (last + 1 < position or seq - 1 not in sessions[number].positions):
            give(*heappop(waiting)[1:])
        give(number, seq, position)
        queue_lost(number, seq)
    while waiting:
        give(*heappop(waiting)[1:])
