"""The two tables of a log, on every backend. See docs/storage-format.md."""

from collections.abc import Iterator
from typing import Any

from sqlalchemy import BigInteger, Column, Index, Integer, LargeBinary, MetaData, Table, Text
from sqlalchemy.engine import Dialect
from sqlalchemy.schema import CreateIndex, CreateTable

# 64 bits. In SQLite only a key spelled INTEGER is the rowid, which needs no second index.
NUMBER = BigInteger().with_variant(Integer, "sqlite")

metadata = MetaData()

events = Table(
    "events",
    metadata,
    # Rows are never deleted, so no position is given twice.
    Column("position", NUMBER, primary_key=True),
    Column("session", Text, nullable=False),
    Column("seq", NUMBER, nullable=False),
    Column("run", NUMBER, nullable=False),
    Column("at", Text, nullable=False),
    Column("tag", Text, nullable=False),
    Column("version", Integer, nullable=False),
    Column("link", NUMBER),
    Column("topic", Text),
    Column("batch", Integer),
    Column("key", Text),
    Column("salt", LargeBinary),
    Column("digest", LargeBinary),
    Column("hash", LargeBinary, nullable=False),
    Column("crc", NUMBER, nullable=False),
    Column("body", Text),
)

sessions = Table(
    "sessions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("user_id", Text),
    Column("parent", Text),
    Column("base", NUMBER, nullable=False),
    Column("seq", NUMBER, nullable=False),
    Column("run", NUMBER, nullable=False),
    Column("hash", LargeBinary, nullable=False),
    Column("crc", NUMBER, nullable=False),
    sqlite_with_rowid=False,
)

Index("events_by_session", events.c.session, events.c.seq, unique=True)
Index("sessions_by_user", sessions.c.user_id)

# Partial, so that an ordinary append writes to neither.
_WHERE = ("sqlite_where", "postgresql_where")
_keyed: dict[str, Any] = dict.fromkeys(_WHERE, events.c.key.is_not(None))
_has_topic: dict[str, Any] = dict.fromkeys(_WHERE, events.c.topic.is_not(None))
Index("events_by_key", events.c.session, events.c.key, unique=True, **_keyed)
Index("events_by_topic", events.c.topic, events.c.session, events.c.seq, **_has_topic)


def definitions(dialect: Dialect) -> Iterator[str]:
    """The statements that create the tables and their indexes."""
    for table in metadata.sorted_tables:
        yield str(CreateTable(table).compile(dialect=dialect))
        for index in sorted(table.indexes, key=lambda index: str(index.name)):
            yield str(CreateIndex(index).compile(dialect=dialect))
