"""All the SQL of the log. This is the one place that chooses a backend."""

import os
import re
from typing import TYPE_CHECKING

from ..errors import InvalidInput
from .chain import END, GENESIS, RELEASED, SALT_BYTES, Head, Row, link_and_topic, rechained
from .codec import LOST, NO_TIME, RECOVERED_GAP, TAGS, decode, dump, load, records, unshared
from .codec import VERSION as EVENT_VERSION

if TYPE_CHECKING:
    from .base import Options, Store

DEFAULT_PATH = "agent_data/log.db"

_URL = re.compile(r"([A-Za-z][A-Za-z0-9]+)(?:\+\w+)?://")
_MANGLED_URL = re.compile(r"postgres(ql)?(\+\w+)?:/|\b(password|dbname)=", re.IGNORECASE)


def locate(target: str | os.PathLike[str] | None) -> tuple[str, str]:
    """The backend that `target` names, and its path or URL there."""
    if target is None:
        target = os.environ.get("KERNEL_LOG") or DEFAULT_PATH
    if not isinstance(target, str | os.PathLike) or not os.fspath(target) or "\0" in str(target):
        raise InvalidInput('A log is named by a path, ":memory:" or a database URL.')
    name = os.fspath(target)
    url = _URL.match(name)
    if url is None:
        # It would become a file, named after its password.
        if _MANGLED_URL.search(name):
            raise InvalidInput("Name a PostgreSQL log by a str that starts with postgresql://.")
        return "sqlite", name
    if url[1] == "sqlite":
        from sqlalchemy import make_url

        try:
            return "sqlite", make_url(name).database or ":memory:"
        except ValueError:
            raise InvalidInput("Write a SQLite URL as sqlite:///PATH, or give the path.") from None
    if url[1] in ("postgresql", "postgres"):
        return "postgres", name
    raise InvalidInput(f"{url[1]}:// is not supported. Use a path, sqlite:// or postgresql://.")


def open_store(target: str | os.PathLike[str] | None, options: "Options") -> "Store":
    backend, name = locate(target)
    if backend == "postgres":
        from .postgres import PostgresStore

        return PostgresStore(name, options)
    from .sqlite.store import SQLiteStore

    return SQLiteStore(name, options)
