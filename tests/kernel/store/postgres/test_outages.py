import select
import socket
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

import pytest

import kernel
import projections
from kernel.log import journal_of, stream_of
from tests import processes


class Wire:
    """A relay to the test's server, which can cut the connection that next sends `marker`."""

    def __init__(self, port):
        self.marker, self.deliver, self.cuts, self.stay_down = None, False, 0, False
        self._server_port = port
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                threading.Thread(target=self._relay, args=(client,), daemon=True).start()

    def _relay(self, client):
        with suppress(OSError), client, socket.socket() as server:
            server.connect(("127.0.0.1", self._server_port))
            while not (self.stay_down and self.cuts):
                ready = select.select([client, server], [], [])[0][0]
                if not (data := ready.recv(1 << 16)):
                    return
                if ready is client and self.marker and self.marker in data:
                    self.marker, self.cuts = None, self.cuts + 1
                    if self.deliver:
                        server.sendall(data)
                        server.recv(1 << 16)
                    return
                (server if ready is client else client).sendall(data)


@pytest.fixture
def wire(postgres):
    relay = Wire(postgres.port)
    yield relay
    relay.listener.shutdown(socket.SHUT_RDWR)
    relay.listener.close()


@pytest.fixture
def log(postgres, postgres_url, wire):
    url = postgres_url.replace(f":{postgres.port}/", f":{wire.port}/")
    with kernel.open(url, timeout=1) as opened:
        yield opened


@contextmanager
def down(postgres):
    postgres.stop("immediate")
    try:
        yield
    finally:
        postgres.start()


def texts(chat):
    return [record.event.text for record in chat.events()]


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("delivered", [False, True])
def test_an_append_that_is_cut_off_is_stored_once(chat, wire, size, delivered):
    chat.user("first")
    wire.marker, wire.deliver = b"CUT HERE", delivered
    records = chat.append(*[kernel.Reply("CUT HERE")] * size)
    assert wire.cuts == 1
    assert list(chat.events(after=1)) == records


def test_a_commit_whose_answer_is_lost_is_found(chat, wire):
    wire.marker, wire.deliver = b"COMMIT\0", True
    record = chat.user("first")
    assert (wire.cuts, list(chat.events())) == (1, [record])


@pytest.mark.parametrize("marker", [b"COMMIT\0", b"first"])
def test_a_transaction_that_is_cut_off_says_that_nothing_was_written(chat, wire, marker):
    wire.marker = marker
    with pytest.raises(kernel.ConnectionLost, match="nothing was written"):
        chat.user("first")
    chat.user("first")
    assert texts(chat) == ["first"]


def test_an_outcome_that_cannot_be_learned_is_safe_to_retry_with_its_key(chat, wire):
    chat.user("first")
    wire.marker, wire.deliver, wire.stay_down = b"CUT HERE", True, True
    with pytest.raises(kernel.ConnectionLost, match="same `key`"):
        chat.append(kernel.Reply("CUT HERE"), key="k")
    wire.stay_down = False
    chat.append(kernel.Reply("CUT HERE"), key="k")
    assert texts(chat) == ["first", "CUT HERE"]


def test_idle_connections_that_were_killed_go_unnoticed(log, chat, postgres):
    chat.user("first")
    uses = [
        lambda: projections.runs(log).total,
        lambda: projections.runs(log).total,
        lambda: chat.reply("cached head"),
        lambda: log.session("chat").reply("no cached head"),
        lambda: texts(chat),
        lambda: chat.call(kernel.repeatable(lambda: 1)),
    ]
    with postgres.connect() as admin:
        for use in uses:
            admin.execute(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
                "WHERE application_name = 'kernel'"
            )
            assert use()
    assert log.verify().events == 6


def test_a_cached_head_that_a_failover_took_back_breaks_no_chain(log, chat, postgres):
    chat.user("first")
    kept, schema = stream_of(chat).head(), journal_of(log).store.address.schema
    chat.reply("lost in the failover")
    with postgres.connect() as admin:
        admin.execute("SET session_replication_role = replica")
        admin.execute(f"DELETE FROM {schema}.events WHERE seq = 2")
        admin.execute(f"UPDATE {schema}.sessions SET seq = 1, hash = %s", [kept.hash])
    log.session("chat").reply("from another machine")
    chat.reply("after")
    assert texts(chat) == ["first", "from another machine", "after"]
    assert log.verify().ok


