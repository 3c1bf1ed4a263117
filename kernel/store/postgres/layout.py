"""Creating a log's schema, and telling one from any other."""

from typing import Any

from sqlalchemy import Column, String
from sqlalchemy.dialects.postgresql.base import PGDDLCompiler
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from ...errors import UnsupportedLog
from ..base import APPEND_ONLY, FORMAT_VERSION, Options, no_log, too_new
from ..schema import definitions
from . import writes
from .connections import Address, Connection, begin

MARKER = "kernel_format"
UNGUARDED = "kernel.unguarded"
TRIGGERS = {
    "events_append_only": "BEFORE UPDATE OR DELETE OR TRUNCATE ON events",
    "sessions_no_delete": "BEFORE DELETE OR TRUNCATE ON sessions",
}
_REFUSE = f"""
CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
  IF TG_OP <> 'UPDATE' OR current_setting('{UNGUARDED}', true) IS DISTINCT FROM 'on' THEN
    RAISE integrity_constraint_violation USING MESSAGE = '{APPEND_ONLY}';
  ELSIF NOT pg_has_role((SELECT relowner FROM pg_class WHERE oid = TG_RELID), 'USAGE') THEN
    RAISE insufficient_privilege USING MESSAGE = 'only the owner of a log may erase from it';
  END IF;
  RETURN NULL;
END $$"""

# The planner's statistics are samples of values, which would outlive an erasure.
_NO_SAMPLES = "ALTER TABLE {} ALTER {} SET STATISTICS 0"
TUNING = {
    "events": [_NO_SAMPLES.format("events", name) for name in ("body", "key", "salt")],
    "sessions": [
        _NO_SAMPLES.format("sessions", "user_id"),
        # Room on each page lets a head move without touching an index.
        "ALTER TABLE sessions SET (fillfactor = 70)",
    ],
}


class BytewiseText(PGDDLCompiler):
    """Text sorts as it does in SQLite, and no upgrade of the C library can spoil an index."""

    def get_column_specification(self, column: Column[Any], **options: Any) -> str:
        plain: str = super().get_column_specification(column, **options)  # type: ignore[no-untyped-call]
        return f'{plain} COLLATE "C"' if isinstance(column.type, String) else plain


def prepare(connection: Connection, address: Address, options: Options) -> None:
    """Check that the schema holds a log that we can use, creating one if it is empty."""
    _check_server(connection, address)
    if not is_ours(connection, address, address.schema):
        if options.read_only:
            raise no_log(address.name)
        lock = f"SELECT pg_advisory_xact_lock({address.lock('creation')})"
        connection.execute(begin(max(options.timeout, 15)) + lock)
        if not is_ours(connection, address, address.schema):
            is_ours(connection, address, address.derived_schema)  # Raises if it is another's.
            _create(connection, address)
        connection.commit()
    ((version,),) = connection.execute(f'SELECT version FROM "{address.schema}".{MARKER}')
    if version > FORMAT_VERSION:
        raise too_new(address.name, version)


def is_ours(connection: Connection, address: Address, schema: str) -> bool:
    """False for a schema that is absent or empty. One that holds anything else is refused."""
    ((marked,),) = connection.execute(
        "SELECT bool_or(relname = %s) FROM pg_class "
        "WHERE relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = %s)",
        (MARKER, schema),
    )
    if marked is False:
        raise UnsupportedLog(
            f'The schema "{schema}" of {address.name} holds tables that are not a kernel log\'s, '
            "and was left untouched. Choose another with ?schema=NAME."
        )
    return bool(marked)


def adopt(connection: Connection, schema: str) -> None:
    """Mark an absent or empty schema as ours."""
    # IF NOT EXISTS would ask for a privilege that a role with a schema made for it may lack.
    if not connection.execute("SELECT 1 FROM pg_namespace WHERE nspname = %s", (schema,)).rowcount:
        connection.execute(f'CREATE SCHEMA "{schema}"')
    connection.execute(f'CREATE VIEW "{schema}".{MARKER} AS SELECT {FORMAT_VERSION} AS version')


def _check_server(connection: Connection, address: Address) -> None:
    ((standby, encoding),) = connection.execute(
        "SELECT pg_is_in_recovery(), current_setting('server_encoding')"
    )
    if standby:
        raise UnsupportedLog(
            f"{address.name} is a standby, where a reader cannot tell which appends are still on "
            "their way. Connect to the primary."
        )
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise UnsupportedLog(
            f"The database of {address.name} is in {encoding}, which cannot hold all text. "
            "Use one created with ENCODING 'UTF8'."
        )


def _create(connection: Connection, address: Address) -> None:
    dialect = PGDialect_psycopg()  # type: ignore[no-untyped-call]
    dialect.ddl_compiler = BytewiseText
    adopt(connection, address.schema)
    statements = [
        f'SET LOCAL search_path = "{address.schema}"',
        *definitions(dialect),
        *TUNING["events"],
        *TUNING["sessions"],
        writes.functions(address),
        _REFUSE,
        *(f"CREATE TRIGGER {name} {on} EXECUTE FUNCTION refuse()" for name, on in TRIGGERS.items()),
    ]
    connection.execute(";".join(statements))
