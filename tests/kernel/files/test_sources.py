import os
import subprocess
import sys
import threading

import pytest

import kernel
import projections
from kernel import InvalidInput, NotFound, export_log, import_files
from tests.kernel.files.samples import as_json, events, said, save, talk

TRY_TO_LOCK = (
    "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
)


def test_a_folder_gives_what_it_holds_and_says_what_it_does_not(memory, tmp_path):
    for name in ("a.JSON", "b/history.json", "c/history.json", ".git/x.json"):
        save(tmp_path / name, talk(1, name))
    save(tmp_path / "package.json", {"name": "app"})
    save(tmp_path / "agent.py", "print()")
    outcome = import_files(memory, tmp_path)
    assert outcome.names == ["a", "history", "history~c"]
    assert [loss.file for loss in outcome.skipped] == [str(tmp_path / "package.json")]
    assert "agent.py" in outcome.warnings[0]
    assert import_files(memory, tmp_path).events == 0


@pytest.mark.posix("locks that any close drops")
def test_the_log_inside_an_imported_folder_keeps_its_locks(path):
    save(path.parent / "history.json", talk(1))
    with kernel.open(path) as log:
        log.session().user("held")
        (path.parent / "alias.json").symlink_to(path)
        outcome = import_files(log, path.parent)
        assert (outcome.names, outcome.skipped, outcome.warnings) == (["history"], [], [])
        with kernel.open(":memory:") as other:
            import_files(other, path.parent)
        lock = subprocess.run([sys.executable, "-c", TRY_TO_LOCK, path], capture_output=True)
        assert b"BlockingIOError" in lock.stderr


@pytest.mark.posix("symbolic links")
@pytest.mark.parametrize("suffix", ["", "-wal", "-journal"])
def test_the_log_is_never_exported_over(path, tmp_path, suffix):
    with kernel.open(path) as log:
        log.session().user("kept")
        (tmp_path / "link").symlink_to(f"{path}{suffix}")
        for target in (f"{path}{suffix}", tmp_path / "link"):
            with pytest.raises(InvalidInput, match="log itself"):
                export_log(log, target)
        with pytest.raises(InvalidInput, match="log itself"):
            import_files(log, path)
        assert log.verify().ok


def test_a_failed_export_leaves_the_old_file_and_nothing_else(memory, file, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    memory.session().user("new")
    save(file, "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(kernel.StorageError, match="No space"):
        export_log(memory, file)
    assert [found.read_text() for found in file.parent.iterdir()] == ["old"]


def test_wildcards_are_expanded_where_no_shell_did(cli, path, tmp_path):
    for name in ("b.json", "a.json", "ab.json", "c.txt"):
        save(tmp_path / "대화 [1]" / name, talk(1, name))

    def imported(pattern):
        return cli("import", tmp_path / "대화 [1]" / pattern, "--log", path, "--json")

    assert "There is no file" in imported("*.csv").err and not path.exists()
    assert imported("?.json").json["names"] == ["a", "b"]
    assert imported("*.json").json["events"] == 3


@pytest.mark.posix("* in a name")
def test_a_name_that_exists_is_no_pattern(memory, tmp_path):
    for name in ("a*.json", "ab.json"):
        save(tmp_path / name, talk(1, name))
    assert import_files(memory, tmp_path / "a*.json").names == ["a*"]


def test_a_missing_path_stops_the_import_before_it_begins(memory, file):
    with pytest.raises(NotFound, match=r"gone\.json"):
        import_files(memory, save(file, talk(1)), file.parent / "gone.json")
    assert events(memory) == []


@pytest.mark.posix("os.mkfifo")
def test_a_pipe_is_read(memory, file):
    os.mkfifo(file)
    threading.Thread(target=file.write_text, args=[as_json(talk(1))], daemon=True).start()
    assert import_files(memory, file).events == 3


def test_progress_rises_to_the_total(memory, file):
    seen = []
    save(file, [said("user", "x" * 300_000)] * 4)
    import_files(memory, file, strict=True, progress=lambda *at: seen.append(at))
    assert len(set(seen)) > 4
    assert seen == sorted(seen)
    assert seen[-1] == (2 * file.stat().st_size,) * 2


def test_notes_files_become_notes_once(memory, tmp_path):
    save(
        tmp_path / "project.md",
        "# Project notes\r\n\r\n- 이 프로젝트는 uv를 쓴다\r\n".encode("cp949"),
    )
    save(tmp_path / "user.md", "- Likes short answers\n".encode("utf-16"))
    save(tmp_path / "notes.txt", "Lives in Busan\n")
    assert import_files(memory, tmp_path, user="kim").notes == 3
    assert [note.text for note in projections.notes(memory, "project")] == [
        "이 프로젝트는 uv를 쓴다"
    ]
    in_force = projections.notes(memory, "user", user="kim")
    assert [note.text for note in in_force] == ["Likes short answers"]
    assert import_files(memory, tmp_path, user="kim").events == 0


def test_a_note_with_a_secret_is_skipped_without_being_repeated(memory, tmp_path):
    key = "sk-" + "a1B2c3D4" * 6
    notes = save(tmp_path / "notes.txt", f"Uses uv\nThe key is {key}\n")
    with pytest.raises(InvalidInput, match="line 2"):
        import_files(memory, notes, strict=True)
    outcome = import_files(memory, notes)
    assert (outcome.notes, [loss.line for loss in outcome.skipped]) == (1, [2])
    assert key not in repr(outcome)


def test_user_notes_need_a_user(memory, tmp_path):
    with pytest.raises(InvalidInput, match="--user"):
        import_files(memory, save(tmp_path / "user.md", "- Likes tea\n"))


def test_only_claude_codes_own_tool_results_are_passed_over(memory, tmp_path):
    for folder in ("mine", "1eb2abcd-3bf6-4a5e-a778-026cdb292490", "renamed"):
        (tmp_path / folder / "tool-results").mkdir(parents=True)
        save(tmp_path / folder / "tool-results" / f"in-{folder}.json", talk(1))
    save(tmp_path / "renamed.jsonl", talk(2))
    assert import_files(memory, tmp_path).names == ["renamed", "in-mine"]
