import asyncio
import os
import shutil
import sqlite3
from contextlib import closing

import pytest

import kernel
import projections
from kernel import import_files
from tests.kernel.files.samples import said, save, texts

ITEMS = [
    said("user", "재고?"),
    {"type": "function_call", "call_id": "c", "name": "stock", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "12"},
]


@pytest.fixture
def session(tmp_path):
    """The SDK's own session, still open, so that its items are in the WAL."""
    from agents import SQLiteSession

    (tmp_path / "app #1").mkdir()
    session = SQLiteSession("kim", tmp_path / "app #1" / "sessions.db", messages_table="said")
    asyncio.run(session.add_items(ITEMS))
    yield session
    session.close()


@pytest.mark.parametrize("state", ["closed", "crashed", "copied without its index"])
def test_a_database_is_imported_and_no_byte_beside_it_changes(memory, session, tmp_path, state):
    if state == "closed":
        session.close()
    odd = "copy?" if os.name == "posix" else "copy%3F"
    folder = shutil.copytree(tmp_path / "app #1", tmp_path / odd)
    assert (folder / "sessions.db-wal").exists() == (state != "closed")
    if state == "copied without its index":
        (folder / "sessions.db-shm").unlink()
    before = {file: file.read_bytes() for file in folder.iterdir()}
    outcome = import_files(memory, folder)
    assert (outcome.names, outcome.skipped, outcome.warnings) == (["kim"], [], [])
    assert projections.history(memory.session("kim")).to("openai-responses")["input"] == ITEMS
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_database_in_use_adds_what_it_has_gained(memory, session):
    import_files(memory, session.db_path)
    asyncio.run(session.add_items([said("assistant", "12개")]))
    assert import_files(memory, session.db_path).events == 2
    assert texts(memory, "kim")[-1] == "12개"


def test_a_bad_row_is_skipped_and_the_others_keep_their_times(memory, session):
    session.close()
    with closing(sqlite3.connect(session.db_path)) as raw, raw:
        raw.execute("UPDATE said SET created_at = '2026-03-01 09:00:00'")
        raw.execute("UPDATE said SET message_data = '{\"ty' WHERE id = 3")
    assert [loss.line for loss in import_files(memory, session.db_path).skipped] == [3]
    assert next(memory.read()).at.isoformat() == "2026-03-01T09:00:00+00:00"


def test_another_database_or_a_damaged_one_is_refused_with_the_cause(memory, session, path):
    kernel.open(path).close()
    with pytest.raises(kernel.InvalidInput, match="not one of a SQLiteSession"):
        import_files(memory, path)
    session.close()
    save(session.db_path, session.db_path.read_bytes()[:5000])
    with pytest.raises(kernel.InvalidInput, match="SQLite cannot read it"):
        import_files(memory, session.db_path)
