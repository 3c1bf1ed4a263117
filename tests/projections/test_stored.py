import os
import random
import re
import shutil
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from msgspec.structs import replace

import kernel
import projections
from kernel import Reply, UserTurn
from kernel.log import journal_of, stream_of
from projections import stored
from projections.reports.fold import REPORTS
from tests import processes
from tests.kernel.upkeep.samples import PAGE, overwrite
from tests.projections.reports.stories import anything, every_report, outcomes, used

IN_SMALL_BATCHES = replace(REPORTS, batch=7)


def catch_up(log, projection=IN_SMALL_BATCHES, progress=None):
    stored.query(journal_of(log), projection, lambda _: None, progress)


def fill(log, runs):
    run = [UserTurn("go"), *used("tool", "Error: no"), Reply("done")]
    log.session("chat").append(*run * runs)


def derived(path):
    return Path(f"{path}-derived")


def check_steps_against_a_rebuild(log, seed):
    chance = random.Random(seed)
    for _ in anything(log, seed, 70):
        if chance.random() < 0.3:
            catch_up(log, replace(REPORTS, batch=chance.randint(1, 6)))
    in_steps = every_report(log)
    projections.refresh(log, rebuild=True)
    assert every_report(log) == in_steps
    assert in_steps[0].events == len(list(log.read())) > 50


@pytest.mark.parametrize("seed", range(6))
def test_catching_up_in_any_steps_equals_a_rebuild(seed):
    with kernel.open(":memory:") as log:
        check_steps_against_a_rebuild(log, seed)


def test_steps_equal_a_rebuild_on_each_backend(log):
    check_steps_against_a_rebuild(log, seed=100)


@pytest.mark.parametrize("seed", [0, 13, 17])
def test_the_reports_agree_with_the_sessions_as_they_stand(seed):
    with kernel.open(":memory:") as log:
        for chats in anything(log, seed, 60):
            listed = {row.session: row.status for row in projections.sessions(log)}
            for chat in chats:
                run = stream_of(chat).now().current_run()
                begun = run and isinstance(run[0].event, UserTurn)
                assert listed.get(chat.id) == (
                    stream_of(chat).now().state.status if begun else None
                )
        events = [record.event for record in log.read()]
        found = projections.runs(log)
        assert found.total == sum(isinstance(event, UserTurn) for event in events)
        assert found.tool_calls == sum(isinstance(event, kernel.ToolCall) for event in events)
        assert outcomes(log) == outcomes(log, since="2000-01-01")
        assert projections.refresh(log).failures == projections.failures(log).total


@pytest.mark.posix("os.fork")
def test_kills_during_catch_up_count_nothing_twice(target):
    with kernel.open(target) as log:
        fill(log, 500)
    chance = random.Random(1)
    for _ in range(12):
        started, starting = os.pipe()

        def work(starting=starting):
            catch_up(kernel.open(target), progress=lambda *_: os.write(starting, b"."))

        pid = processes.start(work)
        os.close(starting)
        os.read(started, 1)
        time.sleep(chance.uniform(0, 0.015))
        assert processes.kill(pid) == processes.KILLED
        os.close(started)
    with kernel.open(target) as log:
        reached = []
        catch_up(log, replace(REPORTS, batch=1000), lambda done, _: reached.append(done))
        assert reached[0] >= 1000 + 12 * IN_SMALL_BATCHES.batch
        assert projections.refresh(log) == projections.Totals(2000, 1, 500, 500, 500)
        assert projections.failures(log).total == projections.usage(log).replies == 500


def test_two_processes_that_catch_up_at_once_count_nothing_twice(target):
    with kernel.open(target) as log:
        fill(log, 80)
    for pid in [processes.start(lambda: catch_up(kernel.open(target))) for _ in range(2)]:
        assert processes.wait(pid) == 0
    with kernel.open(target) as log:
        assert projections.refresh(log) == projections.Totals(320, 1, 80, 80, 80)
        assert projections.failures(log).total == projections.usage(log).replies == 80


