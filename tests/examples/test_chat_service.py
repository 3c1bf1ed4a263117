"""The example service on two workers, through kills, hang-ups and double sends."""

import json
import os
import random
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2
import pytest

import projections
from tests import processes

EXAMPLES = Path(__file__).parents[2] / "examples"
USERS = 50


class Outside(ThreadingHTTPServer):
    """The model, a bank that pays whenever it is asked, and whoever gets the alerts."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.paid, self.receipts, self.alerts = Counter(), {}, []
        self.on_step, self.takes_alerts = lambda: None, False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, address):
        """Workers are killed in the middle of requests."""


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, body, kind="application/json"):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(body.encode())

    def body(self):
        return json.loads(self.rfile.read(int(self.headers["content-length"])))

    def do_GET(self):
        receipt = self.server.receipts.get(self.path)
        self.reply(200 if receipt else 404, receipt or "{}")

    def do_PUT(self):
        order = self.body()["order"]
        self.server.paid.update([order])
        self.server.receipts[self.path] = json.dumps({"refunded": order})
        self.server.on_step()
        self.reply(200, self.server.receipts[self.path])

    def do_POST(self):
        body = self.body()
        if "messages" not in body:
            if not self.server.takes_alerts:
                return self.reply(503, "{}")
            self.server.alerts += body["message"].splitlines()
            return self.reply(200, "{}")
        self.server.on_step()
        deltas = [{"role": "assistant", "content": "It is "}, {"content": "refunded."}]
        if "refunded" not in json.dumps(body["messages"]):
            _, order, amount = body["messages"][0]["content"].split()
            function = {
                "name": "refund",
                "arguments": json.dumps({"order": order, "amount": amount}),
            }
            call = {
                "index": 0,
                "id": f"c{time.time_ns()}",
                "type": "function",
                "function": function,
            }
            deltas = [{"role": "assistant", "tool_calls": [call]}]
        head = {"id": f"r{time.time_ns()}", "object": "chat.completion.chunk", "model": "m"}
        chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        chunks += [{"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}]
        chunks += [{"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 2}}]
        lines = "".join(f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks)
        return self.reply(200, f"{lines}data: [DONE]\n\n", "text/event-stream")

    def log_message(self, *_):
        pass


class Workers:
    """Two processes on one socket, which stays open while either is replaced."""

    def __init__(self, target, outside):
        self.socket = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.url = f"http://127.0.0.1:{self.socket.getsockname()[1]}"
        there = f"127.0.0.1:{outside.server_port}"
        self.environment = os.environ | {
            "KERNEL_LOG": target,
            "OPENAI_API_KEY": "none",
            "OPENAI_BASE_URL": f"http://{there}/v1",
            "PAYMENTS_URL": f"http://{there}",
            "ALERT_URL": f"json://{there}/alerts",
            "SWEEP_EVERY": "0.2s",
            "NO_PROXY": "127.0.0.1",
        }
        self.running = [self.start(), self.start()]

    def start(self):
        fd = self.socket.fileno()
        options = ["--app-dir", EXAMPLES, "--fd", str(fd), "--log-level", "error"]
        command = [sys.executable, "-m", "uvicorn", "chat_service:app", *options]
        return subprocess.Popen(command, env=self.environment, pass_fds=[fd])

    def replace_both(self):
        self.kill()
        self.running = [self.start(), self.start()]

    def kill(self):
        for worker in self.running:
            worker.kill()
            worker.wait()


@pytest.fixture
def outside():
    with Outside() as server:
        yield server
        server.shutdown()


@pytest.fixture
def workers(target, log, outside):
    yield (started := Workers(target, outside))
    started.kill()
    started.socket.close()


@pytest.mark.posix("a socket that child processes inherit")
def test_every_run_ends_and_every_refund_is_paid_once(log, outside, workers):
    steps, lock = [0], threading.Lock()

    def deploy_now_and_then():
        with lock:
            steps[0] += 1
            if steps[0] in (30, 75):
                workers.replace_both()

    def send(number, hang_up=False):
        message = {"id": "m1", "text": f"Refund A-{number} {500 if number % 10 == 0 else 20}"}
        url, headers = f"{workers.url}/chats/{number}", {"x-user": f"user-{number}"}
        with (
            suppress(httpx2.TransportError),
            client.stream("POST", url, json=message, headers=headers) as response,
        ):
            return None if hang_up else [json.loads(line) for line in response.iter_lines()]

    def user(number):
        time.sleep(random.Random(number).uniform(0, 1))
        while not any(log.session(str(number)).events()):  # Until the service has the message.
            with ThreadPoolExecutor() as clicks:
                for _ in range(1 + (number % 3 == 0)):
                    clicks.submit(send, number, hang_up=number % 4 == 1)
            time.sleep(0.2)

    def calm():
        time.sleep(0.2)
        found = projections.status(log)
        return None if found.running or found.crashed or found.uncertain else found

    outside.on_step = deploy_now_and_then
    with httpx2.Client(timeout=120, trust_env=False) as client:
        with ThreadPoolExecutor(USERS) as users:
            list(users.map(user, range(USERS)))
        processes.until(lambda: projections.runs(log).completed == USERS - 5 and calm(), 120)
        # Not before: a worker that is killed just after a delivery has to send it again.
        outside.takes_alerts = True
        held = projections.status(log).held
        expected = {f"Waits for approval: refund, event {c.seq} of {c.session}" for c in held}
        processes.until(lambda: expected <= {*outside.alerts})
        assert sorted(int(call.session) for call in held) == list(range(0, USERS, 10))
        for call in held:
            log.session(call.session).settle(call.seq, allow=True)
        processes.until(lambda: projections.runs(log).completed == USERS and calm(), 120)
        assert send(0) == [{"answer": "It is refunded."}]
        stranger = client.post(
            f"{workers.url}/chats/0", json={"id": "m2", "text": "Hi"}, headers={"x-user": "lee"}
        )
    assert stranger.status_code == 403
    assert outside.paid == {f"A-{number}": 1 for number in range(USERS)}
    assert sorted(line for line in outside.alerts if "approval" in line) == sorted(expected)
    crashes = projections.failures(log, kind="crashed").groups[0]
    assert (projections.runs(log).total, crashes.recovered) == (USERS, crashes.count)
    assert log.verify().ok
