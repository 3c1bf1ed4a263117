"""What an agent may not reach from a rerun. Every server and program here is the test's own."""

import asyncio
import multiprocessing
import os
import platform
import socket
import subprocess
import sys
import threading
import urllib.request
from asyncio import proactor_events
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import httpx2
import pytest

import kernel
import projections
from tests.provider import says

DELETE = b"DELETE /orders/7 HTTP/1.1\r\nhost: shop\r\n\r\n"
PYTHON = Path(sys.executable).name.removesuffix(".exe")


class Shop(BaseHTTPRequestHandler):
    """It keeps connections open, and sends /away on to the `elsewhere` of its server."""

    protocol_version = "HTTP/1.1"

    def do_DELETE(self):
        self.server.reached.append(self.path)
        self.send_response(307 if self.path == "/away" else 200)
        self.send_header("location", self.server.elsewhere)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def serve():
    with ThreadingHTTPServer(("127.0.0.1", 0), Shop) as server:
        server.reached, server.elsewhere = [], ""
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


shop, other_shop = pytest.fixture(serve), pytest.fixture(serve)


@pytest.fixture
def nothing(memory):
    """A recording with no step to take."""
    memory.user("Hi")
    return memory


def by_socket(shop):
    with socket.socket() as connection:
        connection.connect(shop.server_address)
        connection.sendall(DELETE)
        connection.recv(999)


async def by_streams(shop):
    reader, writer = await asyncio.open_connection("localhost", shop.server_port, family=2)
    with closing(writer):
        writer.write(DELETE)
        await reader.readline()


async def by_async_client(shop):
    async with httpx2.AsyncClient(trust_env=False) as client:
        await client.delete(shop.url + "/orders/7")


def by_urllib(shop):
    request = urllib.request.Request(shop.url + "/orders/7", method="DELETE")
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()


def on_a_thread(shop):
    def work():
        with suppress(kernel.Diverged):
            by_socket(shop)

    (thread := threading.Thread(target=work)).start()
    thread.join()


def in_a_pool(shop):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(by_socket, shop).result()


