import io
import json
import sqlite3
from contextlib import closing

import pytest

import kernel
from kernel import Custom, DamageWarning, InvalidInput, export_log, import_files
from kernel.log import journal_of
from kernel.store import codec
from tests.kernel.files.samples import STOCK, save, texts


def fill(log):
    chat = log.session("재고", user="kim")
    chat.record(STOCK)
    chat.append(Custom("odd", ["\ud83d", "\ude00\0", "\ud83d" + "\ude00", 1e300, 2**80]), key="k")
    chat.append(Custom("line", "a\u2028b"), at="2020-01-01")
    chat.note("Prefers short answers", scope="user")
    branch = chat.fork(3, "branch")
    branch.user("forget me")
    branch.fork(id="twig").user("deeper")
    chat.user("undone")
    chat.undo()
    with pytest.MonkeyPatch.context() as future:
        future.setattr(codec, "VERSION", 2)
        log.session("future").append(Custom("unknown"))
    log.erase(session="branch", seq=5)
    return log


def stored(log):
    rows = [row for _, row in journal_of(log).store.rows_after(0, 1000)]
    return rows, sorted(journal_of(log).store.sessions(), key=lambda head: head.id)


@pytest.fixture
def dump(memory, tmp_path):
    export_log(fill(memory), tmp_path / "dump.jsonl")
    return tmp_path / "dump.jsonl"


@pytest.fixture
def fresh():
    with kernel.open(":memory:") as log:
        yield log


def test_an_export_restores_every_row_and_head(memory, dump, log):
    outcome = import_files(log, dump, strict=True)
    assert stored(log) == stored(memory)
    assert (outcome.sessions, outcome.events) == (4, len(stored(memory)[0]))
    assert log.verify().digest == memory.verify().digest is not None
    with pytest.raises(kernel.InvalidInput, match="already used"):
        log.session("재고").append(Custom("retry"), key="k")
    assert b"forget me" not in dump.read_bytes()


def test_each_backend_exports_one_readable_line_an_event(log, fresh, tmp_path):
    out = io.BytesIO()
    assert export_log(fill(log), out) == len(lines := out.getvalue().decode().splitlines())
    assert json.loads(lines[1])["event"]["text"] == STOCK[1]["content"]
    assert "똠얌" in lines[1]
    import_files(fresh, save(tmp_path / "dump.jsonl", out.getvalue()))
    assert stored(fresh) == stored(log)


def test_an_export_saved_again_by_an_editor_still_restores(memory, dump, fresh):
    lines = [json.dumps(json.loads(line)) for line in dump.read_bytes().splitlines()]
    import_files(fresh, save(dump, "\r\n".join(lines).encode("utf-16")), strict=True)
    assert stored(fresh) == stored(memory)


def test_a_later_export_adds_only_what_is_new(memory, dump, log):
    import_files(log, dump)
    assert import_files(log, dump).events == import_files(memory, dump).events == 0
    memory.session("twig").reply("more")
    memory.session("재고").fork(2, "late")
    export_log(memory, dump)
    assert import_files(log, dump).events == 2
    assert stored(log) == stored(memory)


def test_an_older_export_does_not_undo_an_erasure(memory, dump):
    memory.erase(user="kim")
    before = stored(memory)
    assert import_files(memory, dump).events == 0
    assert stored(memory) == before


def test_an_erasure_is_not_recorded_in_a_log_that_still_has_the_content(memory, dump, fresh):
    import_files(fresh, dump)
    memory.erase(session="twig", seq=7)
    export_log(memory, dump)
    outcome = import_files(fresh, dump)
    assert outcome.events == 0
    assert "still holds" in outcome.skipped[0].reason


def test_a_taken_name_moves_the_session_and_its_forks_follow(memory, dump, fresh):
    fresh.session("재고").user("another conversation")
    outcome = import_files(fresh, dump)
    assert "재고~2" in outcome.warnings[0]
    assert texts(fresh, "재고~2") == texts(memory, "재고")
    assert texts(fresh, "twig") == texts(memory, "twig")
    assert fresh.verify().ok
    again = import_files(fresh, dump)
    assert (again.events, again.skipped) == (0, [])


def test_a_session_that_went_on_differently_is_left_alone_and_reported(memory, dump, fresh):
    import_files(fresh, dump)
    fresh.session("twig").reply("here")
    memory.session("twig").reply("there")
    memory.session("twig").fork(id="leaf")
    memory.session("other").user("fine")
    export_log(memory, dump)
    with pytest.raises(InvalidInput, match="went on differently"):
        import_files(fresh, dump, strict=True)
    outcome = import_files(fresh, dump)
    assert (outcome.names, len(outcome.skipped)) == (["other"], 2)
    assert fresh.verify().ok


def test_an_export_cut_at_any_line_is_reported_and_completed_later(memory, dump, tmp_path):
    lines = dump.read_bytes().splitlines(keepends=True)
    for cut in range(1, len(lines)):
        with kernel.open(":memory:") as log:
            outcome = import_files(log, save(tmp_path / "cut.jsonl", b"".join(lines[:cut])))
            assert outcome.events == cut
            assert "cut off" in outcome.skipped[0].reason
            assert import_files(log, dump).skipped == []
            assert [r.event for r in log.read()] == [r.event for r in memory.read()]
            assert log.verify().ok


@pytest.mark.parametrize("change", [(b"Twelve", b"Eleven"), (b'"Twelve', b"")])
def test_a_changed_line_is_left_out_and_the_rest_keep_their_places(memory, dump, fresh, change):
    outcome = import_files(fresh, save(dump, dump.read_bytes().replace(*change)))
    assert outcome.skipped[0].line == 6
    assert [r.seq for r in fresh.session("재고").events()] == [1, 2, 3, 4, 5, 7, 8, 9, 10, 11]
    assert fresh.verify().ok
    assert import_files(fresh, dump).events == 0


def test_a_damaged_event_is_named_and_not_exported(path):
    with kernel.open(path) as log:
        log.session().record(STOCK)
    with closing(sqlite3.connect(path)) as raw:
        raw.executescript("DROP TRIGGER events_no_update; UPDATE events SET run = 9 WHERE seq = 2")
    with kernel.open(path, read_only=True) as log, pytest.warns(DamageWarning, match="Event 2"):
        assert export_log(log, io.BytesIO()) == 5


def test_what_would_change_the_rows_is_refused(dump, fresh):
    with pytest.raises(InvalidInput, match="restored exactly"):
        import_files(fresh, dump, user="lee")
    with kernel.open(":memory:", redact=True) as log, pytest.raises(InvalidInput, match="redact"):
        import_files(log, dump)


def test_an_export_of_a_newer_version_is_refused(dump, fresh):
    save(dump, dump.read_bytes().replace(b'"kernel_export":1', b'"kernel_export":2'))
    with pytest.raises(InvalidInput, match="newer version"):
        import_files(fresh, dump)


@pytest.mark.parametrize("layout", [{"indent": 2}, {"sort_keys": True}])
def test_an_export_that_was_reformatted_is_refused_as_such(memory, file, layout):
    memory.session("a").user("Hello")
    export_log(memory, file)
    save(file, json.dumps(json.loads(file.read_bytes()), **layout))
    with pytest.raises(InvalidInput, match="reformatted"):
        import_files(memory, file)
