"""Writing a log's tables to new files after an erasure, since `VACUUM` leaves old bytes in a file.

`CLUSTER` would do it in one statement, but stops every reader and writer until it is done. Events
are only ever added, so their table is copied with no such lock, and that is taken just to add the
latest rows and put the copy in its place. It is all one transaction.
"""

from psycopg.errors import LockNotAvailable

from ...errors import ErasureIncomplete, StorageError
from ...polling import tries
from ..base import Store, timed_out
from .connections import Connection, Connections, begin
from .layout import TUNING

# Those for whose sake the server would keep row versions from before transaction `now`.
_OLDER = """
SELECT 'server process ' || pid FROM pg_stat_activity
WHERE pid <> pg_backend_pid() AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
  AND (age(backend_xid) > age(%(now)s::xid) OR age(backend_xmin) > age(%(now)s::xid)
       AND coalesce(datname = current_database(), true))
UNION ALL
SELECT 'replication slot ' || slot_name FROM pg_replication_slots
WHERE age(xmin) > age(%(now)s::xid)
UNION ALL
SELECT 'prepared transaction ' || transaction FROM pg_prepared_xacts
WHERE age(transaction) > age(%(now)s::xid)"""

# Whether something that a copy would lose or break is tied to the table: a view, a foreign key,
# a constraint, a policy, a publication or a grant on a column.
_HAS_TIES = """
SELECT EXISTS (
  SELECT FROM pg_depend WHERE refclassid = 'pg_class'::regclass AND refobjid = 'events'::regclass
    AND classid <> ALL ('{pg_class,pg_type,pg_attrdef,pg_trigger,pg_constraint}'::regclass[]))
OR EXISTS (
  SELECT FROM pg_constraint
  WHERE 'events'::regclass IN (conrelid, confrelid) AND contype NOT IN ('p', 'n'))
OR EXISTS (SELECT FROM pg_inherits WHERE 'events'::regclass IN (inhrelid, inhparent))
OR EXISTS (SELECT FROM pg_attribute WHERE attrelid = 'events'::regclass AND attacl NOTNULL)
OR EXISTS (SELECT FROM pg_publication_tables WHERE schemaname = current_schema())
OR (SELECT relrowsecurity OR reltablespace <> 0 FROM pg_class WHERE oid = 'events'::regclass)"""

# For each index: the statement that builds it on the copy, and the one that gives it its name.
_INDEXES = """
SELECT format('CREATE %s INDEX afresh_%s ON afresh %s', CASE WHEN indisunique THEN 'UNIQUE' END,
              indexrelid, substring(pg_get_indexdef(indexrelid) FROM ' USING .*')),
       format(CASE WHEN indisprimary
              THEN 'ALTER TABLE events ADD CONSTRAINT %2$I PRIMARY KEY USING INDEX afresh_%1$s'
              ELSE 'ALTER INDEX afresh_%s RENAME TO %I' END, indexrelid, relname)
FROM pg_index JOIN pg_class ON oid = indexrelid WHERE indrelid = 'events'::regclass"""

# The statements that give the copy the table's owner, sequence and grants, and no other grants.
_HANDOVER = """
WITH grants AS (
  SELECT relname, privilege_type, CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END AS further,
         CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
  FROM pg_class, aclexplode(relacl) WHERE oid IN ('events'::regclass, 'afresh'::regclass)
    AND grantee <> relowner)
SELECT 1, format('ALTER TABLE afresh OWNER TO %s; ALTER SEQUENCE %s OWNED BY afresh.position',
                 relowner::regrole, pg_get_serial_sequence('events', 'position'))
FROM pg_class WHERE oid = 'events'::regclass
UNION SELECT 2, format('REVOKE ALL ON afresh FROM %s', role) FROM grants WHERE relname = 'afresh'
UNION SELECT 3, format('GRANT %s ON afresh TO %s %s', privilege_type, role, further)
FROM grants WHERE relname = 'events' ORDER BY 1"""

_TRIGGERS = "SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE tgrelid = 'events'::regclass"
_COPY = "INSERT INTO afresh SELECT * FROM events WHERE position > {}"


def scrub(store: Store, connections: Connections) -> None:
    address, timeout = connections.address, store.options.timeout
    start = (
        f'{begin(timeout)} SET LOCAL search_path = "{address.schema}";'
        "SET LOCAL statement_timeout = 0; SET LOCAL synchronous_commit = on;"
        "SET LOCAL enable_sort = on; SET LOCAL enable_seqscan = on;"
        f"SELECT pg_advisory_xact_lock({address.lock('rewrite')})"
    )

    def rewrite(connection: Connection) -> None:
        connection.execute(start)
        if connection.execute(_HAS_TIES).fetchone() == (True,):
            _lock(store, connection, "events")
            connection.execute("CLUSTER events USING events_pkey")
        else:
            _replace_events(store, connection)
        # Heads change, so a copy would fall behind. There is only one row for each session.
        connection.execute(f"COMMIT; {start}")
        _lock(store, connection, "sessions")
        connection.execute("CLUSTER sessions USING sessions_pkey; COMMIT")

    _outwait_older_transactions(store)
    try:
        connections.run(rewrite)
    except StorageError as error:
        raise ErasureIncomplete(f"The server's files could not be rewritten: {error}") from None


def _outwait_older_transactions(store: Store) -> None:
    ((now,),) = store.fetch("SELECT pg_current_xact_id()::xid::text", {})
    for _ in tries(store.options.timeout, longest_pause=0.1):
        if not (older := store.fetch(_OLDER, {"now": now})):
            return
    raise ErasureIncomplete(
        "The server keeps the old rows for a transaction that began before the erasure "
        f"({older[0][0]}). Let it end."
    )


def _replace_events(store: Store, connection: Connection) -> None:
    def copy_new(after: int) -> int:
        upto = store.settled(after)
        connection.execute(f"{_COPY.format(after)} AND position <= {upto}")
        return upto

    indexes = connection.execute(_INDEXES).fetchall()
    connection.execute("CREATE TABLE afresh (LIKE events INCLUDING ALL EXCLUDING INDEXES)")
    copied = copy_new(0)
    connection.execute(";".join(build for build, _ in indexes))
    copied = copy_new(copied)
    _lock(store, connection, "events")
    steps = [
        _COPY.format(copied),
        *(statement for _, statement in connection.execute(_HANDOVER)),
        "DROP TABLE events; ALTER TABLE afresh RENAME TO events",
        *(naming for _, naming in indexes),
        *(statement for (statement,) in connection.execute(_TRIGGERS)),
        *TUNING["events"],
    ]
    connection.execute(";".join(steps))


def _lock(store: Store, connection: Connection, table: str) -> None:
    """In short tries, since appends queue behind whoever waits for this lock."""
    timeout = store.options.timeout
    for _ in tries(max(timeout, 1), longest_pause=0.5):
        try:
            connection.execute(f"SAVEPOINT try; SET LOCAL lock_timeout = 100; LOCK {table}")
        except LockNotAvailable:
            connection.execute("ROLLBACK TO try")
        else:
            return
    raise timed_out(store.name, timeout)
