import json
import os
import shutil
from pathlib import Path

import pytest

import kernel
import projections
from kernel import Erased, ToolCall, UserTurn
from kernel.upkeep.backup import restore
from kernel.upkeep.recover import Swap
from tests import processes
from tests.kernel.upkeep.samples import PAGE, converse, holding, overwrite

MARK = "zqmarker"


class Crash(BaseException):
    pass


@pytest.fixture
def backup(path, tmp_path):
    with kernel.open(path) as log:
        converse(log.session("kim-1", user=MARK), 2, MARK)
        converse(log.session("lee-1", user="lee"), 2)
        log.session("open").append(UserTurn("Refund A"), ToolCall("refund", {"order": "A"}))
        return Path(log.backup(tmp_path / "monday.db").path)


def ask(chat, refund, order="B"):
    chat.append(UserTurn(f"Refund {order}"), ToolCall("refund", {"order": order}))
    return chat.run_tools({"refund": refund})


def never(order):
    raise Crash("It ran again.")


def test_the_old_log_is_kept_and_open_calls_become_uncertain(path, backup, cli):
    with kernel.open(path) as log:
        log.session("open").run_tools({"refund": lambda order: "paid"})
        log.session("later").user("zqlater")
        assert projections.search(log, "zqlater")
    old = path.read_bytes()
    printed = cli("restore", backup, "--log", path, "--json")
    done = printed.json
    assert (done["events"], done["erased_again"], done["uncertain"]) == (22, 0, 1)
    assert (Path(done["kept"]).read_bytes(), printed.err) == (old, "")
    assert holding(path.parent, "zqlater") == [done["kept"]]
    with kernel.open(path) as log:
        assert log.verify().ok
        with pytest.raises(kernel.UncertainCall):
            log.session("open").run_tools({"refund": never})


@pytest.mark.parametrize("damaged", [False, True])
def test_what_was_erased_since_is_erased_again_with_its_keys(path, backup, damaged):
    with kernel.open(path) as log:
        log.session("kim-2", user=MARK).append(UserTurn(MARK), key="later")
        log.erase(user=MARK)
        log.erase(session="lee-1", seq=1)
    if damaged:
        overwrite(path, 0, bytes(PAGE))
    done = restore(backup, path)
    assert (done.erased_again, done.old_log_read) == (11, not damaged)
    assert holding(path.parent, MARK) == []
    with kernel.open(path) as log:
        assert next(log.session("lee-1").events()).event == Erased("user")
        for session, key in (("kim-1", f"{MARK}-0"), ("kim-2", "later")):
            with pytest.raises(kernel.Conflict, match="has been erased"):
                log.session(session, user=MARK).append(UserTurn(MARK), key=key)
        assert log.verify().ok


@pytest.mark.parametrize("session", ["lee-1", "new"])
@pytest.mark.parametrize("by_a_child", [False, True])
@pytest.mark.parametrize("restores", [1, 2])
def test_a_call_that_was_paid_since_gives_its_result(path, backup, session, by_a_child, restores):
    def worker(log):
        chat = log.session(session, user="lee")
        chat.user("Go on")
        return chat.child("clerk") if by_a_child else chat

    with kernel.open(path) as log:
        ask(worker(log), lambda order: "paid")
    for _ in range(restores):
        assert restore(backup, path).uncertain == 1
    with kernel.open(path) as log:
        assert "paid" not in projections.history(log.session(session)).transcript()
        chat = worker(log)
        assert [result.event.output for result in ask(chat, never)] == ["paid"]
        assert [result.event.output for result in ask(chat, lambda order: order, "C")] == ["C"]


def test_a_call_that_was_claimed_since_holds_back_an_equal_one(path, backup):
    with kernel.open(path) as log, pytest.raises(Crash):
        ask(log.session("lee-1"), never)
    assert restore(backup, path).uncertain == 2
    with kernel.open(path) as log, pytest.raises(kernel.UncertainCall):
        ask(log.session("lee-1"), never)


def test_what_was_imported_and_erased_since_is_still_left_out(path, backup, tmp_path, cli):
    said = [{"role": "user", "content": MARK}, {"role": "assistant", "content": "Noted"}]
    (file := tmp_path / "history.json").write_text(json.dumps(said))
    with kernel.open(path) as log:
        kernel.import_files(log, file)
        log.erase(session="history")
    restore(backup, path)
    assert cli("import", file, "--log", path, "--json").json["events"] == 0
    assert cli("import", file, "--log", path, "--json", "--erased").json["events"] == 3


def test_with_no_old_log_it_says_what_it_could_not_know(backup, target, path, cli):
    shutil.rmtree(path.parent)
    printed = cli("restore", backup, "--log", target)
    assert (printed.code, "Repeat any erasure" in printed.err) == (0, True)
    with kernel.open(target) as log:
        assert [call.uncertain for call in log.session("open").pending()] == [True]
        assert log.session("lee-1").user("On we go").seq == 11


def test_a_log_on_a_server_is_not_replaced(backup, postgres_url):
    with kernel.open(postgres_url) as log:
        log.session().user("hi")
    with pytest.raises(kernel.InvalidInput, match="new schema"):
        restore(backup, postgres_url)


def test_a_log_in_use_or_a_bad_backup_changes_nothing(path, backup, tmp_path):
    old = path.read_bytes()
    with kernel.open(path), pytest.raises(kernel.LockTimeout, match="open elsewhere"):
        restore(backup, path)
    with pytest.raises(kernel.NotFound):
        restore(tmp_path / "absent.db", path)
    backup.write_bytes(backup.read_bytes().replace(b"Refund A", b"Refund Z"))
    with pytest.raises(kernel.CorruptLog):
        restore(backup, path)
    assert (path.read_bytes(), list(path.parent.glob("*replaced*"))) == (old, [])


def test_a_restore_that_is_killed_is_finished_by_the_next(path, backup):
    def die():
        Swap.finish = lambda *_: processes.kill()
        restore(backup, path)

    with kernel.open(path) as log:
        log.erase(user=MARK)
    assert processes.wait(processes.start(die)) == processes.KILLED
    with pytest.raises(kernel.CorruptLog, match="interrupted"):
        kernel.open(path)
    assert restore(backup, path).erased_again == 10
    assert holding(path.parent, MARK) == []


@pytest.mark.parametrize("copy", ["a backup", "an older copy", "another log"])
def test_a_wal_of_another_file_is_refused_with_neither_touched(path, backup, tmp_path, copy):
    def crash():
        kernel.open(path).session("lee-1").user("Last")
        os._exit(0)

    shutil.copy(path, tmp_path / "an older copy")
    shutil.copy(backup, tmp_path / "a backup")
    with kernel.open(path) as log, kernel.open(tmp_path / "another log") as other:
        converse(log.session("later"), 10)
        converse(other.session("other"), 20)
    assert processes.wait(processes.start(crash)) == 0
    shutil.copy(tmp_path / copy, path)
    files = path, path.with_name("log.db-wal")
    before = [file.read_bytes() for file in files]
    for read_only in (False, True):
        with pytest.raises(kernel.CorruptLog, match="belongs to another file"):
            kernel.open(path, read_only=read_only)
    assert [file.read_bytes() for file in files] == before
    assert restore(backup, path).events == 22
    with kernel.open(path) as log:
        assert log.verify().ok
