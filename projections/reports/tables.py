"""The tables that the reports are answered from. Times are microseconds since 1970, in UTC."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from json.encoder import encode_basestring_ascii as _quoted
from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Double,
    Index,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

from kernel.prices import COUNTS

from ..stored import escape

DAY = 86_400_000_000
_EPOCH = datetime.fromtimestamp(0, UTC)
_DAYS_BEFORE_1970 = _EPOCH.toordinal()
_MICROSECOND = timedelta(microseconds=1)

metadata = MetaData()


def micros(at: datetime) -> int:
    return (at - _EPOCH) // _MICROSECOND


def time_of(micros: int) -> datetime:
    return _EPOCH + timedelta(microseconds=micros)


def rounded_down(at: ColumnElement[int], span: int) -> ColumnElement[int]:
    """`span` divides a day. SQL divides toward zero, so count from before the earliest date."""
    return at - (at + _DAYS_BEFORE_1970 * DAY) % span


def tag_lines(tags: Mapping[str, str]) -> str:
    """Each tag as JSON between line breaks, so that having a tag is having a substring."""
    return "".join([f"\n[{_quoted(name)},{_quoted(value)}]\n" for name, value in tags.items()])


def tags_in(lines: str) -> dict[str, str]:
    return dict(json.loads(line) for line in lines.split("\n") if line)


def score_text(value: float | str) -> str:
    """What a score is matched by, so that 1, 1.0 and "1" are the same."""
    return escape(value) if isinstance(value, str) else str(value + 0).removesuffix(".0")


def _numbers(*names: str) -> list[Column[Any]]:
    return [Column(name, BigInteger) for name in names]


def _by_time(name: str, *columns: Column[Any]) -> Table:
    """A row for an event. They lie in order of time, so a period costs the same in any log."""
    return Table(
        name,
        metadata,
        Column("at", BigInteger, primary_key=True),
        Column("position", BigInteger, primary_key=True),
        Column("session", Text),
        Column("run", BigInteger),
        *columns,
        sqlite_with_rowid=False,
    )


totals = Table(
    "report_totals",
    metadata,
    *_numbers("events", "sessions", "completed", "failed", "unfinished", "tool_calls", "failures"),
    *_numbers("hung_up"),
)

sessions = Table(
    "report_sessions",
    metadata,
    Column("session", Text, primary_key=True),
    Column("user_id", Text, index=True),
    Column("parent", Text),
    Column("status", Text),
    *_numbers("events", "runs", "open_calls", "erased", "first_at", "last_at"),
    Column("state", LargeBinary),
    Column("attention", BigInteger),
    Index("report_sessions_by_attention", "attention", "last_at"),
    Index("report_sessions_by_time", "last_at"),
)

# The columns are the fields of `state.Run`.
runs = Table(
    "report_runs",
    metadata,
    Column("session", Text, primary_key=True),
    Column("run", BigInteger, primary_key=True),
    *_numbers("at", "position", "seq", "last_at"),
    Column("status", Text),
    Column("tags", Text),
    *_numbers("shared", "undone", "tool_calls", "tool_errors", "answer", "hung_up"),
    *(Column(name, Double) for name in ("model_time", "tool_time")),
    # With `shared`, a period's runs are counted from the index alone.
    Index("report_runs_by_time", "at", "position", "shared"),
    sqlite_with_rowid=False,
)

# The latest score of each name. `number` is NULL for a word.
scores = Table(
    "report_scores",
    metadata,
    Column("session", Text, primary_key=True),
    Column("run", BigInteger, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("value", Text),
    Column("number", Double),
    sqlite_with_rowid=False,
)

TOKENS = tuple(COUNTS)

# Part 0 is the reply. Each request that the server made by itself for it is another part.
# `usage` is the whole `Usage`, as JSON, if tokens and tier do not say what it costs.
replies = _by_time(
    "report_replies",
    Column("part", BigInteger, primary_key=True),
    Column("model", Text),
    Column("duration", Double),
    *_numbers("copy", *TOKENS),
    *(Column(name, Text) for name in ("tier", "usage")),
)

# The columns are the fields of `copies.Sighting`.
sightings = Table(
    "report_sightings",
    metadata,
    Column("response", BigInteger, primary_key=True),
    Column("position", BigInteger, primary_key=True),
    Column("at", BigInteger),
    *(Column(name, Text) for name in ("session", "witness")),
    Column("duration", Double),
    *_numbers("input", "output", "said", "asked", "thread"),
    sqlite_with_rowid=False,
)

# `reply_at` and `reply` are the time and position of the reply that made the call, or 0.
calls = _by_time(
    "report_calls",
    *_numbers("reply_at", "reply"),
    *(Column(name, Text) for name in ("model", "tool")),
    Column("duration", Double),
)

# The columns are the fields of `state.Fault`.
failures = _by_time(
    "report_failures",
    Column("kind", Text, primary_key=True),
    *_numbers("seq", "cause"),
    *(Column(name, Text) for name in ("tool", "pattern", "message", "origin")),
)
Index("report_failures_by_cause", failures.c.cause, failures.c.at)
