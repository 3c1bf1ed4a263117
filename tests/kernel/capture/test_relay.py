"""The relay between a bare HTTP client and servers of our own on loopback."""

import gzip
import http.client
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import quote, urlsplit

import pytest

import kernel
import projections
from kernel.capture import relay as relaying
from kernel.capture.recorder import Capture, Recorder
from kernel.capture.relay import MOST_BYTES, PROVIDERS, Relay, upstreams
from kernel.log import journal_of
from tests.agents import of
from tests.processes import until
from tests.provider import send_all_to

CHAT = "/chat/completions"
USAGE = {"prompt_tokens": 10, "completion_tokens": 2}
ROUTES = {
    "openai": (CHAT, "messages"),
    "anthropic": ("/v1/messages", "messages"),
    "gemini": ("/v1beta/models/m:generateContent", "contents"),
    "ollama": ("/api/chat", "messages"),
}


def asking(*texts, **more):
    roles = ("user", "assistant")
    messages = [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]
    return json.dumps({"model": "m", "messages": messages, **more}).encode()


def answer(text="Here."):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return json.dumps({"model": "m", "choices": [choice], "usage": USAGE}, indent=3).encode()


def piece(text, last=False):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": "stop" if last else None}
    chunk = {
        "object": "chat.completion.chunk",
        "choices": [choice],
        "usage": USAGE if last else None,
    }
    return f"data: {json.dumps(chunk)}\n\n".encode()