def test_a_report_reads_only_what_is_new_until_the_version_changes(log):
    seen = []
    counting = stored.Stored("n", 1, lambda *_: seen.clear(), lambda _, __, new: seen.extend(new))
    fill(log, 2)
    catch_up(log, counting)
    seen.clear()
    log.session("chat").user("more")
    catch_up(log, counting)
    assert [record.seq for record in seen] == [9]
    catch_up(log, replace(counting, version=2))
    assert len(seen) == 9


def test_a_drop_in_the_middle_of_a_catch_up_starts_it_again(log):
    fill(log, 6)
    drops = [journal_of(log).store.derived().drop] * 2
    catch_up(log, progress=lambda done, total: drops and done > 10 and drops.pop()())
    assert not drops
    assert outcomes(log) == (6, 0, 0)


@contextmanager
def unnoticed(file):
    """As a failing disk changes a file: its time stays."""
    before = file.stat()
    yield
    if file.exists():
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def zero_all_but_the_first_page(file):
    data = file.read_bytes()
    file.write_bytes(data[:4096].ljust(len(data), b"\0"))


@pytest.mark.parametrize(
    "harm",
    [
        Path.unlink,
        lambda file: file.write_bytes(b""),
        lambda file: file.write_bytes(b"not a database" * 500),
        lambda file: os.truncate(file, 6000),
        zero_all_but_the_first_page,
        lambda file: file.write_bytes(file.read_bytes().replace(b"completed", b"compl\xffted")),
        lambda file: file.write_bytes(file.read_bytes().replace(b"report_runs", b"report_ruin")),
        lambda file: file.write_bytes(file.read_bytes().replace(b'"completed"', b'"complXted"')),
    ],
)
def test_a_lost_or_damaged_derived_file_is_rebuilt(path, harm):
    with kernel.open(path) as log:
        fill(log, 3)
        projections.refresh(log)
        with unnoticed(derived(path)):
            harm(derived(path))
        fill(log, 1)
        assert outcomes(log) == (4, 0, 0)


def test_no_write_to_the_derived_file_from_outside_changes_a_report(path):
    chance = random.Random(3)
    with kernel.open(path) as log:
        fill(log, 3)
        expected = every_report(log)
        for _ in range(5):
            data = bytearray(derived(path).read_bytes())
            data[chance.choice([found.start() for found in re.finditer(b"Error: no", data)])] ^= 1
            derived(path).write_bytes(data)
            assert every_report(log) == expected


def test_a_sound_derived_file_is_kept_by_the_next_process_and_after_a_move(path):
    with kernel.open(path) as log:
        fill(log, 3)
        projections.refresh(log)
    moved = shutil.copytree(path.parent, path.parent.with_name("moved")) / path.name
    for place in path, moved:
        with kernel.open(place) as log:
            projections.refresh(log, progress=pytest.fail)


def test_a_rebuild_ends_though_the_time_of_the_derived_file_keeps_changing(path):
    touches = iter(range(10))
    with kernel.open(path) as log:
        fill(log, 6)
        catch_up(log, progress=lambda *_: os.utime(derived(path), (0, next(touches))))
        assert outcomes(log) == (6, 0, 0)


def test_a_wrong_search_index_shows_nobody_another_users_text(path):
    with kernel.open(path) as log:
        log.session("kim-1", user="kim").user("my address")
        log.session("lee-1", user="lee").user("hello")
        assert len(projections.search(log, "hello", user="lee")) == 1
        with journal_of(log).store.derived().writing() as index:
            index.exec_driver_sql("DELETE FROM search_sessions WHERE id = 'kim-1'")
            index.exec_driver_sql("UPDATE search_sessions SET id = 'kim-1'")
        assert projections.search(log, "hello", user="lee") == []
        assert "address" not in projections.memory_tools(
            log.session("lee-2", user="lee")
        ).search_memory("hello")


def test_damage_to_derived_data_is_not_blamed_on_the_log(path):
    with kernel.open(path) as log:
        projections.refresh(log)
        with unnoticed(derived(path)):
            zero_all_but_the_first_page(derived(path))
        with (
            pytest.raises(kernel.CorruptLog, match="kernel replay --all"),
            journal_of(log).store.derived().reading() as connection,
        ):
            connection.exec_driver_sql("SELECT * FROM checkpoints")


