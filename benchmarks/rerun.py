"""A rerun: its time beside a loopback server that answers at once, and its memory."""

import gc
import json
import threading
import tracemalloc
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from typing import Any

import openai

import kernel
import projections

from . import harness
from .capture import words

PROMPT = words(0, 900)
_SCHEMA = {"type": "object", "properties": {"order": {"type": "string", "description": "Its id."}}}
TOOLS: Any = [
    {"type": "function", "function": {"name": name, "parameters": _SCHEMA}}
    for name in ("look_up", *(f"other_{number}" for number in range(9)))
]
_numbers = count()


class Server(BaseHTTPRequestHandler):
    """It asks for the tool, then answers."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        messages = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"]
        number = next(_numbers)
        function = {"name": "look_up", "arguments": json.dumps({"order": str(number)})}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        asked = messages[-1]["role"] == "user"
        said = {"tool_calls": [call]} if asked else {"content": words(number, 40)}
        choice = {"message": {"role": "assistant", **said}, "finish_reason": "stop"}
        body = json.dumps({"model": "m", "choices": [choice]}).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


@kernel.tool
def look_up(order: str) -> str:
    return words(int(order), 100)


def agent(client: openai.OpenAI, questions: list[str], window: int | None = None) -> None:
    """A turn is two calls and four messages. It sends the last `window` turns, or all."""
    messages: list[Any] = [{"role": "system", "content": PROMPT}]
    for question in questions:
        if window:
            del messages[1 : -4 * window]
        messages.append({"role": "user", "content": question})
        while True:
            response = client.chat.completions.create(model="m", messages=messages, tools=TOOLS)
            messages.append(message := response.choices[0].message)
            if not message.tool_calls:
                break
            for call in message.tool_calls:
                result = look_up(**json.loads(call.function.arguments))  # type: ignore[union-attr]
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def again(client: openai.OpenAI, chat: kernel.Session) -> None:
    with projections.rerun(chat) as rerun:
        agent(client, rerun.inputs)


def memory(client: openai.OpenAI, chat: kernel.Session, calls: int, file: Path) -> int:
    """The most bytes that a rerun of so many calls holds, beyond its loaded fixture."""
    with chat.capture():
        agent(client, [f"{turn}: {words(turn, 12)}" for turn in range(calls // 2)], window=5)
    projections.export(chat, "fixture", file=file)
    tracemalloc.start()
    with projections.rerun(file) as rerun:
        gc.collect()
        loaded, _ = tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        agent(client, rerun.inputs, window=5)
        _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    print(
        f"{calls:,} calls: a fixture of {file.stat().st_size / 1e6:.2f} MB takes "
        f"{loaded / 1e6:.2f} MB, and the rerun {(peak - loaded) / 1e6:.2f} MB more"
    )
    return peak - loaded


def main(quick: bool) -> None:
    with (
        harness.scratch() as folder,
        kernel.open(folder / "log.db") as log,
        ThreadingHTTPServer(("127.0.0.1", 0), Server) as server,
        openai.OpenAI(base_url=f"http://127.0.0.1:{server.server_port}", api_key="none") as client,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for turns in (2, 8) if quick else (2, 8, 50):
            questions = [words(turn, 12) for turn in range(turns)]
            with (chat := log.session(str(turns))).capture():
                agent(client, questions)
            contenders = {
                "server": partial(harness.timed, partial(agent, client, questions)),
                "rerun": partial(harness.timed, partial(again, client, chat)),
            }
            served, rerun = harness.interleave(contenders, 5 if quick else 15).values()
            print(
                f"{turns} turns: {served.median * 1e3:,.0f} ms against the server, "
                f"{rerun.median * 1e3:,.0f} ms as a rerun"
            )
            harness.verdict("A rerun over the server", rerun.median / served.median, at_most=1.5)
        few, many = (
            memory(client, log.session(f"memory-{calls}"), calls, folder / "fixture.jsonl")
            for calls in ((20, 200) if quick else (200, 2000))
        )
        harness.verdict("Memory for ten times the calls", many / few, at_most=1.5)
        server.shutdown()


if __name__ == "__main__":
    main(harness.quick())