WAYS = {
    "httpx2": lambda shop: httpx2.delete(shop.url + "/orders/7", trust_env=False, verify=False),
    "httpx": lambda shop: httpx.delete(shop.url + "/orders/7", trust_env=False, verify=False),
    "async client": lambda shop: asyncio.run(by_async_client(shop)),
    "urllib": by_urllib,
    "socket": by_socket,
    "streams": lambda shop: asyncio.run(by_streams(shop)),
    "thread": on_a_thread,
    "pool": in_a_pool,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_host_is_reached_only_if_it_is_allowed(nothing, shop, way):
    with pytest.raises(kernel.Diverged, match="--allow (127.0.0.1|localhost)") as caught:  # noqa: RUF043, SIM117
        with projections.rerun(nothing, allow=["127.0.0.1:1"]), suppress(Exception):
            WAYS[way](shop)
    assert (caught.value.field, shop.reached) == ("outside", [])
    for allowed in ("localhost", shop.url):
        with projections.rerun(nothing, allow=[allowed]):
            WAYS[way](shop)
    WAYS[way](shop)
    assert shop.reached == ["/orders/7"] * 3


def test_the_difference_says_what_was_tried_and_no_more(nothing, shop):
    with pytest.raises(kernel.Diverged) as caught, projections.rerun(nothing):
        httpx2.delete(shop.url + "/orders/7?key=private", trust_env=False, verify=False)
    assert str(caught.value) == (
        'Diverged at event 1 of session "desk": the agent reached outside. Do that in a tool, or '
        "pass allow=['127.0.0.1'] or --allow 127.0.0.1.\n+ DELETE http://127.0.0.1/orders/7"
    )


def test_a_connection_that_was_already_open_is_closed_too(nothing, shop):
    def by_http_client():
        kept.request("DELETE", "/orders/7")
        kept.getresponse().read()

    async def by_transport():
        writer.write(DELETE)
        await reader.readuntil(b"\r\n\r\n")

    with (
        httpx2.Client(trust_env=False, verify=False) as pooled,
        closing(HTTPConnection(*shop.server_address)) as kept,
        socket.create_connection(shop.server_address) as raw,
        asyncio.Runner() as runner,
    ):
        reader, writer = runner.run(asyncio.open_connection(*shop.server_address))
        for way in (
            lambda: pooled.delete(shop.url + "/orders/7"),
            by_http_client,
            lambda: (raw.sendall(DELETE), raw.recv(999)),
            lambda: runner.get_loop().run_until_complete(by_transport()),
        ):
            way()
            with pytest.raises(kernel.Diverged, match="outside"), projections.rerun(nothing):
                way()
        writer.close()
    assert len(shop.reached) == 4


def test_a_redirect_does_not_lead_out(nothing, shop, other_shop):
    shop.elsewhere = other_shop.url
    with pytest.raises(kernel.Diverged), projections.rerun(nothing, allow=[shop.url]):
        httpx2.delete(shop.url + "/away", follow_redirects=True, trust_env=False, verify=False)
    assert (shop.reached, other_shop.reached) == (["/away"], [])


def test_a_name_is_not_looked_up(nothing):
    def announce():  # What `socket` does first. Nothing is really asked.
        sys.audit("socket.getaddrinfo", "api.shop.invalid", 443, 0, 0, 0)

    with pytest.raises(kernel.Diverged, match=r"--allow api\.shop"), projections.rerun(nothing):
        announce()
    with projections.rerun(nothing, allow=["*.shop.invalid:443"]):
        announce()


def touch(file):
    Path(file).touch()


def by_multiprocessing(file):
    (child := multiprocessing.get_context("fork").Process(target=touch, args=[file])).start()
    child.join()


async def by_async_process(file):
    child = await asyncio.create_subprocess_exec(sys.executable, "-Sc", f"open({file!r}, 'w')")
    await child.wait()


@pytest.mark.posix("sh and fork")
@pytest.mark.parametrize(
    ("start", "name"),
    [
        (lambda file: subprocess.run([sys.executable, "-Sc", f"open({file!r}, 'w')"]), PYTHON),
        (lambda file: asyncio.run(by_async_process(file)), PYTHON),
        (lambda file: subprocess.run(f"touch {file}", shell=True), "sh"),
        (lambda file: os.system(f"touch {file}"), "sh"),
        (by_multiprocessing, "python"),
    ],
    ids=["subprocess", "asyncio", "shell", "system", "multiprocessing"],
)
def test_a_program_starts_only_if_it_is_allowed(nothing, tmp_path, start, name):
    file = tmp_path / "paid"
    with pytest.raises(kernel.Diverged, match=f"--allow {name}"):  # noqa: SIM117
        with projections.rerun(nothing, allow=["touch"]), suppress(Exception):
            start(str(file))
    assert not file.exists()
    with projections.rerun(nothing, allow=[name]):
        start(str(file))
    assert file.exists()


def test_the_events_of_windows_are_understood(nothing, shop):
    def announce():  # There the command is one line.
        sys.audit("subprocess.Popen", None, r'"C:\Program Files\Git\GIT.EXE" status', None, None)

    with pytest.raises(kernel.Diverged, match="--allow GIT"), projections.rerun(nothing):
        announce()
    with projections.rerun(nothing, allow=["git"]):
        announce()
    with pytest.raises(kernel.Diverged, match="outside"), projections.rerun(nothing):
        proactor_events.BaseProactorEventLoop.sock_connect(None, None, shop.server_address)


def test_an_event_loop_may_wake_itself_over_loopback(nothing, monkeypatch):
    def socketpair():  # As on Windows, which has no pairs of its own.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            near = socket.create_connection(listener.getsockname())
            return listener.accept()[0], near

    in_socket = type(socketpair)(socketpair.__code__, {"__name__": "socket", "socket": socket})
    monkeypatch.setattr(socket, "socketpair", in_socket)
    with projections.rerun(nothing):
        assert asyncio.run(asyncio.to_thread(int, "7")) == 7


def test_an_sdk_may_ask_which_system_this_is(nothing, monkeypatch):
    expected = platform.processor()
    monkeypatch.setattr(platform, "_uname_cache", None)
    with projections.rerun(nothing):
        assert platform.processor() == expected


@pytest.mark.parametrize("kind", ["marked", "guarded", "plain"])
@pytest.mark.parametrize("way", ["httpx2", "streams", "thread", "pool"])
def test_only_a_live_tool_is_let_out(memory, shop, kind, way):
    def cancel():
        WAYS[way](shop)
        return "done"

    def cancel_plainly():
        return cancel()

    def agent(chat, model):
        if kind == "guarded":
            with chat.run("Cancel"):
                chat.record(model(messages=[{"role": "user", "content": "Cancel"}]))
                chat.run_tools({name: cancel})
        else:
            model(messages=[{"role": "user", "content": "Cancel"}])
            kernel.tool(cancel)() if kind == "marked" else cancel_plainly()

    name = {"marked": "cancel", "guarded": "cancel_order", "plain": "cancel_plainly"}[kind]
    memory.record([{"role": "user", "content": "Cancel"}, says(None, (name, {}))])
    with projections.rerun(memory, live_tools=[name]) as rerun:
        agent(rerun.chat, rerun.model)
    with pytest.raises(kernel.Diverged, match="outside"):  # noqa: SIM117
        with projections.rerun(memory, live_tools=[name]) as rerun:
            agent(rerun.chat, rerun.model)
            WAYS[way](shop)
    assert len(shop.reached) == 2


def test_a_pool_is_free_again_after_the_rerun(nothing, shop):
    with ThreadPoolExecutor(1) as pool:
        with projections.rerun(nothing):
            pool.submit(int).result()
        pool.submit(by_socket, shop).result()
    assert shop.reached


def test_a_live_rerun_reaches_the_model_and_nothing_else(memory, provider, client):
    memory.record([{"role": "user", "content": "Hi"}, says("Yes?")])
    with pytest.raises(kernel.Diverged, match="files/file-1"), projections.rerun(memory, live=True):
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Ho"}])
        client.files.retrieve("file-1")
    assert len(provider.requests) == 1
