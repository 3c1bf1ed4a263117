"""The log on a PostgreSQL server."""

from ...errors import missing_extra

try:
    import psycopg  # noqa: F401
except ImportError:
    raise missing_extra("postgres", "A log on PostgreSQL") from None

from .store import PostgresStore

__all__ = ["PostgresStore"]
