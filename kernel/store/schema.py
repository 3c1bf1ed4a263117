"""The two tables of a log, on every backend. See docs/storage-format.md.

The statements that every backend runs. Each is compiled once, on first use.
"""

from collections.abc import Callable
from typing import Any

from sqlalchemy import (
    BigInteger,
    ClauseElement,
    Column,
    ColumnElement,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    bindparam,
    exists,
    func,
    literal_column,
    null,
    select,
    union_all,
)

from .chain import Row
from .codec import VERSION

FORMAT_VERSION = 1
APPEND_ONLY = "the log is append-only"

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
_keyed, _has_topic = events.c.key.is_not(None), events.c.topic.is_not(None)
Index(
    "events_by_key",
    events.c.session,
    events.c.key,
    unique=True,
    sqlite_where=_keyed,
    postgresql_where=_keyed,
)
Index(
    "events_by_topic",
    events.c.topic,
    events.c.session,
    events.c.seq,
    sqlite_where=_has_topic,
    postgresql_where=_has_topic,
)


# Takes the backend's expression for a body as bytes.
Statement = Callable[[ColumnElement[Any]], ClauseElement]

IDS = [f"id{number}" for number in range(100)]

_c = events.c
_CHECKED = [_c.position, *(_c[name] for name in Row._fields[:9]), _c.crc]
_BRIEF = [_c.position, _c.run, _c.at, _c.tag, _c.link, _c.topic, _c.batch, _c.crc]
_WHOLE = [_c.position, *(_c[name] for name in Row._fields[:-1])]
_of_session = _c.session == bindparam("session")
_current = _c.version == VERSION
_of_topic = _c.topic == bindparam("topic")
_seqs = (_c.seq > bindparam("after")) & (_c.seq <= bindparam("upto"))
_positions = (_c.position > bindparam("after")) & (_c.position <= bindparam("upto"))
_limit: Any = bindparam("limit")
_of_user = sessions.c.user_id == bindparam("user")
_by_user = _c.session.in_(select(sessions.c.id).where(_of_user))
_STAMP = [func.count(), func.count(_c.salt), func.max(_c.position)]
_later = events.alias("later")
_answered = exists().where(
    _later.c.session == _c.session,
    _later.c.seq > _c.seq,
    _later.c.link == _c.link,
    _later.c.tag == "tool_result",
)


def _in_session(columns: list[Any], order: Any, *where: Any) -> Statement:
    return lambda body: (
        select(*columns, body).where(_of_session, _seqs, *where).order_by(order).limit(_limit)
    )


def _in_log(columns: list[Any]) -> Statement:
    return lambda body: select(*columns, body).where(_positions).order_by(_c.position).limit(_limit)


STATEMENTS: dict[str, Statement] = {
    "forward": _in_session(_CHECKED, _c.seq),
    "backward": _in_session(_CHECKED, _c.seq.desc()),
    "forward brief": _in_session(_BRIEF, _c.seq, _current),
    "backward brief": _in_session(_BRIEF, _c.seq.desc(), _current),
    "forward topic": _in_session(_CHECKED, _c.seq, _of_topic),
    "backward topic": _in_session(_CHECKED, _c.seq.desc(), _of_topic),
    "rows of": _in_session(_WHOLE, _c.seq),
    "read after": _in_log(_CHECKED),
    "rows after": _in_log(_WHOLE),
    "topic": lambda body: select(*_CHECKED, body).where(_of_topic),
    "user topic": lambda body: select(*_CHECKED, body).where(_of_topic, _by_user),
    "stamps": lambda _: union_all(
        select(literal_column("0"), *_STAMP).where(_c.topic == bindparam("shared")),
        select(literal_column("1"), *_STAMP).where(_of_topic, _by_user),
    ),
    "due": lambda _: select(_c.link).where(_of_session, _of_topic, ~_answered).order_by(_c.link),
    "salts": lambda _: select(_c.seq, _c.salt).where(_of_session, _seqs),
    "keyed": lambda _: select(_c.seq, _c.batch).where(_of_session, _c.key == bindparam("key")),
    "last turn": lambda _: (
        select(_c.run)
        .where(_of_session, _seqs, _c.tag == "user")
        .order_by(_c.seq.desc())
        .limit(_limit)
    ),
    "latest": lambda _: (
        select(_c.session)
        .where(func.substr(_c.session, 1, func.length(bindparam("prefix"))) != bindparam("prefix"))
        .order_by(_c.position.desc())
        .limit(_limit)
    ),
    "last position": lambda _: select(func.max(_c.position)),
    "fingerprint": lambda _: select(_c.hash).where(_c.position == bindparam("position")),
    "head": lambda _: select(sessions).where(sessions.c.id == bindparam("session")),
    "heads": lambda _: select(sessions),
    "ids": lambda _: select(sessions).where(sessions.c.id.in_([bindparam(name) for name in IDS])),
    "user heads": lambda _: select(sessions).where(_of_user),
    "forks": lambda _: select(sessions).where(sessions.c.parent == bindparam("session")),
    "create session": lambda _: sessions.insert(),
    "set user": lambda _: (
        sessions.update()
        .where(sessions.c.id == bindparam("session"))
        .values(user_id=bindparam("user"), crc=bindparam("checksum"))
    ),
    "blank": lambda _: (
        events.update()
        .where(_c.session == bindparam("of"), _c.seq == bindparam("number"))
        .values(key=null(), salt=null(), body=null())
        .values(digest=bindparam("content"), crc=bindparam("checksum"))
    ),
}
