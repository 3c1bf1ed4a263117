"""How far a reader may go, when appends can commit out of the order of their positions.

A missing position is either rolled back or still on its way. Its writer took a share of the
fence lock before drawing it, and so before any later position could be seen. Once those who hold
a share now have finished, every gap so far is final. The reader watches them and does not ask
for the lock itself, since every other writer would then queue behind it.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from ...errors import LockTimeout
from ...polling import tries
from .address import Address

Fetch: TypeAlias = Callable[[str, dict[str, Any]], list[tuple[Any, ...]]]

# Over a longer stretch, asking who holds the lock is cheaper than looking for a gap.
_COUNTED = 1000

_LAST = """
SELECT last, last <= %(after)s OR last - %(after)s = (
  SELECT count(*) FROM (
    SELECT FROM "{schema}".events WHERE position > %(after)s ORDER BY position LIMIT {counted}
  ) AS present
) FROM (SELECT coalesce(max(position), 0) AS last FROM "{schema}".events) AS log"""

_HOLDERS = """
SELECT virtualtransaction FROM pg_locks
WHERE locktype = 'advisory' AND objsubid = 1 AND (classid::bigint << 32 | objid::bigint) = %(key)s
  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
  AND pid IS DISTINCT FROM pg_backend_pid()"""


def settled(fetch: Fetch, address: Address, after: int, timeout: float) -> int:
    """The last position now, given once nothing can still appear between it and `after`."""
    sql = _LAST.format(schema=address.schema, counted=_COUNTED)
    ((last, whole),) = fetch(sql, {"after": after})
    if whole:
        return int(last)
    fence = {"key": address.lock("fence")}
    waiting: set[tuple[Any, ...]] | None = None
    # Even the shortest timeout must outlast an ordinary commit.
    timeout = max(timeout, 1)
    for _ in tries(timeout, longest_pause=0.05):
        holders = set(fetch(_HOLDERS, fence))
        waiting = holders if waiting is None else waiting & holders
        if not waiting:
            return int(last)
    raise LockTimeout(
        f"An append to {address.name} has been open for more than {timeout:g} s, "
        "and reading past it could miss its events. Retry, or use a longer timeout."
    )