def test_a_standby_is_refused(postgres, postgres_url):
    with down(postgres):
        (postgres.data / "standby.signal").touch()
    try:
        with pytest.raises(kernel.UnsupportedLog, match="standby"):
            kernel.open(postgres_url)
    finally:
        postgres.run("pg_ctl", "promote", "-D", postgres.data)


def test_every_append_that_returned_survives_an_immediate_stop(postgres, postgres_url, tmp_path):
    # Even where the server's own default would lose the last commits.
    url = postgres_url + "&options=-c%20synchronous_commit%3Doff"
    files = [tmp_path / f"returned-{number}" for number in range(8)]

    def write(number):
        with kernel.open(url, timeout=60) as log:
            chat = log.session(f"s{number}")
            for turn in count():
                with suppress(kernel.ConnectionLost):
                    # A new Session has no cached head, and takes the other path.
                    (chat if turn % 5 else log.session(chat.id)).reply(str(turn))
                    processes.note(files[number], turn)
                if (tmp_path / "enough").exists():
                    return

    writers = [processes.start(write, number) for number in range(8)]
    try:
        processes.until(lambda: all(len(processes.noted(file)) > 20 for file in files))
        with down(postgres):
            before = [len(processes.noted(file)) for file in files]
        for file, had in zip(files, before, strict=True):
            processes.until(lambda: len(processes.noted(file)) > had + 5)  # noqa: B023
    finally:
        (tmp_path / "enough").touch()
        statuses = [processes.wait(writer) for writer in writers]
    assert statuses == [0] * 8
    with kernel.open(url) as log:
        assert [texts(log.session(f"s{n}")) for n in range(8)] == list(map(processes.noted, files))
        assert log.verify().ok


@pytest.mark.parametrize("overtaken", [False, True])
def test_marks_that_went_with_their_connection_are_taken_again(
    log, postgres_url, wire, caplog, overtaken
):
    with kernel.open(postgres_url) as other, ExitStack() as held:
        ours, theirs = journal_of(log).store, journal_of(other).store
        assert held.enter_context(ours.mark("chat", 0))
        if overtaken:
            with ours.mark("chat", 1):
                wire.marker = b"pg_advisory_unlock"
            processes.until(lambda: held.enter_context(theirs.mark("chat", 0)))
        else:
            wire.marker = b"pg_try_advisory_lock"
        with ours.mark("chat", 2) as got, theirs.mark("chat", 0) as taken:
            assert (wire.cuts, got, taken) == (1, True, False)
        assert f"regained={int(not overtaken)}" in caplog.text
        held.close()
        with theirs.mark("chat", 0) as taken:
            assert taken


def test_a_live_worker_takes_its_marks_again_by_itself(postgres, postgres_url):
    with kernel.open(postgres_url) as log, kernel.open(postgres_url) as other:
        theirs = journal_of(other).store
        with journal_of(log).store.mark("chat", 2), postgres.connect() as admin:
            ended = admin.execute(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_locks WHERE locktype = 'advisory'"
            )
            assert ended.fetchall() == [(True,)]
            assert not theirs.stays_unmarked("chat", 2)
        assert not theirs.is_marked("chat", 2)


def test_a_call_is_not_checked_while_its_worker_is_only_cut_off(postgres, postgres_url):
    started, cut_off, checks, runs = threading.Event(), threading.Event(), [], []

    def check(call):
        checks.append(call)
        raise kernel.NotFound("The bank has not heard of it yet.")

    @kernel.tool(check=check)
    def pay():
        runs.append(1)
        started.set()
        cut_off.wait(30)
        time.sleep(0.3)
        return "paid"

    with kernel.open(postgres_url) as log, kernel.open(postgres_url) as other:
        log.session().append(kernel.UserTurn("Pay"), kernel.ToolCall("pay", {}))
        worker = threading.Thread(target=log.session().run_tools, args=[[pay]])
        worker.start()
        assert started.wait(30)
        with postgres.connect() as admin:
            admin.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory'"
            )
        cut_off.set()
        other.session().run_tools([pay])
        worker.join()
        assert (checks, runs, other.session().pending()) == ([], [1], [])
