"""What the relay adds to a call and to a stream's first piece, and 200 streams at once.

The server, `kernel proxy` and the client are three processes. Memory and CPU are read from /proc.
"""

import asyncio
import http.client
import json
import os
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import kernel
import projections
from kernel.capture.relay import PROVIDERS

from . import harness
from .capture import words

_STREAMS, _PIECES, _INPUT = 200, 40, 600
_seeds = count()


async def serve() -> None:
    """As OpenAI would. Requests that name a `crowd` stay open until that many are."""
    everyone = asyncio.Barrier(_STREAMS)

    def frame(delta: dict[str, str], **more: Any) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": "stop" if more else None}
        chunk = {"object": "chat.completion.chunk", "model": "m", "choices": [choice], **more}
        data = f"data: {json.dumps(chunk)}\n\n".encode()
        return b"%x\r\n%s\r\n" % (len(data), data)

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while await reader.read(1):
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            size = int(head.partition(b"content-length:")[2].split()[0])
            request = json.loads(await reader.readexactly(size))
            said = words(next(_seeds), _PIECES)
            usage = {"prompt_tokens": _INPUT, "completion_tokens": _PIECES}
            if not request["stream"]:
                choice = {
                    "message": {"role": "assistant", "content": said},
                    "finish_reason": "stop",
                }
                body = json.dumps({"model": "m", "choices": [choice], "usage": usage}).encode()
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))
                continue
            first, *rest = (frame({"content": f"{word} "}) for word in said.split())
            writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n" + first)
            await (everyone.wait() if b"x-crowd" in head else asyncio.sleep(0.005))
            for piece in (*rest, frame({}, usage=usage), b"0\r\n\r\n"):
                writer.write(piece)
                await asyncio.sleep(0)

    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = await asyncio.start_server(answer, sock=listener, backlog=1024)
    print(json.dumps(f"http://127.0.0.1:{listener.getsockname()[1]}"), flush=True)
    await server.serve_forever()


@contextmanager
def started(*arguments: str, **variables: str) -> Iterator[tuple[int, Any]]:
    """A Python process's id, and the line of JSON with which it says that it is ready."""
    command, environment = [sys.executable, *arguments], os.environ | variables
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        try:
            assert process.stdout
            yield process.pid, json.loads(process.stdout.readline())
        finally:
            process.terminate()


class Conversation:
    def __init__(self, url: str, headers: dict[str, str]) -> None:
        self._path, self._headers = f"{urlsplit(url).path}/chat/completions", headers
        self._connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)
        self._messages = [{"role": "system", "content": words(-1, 100)}]

    def turn(self, stream: bool) -> float:
        """The seconds until the whole reply has come, or a stream's first piece."""
        self._messages.append({"role": "user", "content": words(next(_seeds), 12)})
        body = json.dumps({"model": "m", "messages": self._messages, "stream": stream}).encode()
        start = time.perf_counter()
        self._connection.request("POST", self._path, body, self._headers)
        response = self._connection.getresponse()
        first = response.readline() if stream else response.read()
        seconds = time.perf_counter() - start
        if stream:
            pieces = (
                json.loads(line[5:]) for line in (first + response.read()).split(b"\n\n")[:-1]
            )
            said = "".join(piece["choices"][0]["delta"].get("content", "") for piece in pieces)
        else:
            said = json.loads(first)["choices"][0]["message"]["content"]
        assert len(said.split()) == _PIECES
        self._messages.append({"role": "assistant", "content": said})
        return seconds

    def close(self) -> None:
        self._connection.close()


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(file.read_text().split()[0]) for file in threads) / 1e9


def megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def latency(direct: str, relayed: str, pid: int, *, stream: bool, named: bool, rounds: int) -> None:
    """Each round is a new conversation. Its tenth request, of 20 messages, is the one timed."""
    seconds: dict[str, list[float]] = {direct: [], relayed: []}
    working = []
    for _ in range(rounds):
        for url, samples in seconds.items():
            headers = {"x-kernel-session": f"chat-{next(_seeds)}"} if named else {}
            with closing(Conversation(url, headers)) as conversation:
                for _ in range(9):
                    conversation.turn(stream=False)
                before = cpu_seconds(pid)
                samples.append(conversation.turn(stream))
                working += [cpu_seconds(pid) - before] * (url == relayed)
    bare, through, cpu = (statistics.median(each) * 1e3 for each in (*seconds.values(), working))
    what = "a stream's first piece" if stream else "a call"
    what += ", in a named session" if named else ", with no name"
    print(f"{bare:.2f} ms direct, {through:.2f} relayed; the relay's CPU, to the end, {cpu:.2f}")
    harness.verdict(f"ms added to {what}", through - bare, at_most=5)


def crowd(url: str, pid: int, waves: int) -> None:
    def person(_: int) -> None:
        with closing(Conversation(url, {"x-crowd": "1"})) as conversation:
            conversation.turn(stream=True)

    held = []
    threading.stack_size(2**18)
    with ThreadPoolExecutor(_STREAMS) as pool:
        for _ in range(waves):
            seconds = harness.timed(lambda: list(pool.map(person, range(_STREAMS))))
            held.append(megabytes(pid))
    print(f"{_STREAMS} streams at once take {seconds:.1f} s. MB after each of {waves} waves:")
    print(" ".join(f"{one:.0f}" for one in held))
    # Each stream is a new conversation, and the recorder remembers the last 20,000 of those.
    settled = held[waves * 3 // 4]
    harness.verdict(
        "Memory at the end over that at three quarters", held[-1] / settled, at_most=1.1
    )


def main(quick: bool) -> None:
    rounds, waves = (7, 5) if quick else (101, 150)
    with harness.scratch() as folder, started("-m", __spec__.name, "serve") as (_, direct):
        variables = {key: direct for provider in PROVIDERS.values() for key in provider.variables}
        variables["KERNEL_KEY"] = "the key of the benchmark"

        def proxy(log: Path) -> Any:
            program = ("-c", "from kernel_cli.main import main; main()", "proxy", "--port", "0")
            return started(*program, "--json", "--log", str(log), **variables)

        with proxy(folder / "calls.db") as (pid, ready):
            for stream, named in ((False, False), (False, True), (True, False), (True, True)):
                url = ready["urls"]["openai"]
                latency(direct, url, pid, stream=stream, named=named, rounds=rounds)
        with proxy(folder / "streams.db") as (pid, ready):
            crowd(ready["urls"]["openai"], pid, waves)
        with kernel.open(folder / "streams.db") as log:
            usage, sent = projections.usage(log), waves * _STREAMS * (_INPUT + _PIECES)
        counted = (usage.input + usage.output) / sent
        harness.verdict(f"Tokens counted over the {sent:,} sent", counted, at_least=1, at_most=1)


if __name__ == "__main__":
    asyncio.run(serve()) if "serve" in sys.argv else main(harness.quick())
