"""A loopback server that answers as OpenAI, Anthropic or Gemini would, from a script."""

import gzip
import json
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count


def says(text=None, *calls):
    """An OpenAI assistant message. A call is a name and its arguments."""
    made = [
        {"id": f"call_{next(_ids)}", "type": "function",
         "function": {"name": name, "arguments": json.dumps(arguments)}}
        for name, arguments in calls
    ]  # fmt: skip
    return {"role": "assistant", "content": text} | ({"tool_calls": made} if made else {})


_ids = count(1)


def send_all_to(url, monkeypatch):
    """Point every provider's variables at a server, so that no request can go to a real one."""
    for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE"):
        monkeypatch.setenv(name, f"{url}/v1")
    for name in ("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL", "OLLAMA_HOST"):
        monkeypatch.setenv(name, url)


def _calls(message):
    for call in message.get("tool_calls") or ():
        yield call["id"], call["function"]["name"], json.loads(call["function"]["arguments"])


def _response(path, message):
    id, text, calls = f"id_{next(_ids)}", message.get("content"), list(_calls(message))
    if path.endswith("/completions"):
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        usage = {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 12}
        return {"id": id, "object": "chat.completion", "created": 1, "model": "m",
                "choices": [choice], "usage": usage}  # fmt: skip
    usage = {"input_tokens": 10, "output_tokens": 2}
    if path.endswith("/responses"):
        parts = [{"type": "output_text", "text": text, "annotations": []}]
        said = {"type": "message", "id": f"msg_{id}", "role": "assistant", "content": parts}
        output = [said] * bool(text) + [
            {"type": "function_call", "call_id": call, "name": name, "arguments": json.dumps(given)}
            for call, name, given in calls
        ]
        return {"id": id, "object": "response", "model": "m", "output": output, "usage": usage}
    if "/messages" in path:
        content = [{"type": "text", "text": text}] * bool(text) + [
            {"type": "tool_use", "id": call, "name": name, "input": given}
            for call, name, given in calls
        ]
        stop = "tool_use" if calls else "end_turn"
        return {"id": id, "type": "message", "role": "assistant", "model": "m",
                "content": content, "stop_reason": stop, "usage": usage}  # fmt: skip
    parts = [{"text": text}] * bool(text)
    parts += [{"functionCall": {"name": name, "args": given}} for _, name, given in calls]
    return {
        "responseId": id,
        "modelVersion": "m",
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 2},
    }


class Provider(ThreadingHTTPServer):
    """Each entry of `script` is a text, a message, a status, a list of chunks or a whole body.

    Among chunks, an `Event` holds the stream until it is set.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.requests = deque(), []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def will(self, *script):
        self.script += script

    def handle_error(self, request, address):
        """A client may hang up on a stream."""


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"] or 0)) or "null")
        self.server.requests.append(body)
        step = self.server.script.popleft() if self.server.script else "ok"
        self.send_response(step if isinstance(step, int) else 200)
        self.send_header("retry-after-ms", "1")
        if isinstance(step, list):
            self.send_header("content-type", "text/event-stream")
            self.end_headers()
            for chunk in step:
                if isinstance(chunk, threading.Event):
                    chunk.wait(10)
                else:
                    name = f"event: {chunk['type']}\n" if "type" in chunk else ""
                    self.wfile.write(f"{name}data: {json.dumps(chunk)}\n\n".encode())
            return
        if isinstance(step, int):
            step = {"error": {"message": f"Try again in {next(_ids)} s."}}
        elif isinstance(step, str) or (step.get("role") and "type" not in step):
            step = _response(self.path, says(step) if isinstance(step, str) else step)
        self.send_header("content-type", "application/json")
        self.send_header("content-encoding", "gzip")
        self.end_headers()
        self.wfile.write(gzip.compress(json.dumps(step).encode(), 1))

    do_GET = do_POST

    def log_message(self, *_):
        pass