class Upstream(ThreadingHTTPServer):
    """It keeps what it has `seen`, and answers by calling `does` with the exchange."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Exchange)
        self.url, self.seen = f"http://127.0.0.1:{self.server_port}", []
        self.does = lambda exchange: exchange.reply(answer())
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Exchange(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"] or 0))
        seen = SimpleNamespace(line=(self.command, self.path), headers=self.headers, body=body)
        self.server.seen.append(seen)
        self.server.does(self)

    do_GET = do_DELETE = do_POST

    def reply(self, body, status=200, headers=()):
        self.begin(status, [*headers, ("content-length", len(body))])
        self.wfile.write(body)

    def begin(self, status=200, headers=(("transfer-encoding", "chunked"),)):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))


@pytest.fixture
def upstream(monkeypatch):
    with Upstream() as server:
        send_all_to(server.url, monkeypatch)
        yield server


@pytest.fixture
def log(path):
    with kernel.open(path, durability="normal") as opened:
        yield opened


@pytest.fixture
def start(upstream):
    """Start a relay that records in a log, and get a function that sends a request through it."""
    with ExitStack() as held:

        def start(log):
            held.callback(log.close)
            held.enter_context(Capture(journal_of(log), None, every_thread=True))
            urls = held.enter_context(Relay(upstreams())).urls

            def send(path=CHAT, body=None, headers=(), to="openai", method="POST", wait=True):
                url = urlsplit(urls[to])
                connection = http.client.HTTPConnection(url.netloc, timeout=30)
                held.enter_context(closing(connection))
                path = path(url.path) if callable(path) else url.path + path
                body = asking("Where is it?") if body is None else body
                connection.request(method, path, body or None, dict(headers))
                return connection.getresponse() if wait else connection

            send.urls = urls
            return send

        yield start


@pytest.fixture
def send(log, start):
    return start(log)


def events(log, kind):
    return [record.event for record in log.read() if type(record.event) is kind]


def test_a_call_passes_unchanged_and_no_header_is_stored(send, upstream, log, path):
    packed = gzip.compress(answer("서울에 있어요"))
    given = [("content-encoding", "gzip"), ("set-cookie", "a=from-a-header"), ("set-cookie", "b=2")]
    upstream.does = lambda exchange: exchange.reply(packed, 200, given)
    body = asking("어디예요?").replace(b", ", b" ,\n")
    headers = {"authorization": "Bearer from-a-header", "accept-encoding": "gzip, deflate"}

    for _ in range(2):
        response = send(f"{CHAT}?v=a%20b&v=2", body, headers)
        assert (response.status, response.read()) == (200, packed)

    assert response.getheaders() == [*given, ("content-length", str(len(packed)))]
    seen = upstream.seen[-1]
    assert (seen.line, seen.body) == (("POST", f"/v1{CHAT}?v=a%20b&v=2"), body)
    assert {name.lower(): value for name, value in seen.headers.items()} == headers | {
        "host": urlsplit(upstream.url).netloc,
        "content-length": str(len(body)),
    }
    assert [reply.text for reply in events(log, kernel.Reply)] == ["서울에 있어요"] * 2
    stored = b"".join(file.read_bytes() for file in path.parent.glob(f"{path.name}*"))
    assert "어디예요".encode() in stored and b"from-a-header" not in stored
    assert urlsplit(send.urls["openai"]).path.split("/")[1].encode() not in stored


def test_other_routes_pass_too_and_are_not_recorded(send, upstream, log):
    upstream.does = lambda exchange: exchange.reply(b"\x00\xff", 404)
    for method, path, body in [("GET", "/models/a%2Fb", b""), ("POST", "/files", b"\xff" * 99999)]:
        response = send(path, body, method=method)
        assert (response.status, response.read()) == (404, b"\x00\xff")
        assert (upstream.seen[-1].line, upstream.seen[-1].body) == ((method, f"/v1{path}"), body)
    assert list(log.read()) == []


def test_a_compression_that_cannot_be_read_is_not_offered(send, upstream):
    send(headers={"accept-encoding": "compress, gzip;q=0.5"}).read()
    assert upstream.seen[0].headers["accept-encoding"] == "gzip;q=0.5"


def test_a_client_that_leaves_anthropics_version_to_the_base_url_is_served(send, upstream):
    upstream.does = lambda exchange: exchange.reply(b"", 401)
    send("/messages", to="anthropic").read()
    assert upstream.seen[0].line == ("POST", "/v1/messages")


def test_a_stream_passes_piece_by_piece(send, upstream, log):
    pieces, was_read = [piece("In "), piece("Seoul.", last=True)], threading.Semaphore(0)

    def stream(exchange):
        exchange.begin()
        for one in pieces:
            exchange.chunk(one)
            assert was_read.acquire(timeout=30)
        exchange.chunk(b"")

    upstream.does = stream
    response = send(body=asking("Where?", stream=True))
    for one in pieces:
        assert response.read(len(one)) == one
        was_read.release()
    assert response.read() == b""
    (reply,) = events(log, kernel.Reply)
    assert (reply.text, reply.usage.input, reply.first_token > 0) == ("In Seoul.", 10, True)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_client_that_hangs_up_closes_the_upstream_request(send, upstream, log, streaming):
    closed = threading.Event()

    def wait_for_the_close(exchange):
        if streaming:
            exchange.begin()
            exchange.chunk(piece("In "))
        if exchange.rfile.read(1) == b"":
            closed.set()

    upstream.does = wait_for_the_close
    connection = send(body=asking("Where?", stream=streaming), wait=False)
    until(lambda: upstream.seen)
    if streaming:
        connection.getresponse().read(5)
    connection.close()

    assert closed.wait(30)
    until(lambda: events(log, kernel.Reply if streaming else kernel.Failure))
    replies = [(reply.text, reply.stop) for reply in events(log, kernel.Reply)]
    assert replies == [("In ", "interrupted")] * streaming


def test_a_client_that_hangs_up_while_its_request_is_stored_leaves_no_call_open(
    send, log, monkeypatch
):
    storing, may_go_on, model = threading.Event(), threading.Event(), Recorder.model

    def slowly(recorder, call):
        storing.set()
        may_go_on.wait(30)
        return model(recorder, call)

    monkeypatch.setattr(Recorder, "model", slowly)
    connection = send(wait=False)
    assert storing.wait(30)
    connection.close()
    send("/models", b"", method="GET").read()  # By now the relay has seen the close.
    may_go_on.set()
    until(lambda: events(log, kernel.Failure), 10)


def test_a_stream_that_breaks_upstream_breaks_for_the_client(send, upstream, log):
    def break_off(exchange):
        exchange.begin()
        exchange.chunk(piece("In "))
        exchange.close_connection = True

    upstream.does = break_off
    with pytest.raises(http.client.IncompleteRead):
        send(body=asking("Where?", stream=True)).read()
    assert [failure.error_type for failure in events(log, kernel.Failure)] == [
        "RemoteProtocolError"
    ]


@pytest.mark.parametrize("step", ["recorder.Recorder._record", "requests.Watch._write"])
def test_a_fault_in_recording_does_not_fail_the_call(send, monkeypatch, step):
    def full(*_):
        raise OSError("The disk is full.")

    monkeypatch.setattr(f"kernel.capture.{step}", full)
    with pytest.warns(RuntimeWarning, match="not recorded.*disk is full"):
        assert send().read() == answer()


def test_it_listens_on_loopback_only(upstream):
    with Relay(upstreams()) as relay:
        assert vars(relay)["_listener"].getsockname()[0] == "127.0.0.1"


def test_what_is_not_its_own_programs_request_is_refused(send, upstream, log):
    refused = [
        (403, lambda base: f"/openai{CHAT}", {}),
        (403, lambda base: f"/{'0' * 32}/openai{CHAT}", {}),
        (403, lambda base: f"//openai{CHAT}", {}),
        (403, CHAT, {"host": "rebound.test"}),
        (403, CHAT, {"host": "127.0.0.1.rebound.test"}),
        (403, CHAT, {"origin": "https://page.test"}),
        (403, CHAT, {"sec-fetch-site": "cross-site"}),
        (404, lambda base: base.replace("openai", "other") + CHAT, {}),
        (400, "/%2e%2e/admin", {}),
        (400, CHAT, {"x-kernel-session": ""}),
        (400, CHAT, {"x-kernel-user": "%ff"}),
        (426, "/realtime", {"upgrade": "websocket", "connection": "upgrade"}),
    ]
    assert [send(path, None, headers).status for _, path, headers in refused] == [
        status for status, *_ in refused
    ]
    assert (upstream.seen, list(log.read())) == ([], [])
    # Node's fetch sends this much of what a browser does.
    assert send(headers={"host": "localhost:80", "sec-fetch-mode": "cors"}).status == 200


def test_it_never_forwards_to_a_host_that_a_request_or_a_redirect_names(send, upstream):
    with Upstream() as other:
        host = urlsplit(other.url).netloc
        naming = {"host": host, "x-forwarded-host": host, "forwarded": f"host={host}"}
        for path in (CHAT, f"//{host}/", f"/{other.url}/", f"/@{host}/", f"/?url={other.url}"):
            assert send(path, None, naming, to="gemini").status == 200
        assert send(lambda base: other.url + base + CHAT).status == 403
        assert send(f"@{host}/", to="gemini").status == 403

        upstream.does = lambda exchange: exchange.reply(b"", 307, [("location", other.url)])
        response = send()
        assert (response.status, response.headers["location"]) == (307, other.url)
        assert (len(upstream.seen), other.seen) == (6, [])


def test_a_body_over_the_limit_is_refused_before_it_is_sent(send, upstream, monkeypatch):
    response = send(body=b"", headers={"content-length": str(MOST_BYTES + 1)})
    assert (response.status, "64 MiB" in json.load(response)["error"]["message"]) == (413, True)
    monkeypatch.setattr(relaying, "MOST_BYTES", 100)
    assert send("/files", iter([b"x" * 60] * 2)).status == 413
    assert upstream.seen == []
    assert send("/files", iter([b"x" * 50] * 2)).status == 200


def test_an_upstream_that_is_down_gives_a_502_in_the_providers_shape(log, start, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        send_all_to(f"http://127.0.0.1:{deaf.getsockname()[1]}", monkeypatch)
        send, got = start(log), {}
        for name, (path, key) in ROUTES.items():
            response = send(path, json.dumps({"model": "m", key: []}), to=name)
            got[name] = json.load(response)
            assert response.status == 502
    said = got["ollama"]["error"]
    assert said.startswith("The relay got no answer from 127.0.0.1 (ConnectError")
    assert got == {
        "openai": {"error": {"message": said, "type": "api_error", "param": None, "code": None}},
        "anthropic": {"type": "error", "error": {"type": "api_error", "message": said}},
        "gemini": {"error": {"code": 502, "message": said, "status": "UNAVAILABLE"}},
        "ollama": {"error": said},
    }
    assert [failure.error_type for failure in events(log, kernel.Failure)] == ["ConnectError"] * 4


def test_a_header_or_the_url_names_the_session_and_the_user(send, upstream, log):
    send(headers={"X-Kernel-Session": "one", "X-Kernel-User": "김".encode()}).read()
    send(headers={"X-Kernel-Session": quote("둘")}).read()
    send(f"/session={quote('셋/3', '')}/user=lee{CHAT}").read()

    chats = [log.session(id) for id in ("one", "둘", "셋/3")]
    assert [chat.user_id for chat in chats] == ["김", None, "lee"]
    assert [len(of(chat, kernel.Reply)) for chat in chats] == [1, 1, 1]
    assert {seen.line[1] for seen in upstream.seen} == {f"/v1{CHAT}"}
    assert not any("kernel" in str(seen.headers).lower() for seen in upstream.seen)


def test_a_request_that_names_another_users_session_is_refused(send, upstream, log):
    send(headers={"X-Kernel-Session": "one", "X-Kernel-User": "kim"}).read()
    stored = list(log.read())
    response = send(headers={"X-Kernel-Session": "one", "X-Kernel-User": "lee"})
    error = json.load(response)["error"]
    assert (response.status, error["type"]) == (403, "permission_error")
    assert "belongs to another user" in error["message"]
    assert (len(upstream.seen), list(log.read())) == (1, stored)


def test_many_people_at_once_each_get_a_session(start, upstream, target):
    def stream(exchange):
        exchange.begin()
        for one in (piece("In "), piece("Seoul.", last=True), b""):
            exchange.chunk(one)

    def talk(number):
        first = f"Where is order {number}?"
        for texts in ([first], [first, "In Seoul.", "Thanks"]):
            # As an SDK does, it goes on at the last piece, and does not wait for the close.
            response = send(body=asking(*texts, stream=True))
            response.read(len(piece("In ") + piece("Seoul.", last=True)))

    upstream.does, log = stream, kernel.open(target)
    send = start(log)
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(talk, range(20)))
    until(lambda: len(events(log, kernel.Reply)) == 40)
    sessions = {record.session for record in log.read()}
    assert [len(of(log.session(id), kernel.UserTurn)) for id in sessions] == [2] * 20
    assert projections.usage(log).input == 400


@pytest.mark.parametrize(
    ("variables", "name", "expected"),
    [
        ({}, "openai", "https://api.openai.com/v1"),
        ({"OPENAI_BASE_URL": ""}, "openai", "https://api.openai.com/v1"),
        ({"OPENAI_API_BASE": "https://gate.test/v1/"}, "openai", "https://gate.test/v1"),
        ({"OLLAMA_HOST": "box.test"}, "ollama", "http://box.test:11434"),
        ({"OLLAMA_HOST": "box.test:80"}, "ollama", "http://box.test"),
        ({"OLLAMA_HOST": ":9"}, "ollama", "http://127.0.0.1:9"),
        ({"ANTHROPIC_BASE_URL": "gate.test"}, "", "ANTHROPIC_BASE_URL is not a URL"),
        ({"OPENAI_BASE_URL": "http://a.test", "OPENAI_API_BASE": "http://b.test"}, "", "differ"),
    ],
)
def test_the_upstreams_are_where_the_environment_pointed(monkeypatch, variables, name, expected):
    for key in (key for provider in PROVIDERS.values() for key in provider.variables):
        monkeypatch.delenv(key, raising=False)
    for key, value in variables.items():
        monkeypatch.setenv(key, value)
    if name:
        assert str(upstreams()[name]) == expected
    else:
        with pytest.raises(kernel.InvalidInput, match=expected):
            upstreams()
