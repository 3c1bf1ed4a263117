import secrets
import socket
import subprocess
import sys
import traceback

import pytest

import kernel
import projections

psycopg = pytest.importorskip("psycopg")


@pytest.fixture
def log(postgres_url):
    with kernel.open(postgres_url) as opened:
        yield opened


@pytest.fixture
def admin(postgres):
    with postgres.connect() as connection:
        yield connection


@pytest.fixture
def schema(postgres_url):
    return postgres_url.rpartition("=")[2]


@pytest.fixture
def role(admin, postgres, postgres_url):
    """A role with no privileges, and the log's URL as that role."""
    name = f"role_{secrets.token_hex(4)}"
    admin.execute(f"CREATE ROLE {name} LOGIN PASSWORD '{postgres.password}'")
    return name, postgres_url.replace("tester", name)


def schemas(admin):
    return {name for (name,) in admin.execute("SELECT nspname FROM pg_namespace")}


def test_logs_keep_to_schemas_of_their_own(postgres, admin, schema, log, chat):
    chat.user("one")
    assert projections.runs(log).total == 1
    with kernel.open(postgres.fresh_url().replace("postgresql", "postgresql+psycopg")) as second:
        assert projections.runs(second).total == 0
    assert {schema, f"{schema}_derived"} <= schemas(admin)
    assert not admin.execute("SELECT 1 FROM pg_tables WHERE schemaname = 'public'").fetchall()


def test_reading_creates_no_schema(admin, postgres_url):
    before = schemas(admin)
    with pytest.raises(kernel.NotFound):
        kernel.open(postgres_url, read_only=True)
    assert schemas(admin) == before


@pytest.mark.parametrize("suffix", ["", "_derived"])
def test_a_foreign_schema_is_left_alone(admin, postgres_url, schema, suffix):
    admin.execute(f"CREATE SCHEMA {schema}{suffix} CREATE TABLE events (id int)")
    before = schemas(admin)
    with pytest.raises(kernel.UnsupportedLog, match="left untouched"):
        kernel.open(postgres_url)
    assert schemas(admin) == before


def test_foreign_tables_are_never_dropped_as_derived_data(admin, schema, log):
    admin.execute(f"CREATE SCHEMA {schema}_derived CREATE TABLE checkpoints (id int)")
    with pytest.raises(kernel.UnsupportedLog):
        projections.runs(log)
    assert admin.execute(f"SELECT id FROM {schema}_derived.checkpoints").fetchall() == []


