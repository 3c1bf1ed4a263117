"""From encoded events to the rows that continue a session's hash chain. No I/O."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, TypeAlias

from msgspec import Struct

from ..events import Reply, Retraction, UserTurn
from ..inputs import stamp
from ..redaction.sealing import key_name
from ..store.chain import SALT_BYTES, content_digest, crc32, header, link_and_topic, next_hash
from ..store.codec import TAGS, VERSION
from .policy import Encoded

# Plain tuples in the order of `chain.Row`, which are quicker to make.
Rows: TypeAlias = list[tuple[Any, ...]]


class Tip(Struct, frozen=True):
    """The end of a session's chain. `runs`, if known, is how many runs it has begun."""

    seq: int
    hash: bytes
    run: int
    runs: int | None = None


def chained(
    session: str,
    tip: Tip,
    encoded: Encoded,
    times: Sequence[datetime],
    salts: bytes,
    key: str | None,
    in_a_run: bool = False,
) -> tuple[Rows, Tip]:
    """The rows that follow `tip`, and the tip after them. A user turn needs `tip.runs`.

    One that a worker writes from `in_a_run` gets a topic, by which its crash can be told.
    """
    seq, hash, run, runs = tip.seq, tip.hash, tip.run, tip.runs
    last, start = seq + len(encoded), 0
    rows: Rows = []
    batch = row_key = stamped = None
    time = ""
    for index, (event, body) in enumerate(encoded):
        seq += 1
        if times[index] is not stamped:
            time = stamp(stamped := times[index])
        kind = type(event)
        call = topic = None
        if kind is UserTurn:
            assert runs is not None
            run = runs = runs + 1
            topic = "run" if in_a_run else None
        elif kind is not Reply:
            call, topic = link_and_topic(event)
            if isinstance(event, Retraction) and event.run is not None:
                run = event.run
        if seq == last:
            batch, row_key = len(encoded), key
        salt = salts[start : (start := start + SALT_BYTES)] + key_name(body)
        fields = (session, seq, run, time, TAGS[kind], VERSION, call, topic, batch)
        label = header(*fields)
        hash = next_hash(hash, content_digest(salt, body, row_key), label)
        rows.append(fields + (row_key, salt, None, hash, crc32(body, crc32(label)), body))  # noqa: RUF005
    return rows, Tip(seq, hash, run, runs)