@pytest.mark.parametrize("runs_since", [0, 2, 5])
def test_a_log_restored_from_a_backup_is_reported_as_it_now_is(path, tmp_path, runs_since):
    with kernel.open(path) as log:
        fill(log, 1)
    shutil.copy(path, tmp_path / "backup")
    with kernel.open(path) as log:
        fill(log, 2)
        assert outcomes(log) == (3, 0, 0)
    shutil.copy(tmp_path / "backup", path)
    with kernel.open(path) as log:
        for _ in range(runs_since * 4):
            log.session("other").user("hello")
        assert outcomes(log) == (1, 0, runs_since * 4)


def test_a_log_in_a_folder_that_cannot_be_written_still_answers(path, monkeypatch):
    with kernel.open(path) as log:
        fill(log, 2)
    with kernel.open(path, read_only=True) as log:
        # Permissions do not bind root, whom tests often run as.
        monkeypatch.setattr(os, "access", lambda *_, **__: False)
        assert outcomes(log) == (2, 0, 0)
    assert not derived(path).exists()


def test_a_rebuild_reports_its_progress_and_leaves_an_unused_search_index_alone(log):
    from projections.memory.index import INDEX

    fill(log, 2)
    steps = []
    projections.refresh(log, rebuild=True, progress=lambda *step: steps.append(step))
    assert steps == [(8, 8)]
    assert not stored.is_built(journal_of(log), INDEX)

    projections.search(log, "done")
    projections.refresh(log, rebuild=True, progress=lambda *step: steps.append(step))
    assert steps[1:] == [(8, 16), (16, 16)]
    assert stored.is_built(journal_of(log), INDEX)


def test_derived_data_from_before_an_erasure_is_rebuilt(path, tmp_path):
    with kernel.open(path) as log:
        log.session("chat").append(UserTurn("go"), *used("tool", "Error: no MARKER"), Reply("no"))
        projections.refresh(log)
        (stale := tmp_path / "stale").mkdir()
        for file in path.parent.glob("*-derived*"):
            shutil.copy2(file, stale)
        log.erase(session="chat", seq=3)
        shutil.copytree(stale, path.parent, dirs_exist_ok=True)
        assert projections.failures(log).total == 0
        assert outcomes(log) == (1, 0, 0)
    assert b"MARKER" not in derived(path).read_bytes()


@pytest.mark.parametrize("lost", ["user", "tool_call", "retraction", "fork", "reply"])
def test_reports_go_on_past_damaged_events_with_a_warning(path, lost):
    with kernel.open(path) as log:
        fill(log, 2)
        log.session("chat").undo()
        log.session("chat").append(Reply("again"), UserTurn("more"))
        log.session("chat").fork(id="fork").reply("done")
    # A row's checksum covers its tag.
    tag = lost.encode()
    data = re.sub(rb"(?<=\dZ)" + tag, tag.upper(), path.read_bytes())
    path.write_bytes(data)
    with kernel.open(path) as log, pytest.warns(kernel.DamageWarning):
        totals = projections.refresh(log)
    assert totals.failures == 2
    assert 0 < totals.events < 13


@pytest.mark.parametrize("whole_page", [False, True])
def test_answers_past_damage_keep_saying_so_until_a_backup_is_restored(path, whole_page):
    with kernel.open(path) as log:
        turns = (UserTurn(f"turn{number}x " * 20) for number in range(60))
        log.session("chat").append(*turns)
    backup = path.read_bytes()
    at = backup.index(b"turn30x")
    overwrite(path, *((at - at % PAGE, bytes(PAGE)) if whole_page else (at, b"#")))
    for _ in range(2):
        with kernel.open(path) as log, pytest.warns(kernel.DamageWarning):
            assert projections.refresh(log).runs < 60
    path.write_bytes(backup)
    with kernel.open(path) as log:
        assert projections.refresh(log).runs == 60