def test_a_database_that_cannot_hold_all_text_is_refused(admin, postgres):
    admin.execute("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    with pytest.raises(kernel.UnsupportedLog, match="LATIN1"):
        kernel.open(postgres.url.removesuffix("postgres") + "latin")


def test_a_newer_format_is_refused(admin, schema, log, postgres_url):
    admin.execute(f"CREATE OR REPLACE VIEW {schema}.kernel_format AS SELECT 2 AS version")
    with pytest.raises(kernel.UnsupportedLog, match="version 2"):
        kernel.open(postgres_url)


@pytest.mark.parametrize("sql", ["TRUNCATE {}.events", "TRUNCATE {}.sessions"])
def test_the_database_refuses_to_truncate(admin, schema, chat, sql):
    with pytest.raises(psycopg.IntegrityError, match="append-only"):
        admin.execute(sql.format(schema))


def test_verify_names_a_disabled_guard_and_a_cached_sequence(admin, schema, log):
    admin.execute(f"ALTER TABLE {schema}.events DISABLE TRIGGER events_append_only")
    admin.execute(f"ALTER SEQUENCE {schema}.events_position_seq CACHE 10")
    guard, sequence = (problem.message for problem in log.verify().problems)
    assert "events_append_only" in guard and "CACHE 1" in sequence


@pytest.mark.parametrize("column", ["body", "salt"])
def test_a_row_that_lost_a_column_is_not_backed_up(admin, schema, log, chat, tmp_path, column):
    chat.user("Hello.")
    admin.execute(f"SET kernel.unguarded = on; UPDATE {schema}.events SET {column} = NULL")
    with pytest.raises(kernel.CorruptLog):
        log.backup(tmp_path / "backup.db")


@pytest.mark.parametrize("whole", [True, False])
def test_dropping_derived_data_loses_nothing(admin, schema, log, chat, whole):
    chat.user("one")
    before, derived = projections.runs(log), f"{schema}_derived"
    found = admin.execute("SELECT tablename FROM pg_tables WHERE schemaname = %s", [derived])
    tables = ", ".join(f"{derived}.{name}" for (name,) in found if name != "checkpoints")
    admin.execute(f"DROP SCHEMA {derived} CASCADE" if whole else f"DROP TABLE {tables}")
    assert projections.runs(log) == before


def test_a_role_needs_only_two_empty_schemas(admin, schema, role, postgres_url):
    name, url = role
    with pytest.raises(kernel.ReadOnlyLog, match="permission denied"):
        kernel.open(url)
    for made in (schema, f"{schema}_derived"):
        admin.execute(f"CREATE SCHEMA {made} AUTHORIZATION {name}")
    with kernel.open(url) as log, kernel.open(postgres_url) as as_admin:
        log.session("chat").user("one")
        assert projections.runs(as_admin).total == 1
        assert log.erase(session="chat").events == 1
        assert projections.runs(log) == projections.runs(as_admin)


def test_a_role_that_may_only_read_still_gets_reports(admin, schema, role, chat):
    name, url = role
    chat.user("환불을 원해요")
    admin.execute(f"GRANT USAGE ON SCHEMA {schema} TO {name}")
    admin.execute(f"GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {name}")
    with kernel.open(url) as log:
        assert (projections.runs(log).total, len(projections.search(log, "환불"))) == (1, 1)
        assert log.verify().ok
        with pytest.raises(kernel.ReadOnlyLog):
            log.session("chat").user("two")


def test_a_role_that_may_append_cannot_erase(admin, schema, role, chat):
    name, url = role
    admin.execute(
        f"GRANT USAGE ON SCHEMA {schema} TO {name};"
        f"GRANT USAGE ON ALL SEQUENCES IN SCHEMA {schema} TO {name};"
        f"GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {name};"
        f"GRANT INSERT ON {schema}.events TO {name};"
        f"GRANT INSERT, UPDATE ON {schema}.sessions TO {name}"
    )
    with kernel.open(url) as log:
        writer = log.session("chat")
        writer.user("one")
        writer.reply("two")
        admin.execute(f"GRANT UPDATE ON {schema}.events TO {name}")
        with pytest.raises(kernel.ReadOnlyLog, match="only the owner"):
            log.erase(session="chat")
    assert [record.event.text for record in chat.events()] == ["one", "two"]


@pytest.mark.parametrize(
    ("durability", "default", "plain", "claim"),
    [
        ("full", "off", "on", "on"),
        ("full", "remote_apply", "remote_apply", "remote_apply"),
        ("normal", "on", "off", "on"),
    ],
)
def test_commits_wait_for_the_disk_as_asked(
    admin, schema, postgres_url, durability, default, plain, claim
):
    url = f"{postgres_url}&options=-c%20synchronous_commit%3D{default}"
    with kernel.open(url, durability=durability) as log:
        admin.execute(
            f"ALTER TABLE {schema}.events ADD mode text "
            "DEFAULT current_setting('synchronous_commit')"
        )
        chat = log.session("chat")
        chat.user("in a transaction")
        chat.reply("from a cached head")
        chat.call(lambda: None)
        log.session("new").call(lambda: None)
    found = admin.execute(f"SELECT mode FROM {schema}.events ORDER BY position").fetchall()
    assert [mode for (mode,) in found] == [plain, plain] + [claim, claim, plain] * 2


def on_disk(postgres, admin, text):
    admin.execute("CHECKPOINT")
    files = (postgres.data / "base").glob("*/*")
    return any(text.encode() in file.read_bytes() for file in files if file.is_file())


def test_erasure_reaches_the_tables_files_once_older_readers_end(
    postgres, postgres_url, admin, schema
):
    marker = f"marker{secrets.token_hex(4)}"
    with kernel.open(postgres_url, timeout=0.3) as log, postgres.connect() as reader:
        log.session("chat", user=marker).append(kernel.UserTurn(f"I am {marker}"), key=marker)
        assert projections.search(log, marker) and on_disk(postgres, admin, marker)
        reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        with pytest.raises(kernel.ErasureIncomplete, match=f"process {reader.info.backend_pid}"):
            log.erase(user=marker)
        reader.execute("ROLLBACK")
    with kernel.open(postgres_url) as log:
        assert "WAL" in " ".join(log.erase(user=marker).remains)
    assert not on_disk(postgres, admin, marker)


@pytest.mark.parametrize("view", [False, True])
def test_erasure_keeps_what_was_granted_on_the_table_or_built_on_it(admin, schema, role, log, view):
    def shape():
        return admin.execute(
            "SELECT relname, relacl::text, relowner, pg_get_indexdef(oid) FROM pg_class "
            f"WHERE relnamespace = '{schema}'::regnamespace ORDER BY 1"
        ).fetchall()

    log.session("chat").user("one")
    admin.execute(
        f"GRANT SELECT, INSERT ON {schema}.events TO {role[0]};"
        f"ALTER DEFAULT PRIVILEGES IN SCHEMA {schema} GRANT UPDATE ON TABLES TO {role[0]};"
        f"CREATE INDEX theirs ON {schema}.events (at)"
    )
    if view:
        admin.execute(f"CREATE VIEW {schema}.tags AS SELECT tag FROM {schema}.events")
    before = shape()
    log.erase(session="chat")
    assert shape() == before
    assert (log.session("chat").user("two").position, log.verify().ok) == (3, True)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://tester:hunter2@{server}/postgres",
        "postgresql://tester@{server}/postgres?password=hunter2",
        "postgresql://tester@{server}/postgres?sslpassword=hunter2",
        "postgresql://tester:hunter2@{closed}/postgres",
        "postgresql://tester:x@hunter2@{server}/postgres",
        "postgresql://127.0.0.1:hunter2/x@{server}/postgres",
        "postgresql://{server}/hunter2@{server}/postgres",
        "postgresql://tester:%zzhunter2@{server}/postgres",
        "postgresql://tester:%ffhunter2@{server}/postgres",
        "postgresql://tester:hunter2 x@{server}/postgres",
        "postgresql://127.0.0.1:hunter2/postgres",
        "postgresql://tester:hunter2@[::1/postgres",
        "postgresql://tester@{server}/postgres?password=x&hunter2",
        "postgresql://tester:hunter2@{server}/postgres?schema=Not-Plain",
        "postgresql://tester:hunter2@{server}/postgres?connect_timeout=soon",
    ],
)
def test_a_url_that_fails_does_not_show_its_password(postgres, cli, caplog, url):
    caplog.set_level("DEBUG")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = url.format(
            server=f"127.0.0.1:{postgres.port}", closed=f"127.0.0.1:{closed.getsockname()[1]}"
        )
        with pytest.raises(kernel.KernelError) as caught:
            kernel.open(url)
        printed = cli("verify", "--log", url)
    assert (printed.code, printed.err.count("\n")) == (1, 1)
    assert caught.value.__context__ is None
    shown = "".join(traceback.format_exception(caught.value)) + printed.err + caplog.text
    assert "hunter2" not in shown


def test_an_open_log_is_named_without_its_password(postgres, postgres_url, log):
    assert repr(log) == f"<Log {postgres_url.replace(f':{postgres.password}', '')}>"


def test_without_psycopg_the_error_names_the_extra(postgres_url):
    code = f"import sys, kernel; sys.modules['psycopg'] = None; kernel.open({postgres_url!r})"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "MissingExtra" in printed and ".[postgres]" in printed
