import json
import os
import random
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from queue import Queue
from types import SimpleNamespace
from unittest import mock

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

import kernel
from kernel import Failure, Reply, ToolCall, ToolResult, Usage, UserTurn
from kernel.events import Request, Settings
from kernel.log import journal_of
from projections.otlp.collector import Collector, Rejected, Undelivered
from projections.otlp.sending import Follower
from projections.otlp.spans import Span

KEY = "sk-proj-" + "a1B2c3D4e5" * 4
ONE_RUN = ["chat gpt-5", "invoke_agent"]


@pytest.fixture
def receiver(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    got = SimpleNamespace(spans=[], raw=b"", status=200, answers=Queue(), most=2**30)
    got.reply_headers, got.reply = {}, b""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            status, got.headers = got.status if self.path == "/v1/traces" else 404, self.headers
            status = 413 if len(body) > got.most else status
            if status == 200:
                got.raw += body
                (resource,) = ExportTraceServiceRequest.FromString(body).resource_spans
                got.spans += resource.scope_spans[0].spans
            self.send_response(status)
            for header in got.reply_headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(got.reply)
            got.answers.put(status)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        got.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield got
        server.shutdown()


@pytest.fixture
def send(cli, target, receiver):
    def spans(*arguments):
        receiver.spans = []
        done = cli("otlp", "--log", target, "--endpoint", receiver.url, "--json", *arguments)
        assert (done.code, done.err) == (0, "")
        assert done.json["spans"] == len({span.span_id for span in receiver.spans})
        return receiver.spans

    return spans


@pytest.fixture
def follow(log, receiver):
    def new_spans(**filters):
        receiver.spans = []
        Follower(log, Collector(receiver.url, False), filters).catch_up()
        return names(receiver.spans)

    return new_spans


def names(spans):
    return sorted(span.name for span in spans)


def said(span):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}


def talk(chat, text="hi", at=None):
    chat.append(UserTurn(text), Reply("hello", model="gpt-5"), at=at)


def test_a_run_is_a_trace_with_text_only_on_request(chat, send, receiver):
    chat.append(UserTurn(f"private 환불 \ud800 {KEY}", tags={"prompt": "v7"}))
    reply = Reply("private", model="claude-5", usage=Usage(9, 2, cached=4), duration=1.5)
    chat.append(reply, ToolCall("refund", {"password": "swordfish", "a": "private"}, "c1"))
    chat.append(ToolResult(error=f"private {KEY}", error_type="Timeout", id="c1", duration=2))
    chat.append(Failure(f"private {KEY}", "ValueError"))
    chat.score("thumbs", -1, comment="private")
    run, model, tool = plain = send()
    assert b"private" not in receiver.raw
    assert [span.name for span in plain] == ["invoke_agent", "chat claude-5", "execute_tool refund"]
    assert {(s.trace_id, s.parent_span_id) for s in (model, tool)} == {(run.trace_id, run.span_id)}
    assert [said(span).get("error.type") for span in plain] == ["ValueError", None, "Timeout"]
    assert [span.status.code for span in plain] == [2, 0, 2]
    assert said(run)["kernel.tag.prompt"] == "v7"
    assert said(run.events[0])["gen_ai.evaluation.score.value"] == -1
    assert said(model)["gen_ai.provider.name"] == "anthropic"
    assert said(model)["gen_ai.usage.input_tokens"] == 9
    assert [s.end_time_unix_nano - s.start_time_unix_nano for s in (model, tool)] == [1.5e9, 2e9]

    full = send("--content")
    assert [span.span_id for span in full] == [span.span_id for span in plain]
    assert "private 환불" in said(full[1])["gen_ai.input.messages"]
    assert '"finish_reason": "tool_call"' in said(full[1])["gen_ai.output.messages"]
    assert "private" in said(full[2])["gen_ai.tool.call.arguments"]
    assert KEY.encode() not in receiver.raw and b"swordfish" not in receiver.raw


def test_a_child_goes_under_its_call_and_is_chosen_with_it(chat, send, follow):
    def research():
        talk(chat.child("researcher"))

    chat.append(UserTurn("go"), Reply(""), ToolCall("research", {}, "c1"))
    chat.run_tools([research])
    chat.reply("done")
    talk(chat)
    assert follow(scores={"thumbs": -1}) == []
    chat.score("thumbs", -1, run=1)
    spans = {span.name: span for span in send("--score", "thumbs=-1")}
    child = spans["invoke_agent researcher"]
    assert child.parent_span_id == spans["execute_tool research"].span_id
    assert spans["chat gpt-5"].parent_span_id == child.span_id
    assert len({span.trace_id for span in spans.values()}) == 1
    assert '"tool_call_response", "id": "c1"' in "".join(str(said(s)) for s in send("--content"))
    assert follow(scores={"thumbs": -1}) == names(send("--score", "thumbs=-1"))


def test_shared_runs_go_once_undone_ones_are_marked_and_erased_ones_stay(log, chat, send, follow):
    talk(chat)
    talk(chat.fork(id="later"))
    chat.fork(upto=1, id="retry").append(Reply("again", model="other"))
    chat.undo()
    talk(log.session("gone"))
    log.erase(session="gone")
    spans = send("--content")
    assert names(spans) == sorted([*ONE_RUN, *ONE_RUN, "chat other"]) == follow()
    assert spans[-1].parent_span_id == spans[0].span_id
    assert said(spans[0])["kernel.run.undone"] is True


def test_following_sends_each_step_once_and_the_run_when_it_ends(log, chat, follow):
    chat.append(UserTurn("go"), Reply(""), ToolCall("pay", {}, "c1"))
    assert follow() == ["chat"]
    assert follow() == []
    chat.append(ToolResult("paid", id="c1"), Failure("down"))
    assert follow() == ["execute_tool pay", "invoke_agent"]
    chat.reply("resumed")
    assert follow() == ["chat", "invoke_agent"]
    journal_of(log).store.derived().drop()
    log.erase(session="chat")
    events = len(list(log.read()))
    assert follow() == []
    assert len(list(log.read())) == events


def test_an_abandoned_run_is_sent_after_a_while(chat, follow, monkeypatch):
    chat.append(UserTurn("go"), Reply(""), ToolCall("pay", {}, "c1"))
    assert follow() == ["chat"]
    monkeypatch.setattr("projections.otlp.sending._PATIENCE", timedelta(0))
    assert follow() == ["execute_tool pay", "invoke_agent"]
    assert follow() == []


def test_an_age_counts_from_the_first_start(chat, follow, monkeypatch):
    talk(chat, at=datetime.now(UTC) - timedelta(hours=2))
    assert follow(since="1h") == []
    talk(chat)
    monkeypatch.setattr("projections.otlp.sending.moment", lambda *_, **__: datetime.now(UTC))
    assert follow(since="1h") == ONE_RUN


def test_following_does_not_open_sessions_from_before_since(log, chat, follow, monkeypatch):
    talk(log.session("old"), at=datetime.now(UTC) - timedelta(hours=2))
    talk(chat)
    opened, session = set(), type(log).session
    monkeypatch.setattr(type(log), "session", lambda log, id: opened.add(id) or session(log, id))
    assert (follow(since="1h"), opened) == (ONE_RUN, {"chat"})


def test_a_picture_from_a_tool_is_named(chat, send):
    picture = kernel.Media("image", "image/png", "AAAA", name="shot.png")
    chat.append(
        UserTurn("look"), ToolCall("shot", {}, "c1"), ToolResult("", media=(picture,), call=2)
    )
    chat.reply("a cat")
    _, model, tool = send("--content")
    assert said(tool)["gen_ai.tool.call.result"] == "[image: shot.png]"
    assert "[image: shot.png]" in said(model)["gen_ai.input.messages"]


def test_an_imported_log_keeps_its_ids(chat, log, send, receiver, tmp_path):
    talk(chat)
    ids = [span.span_id for span in send()]
    kernel.export_log(log, tmp_path / "all.jsonl")
    with kernel.open(tmp_path / "other.db") as other:
        talk(other.session("first"))
        kernel.import_files(other, tmp_path / "all.jsonl")
    assert [span.span_id for span in send("chat", "--log", tmp_path / "other.db")] == ids


def test_a_read_only_log_is_followed_from_memory(chat, target, receiver):
    talk(chat)
    with kernel.open(target, read_only=True) as reader:
        follower = Follower(reader, Collector(receiver.url, False), {})
        follower.catch_up()
        talk(chat)
        follower.catch_up()
    assert names(receiver.spans) == sorted(ONE_RUN * 2)


def test_the_job_loses_nothing_while_the_collector_refuses(chat, cli, target, receiver, tmp_path):
    talk(chat)
    config = tmp_path / "kernel.toml"
    config.write_text(f'[jobs.otlp]\nevery = "0.01s"\nendpoint = "{receiver.url}"')
    for receiver.status, code in ((401, 1), (200, 0), (200, 0)):
        assert cli("jobs", "run", "--once", "--config", config, "--log", target).code == code
    assert names(receiver.spans) == ONE_RUN


def test_a_refusal_or_a_wrong_endpoint_is_one_line(chat, cli, target, receiver, monkeypatch):
    talk(chat)
    receiver.status = 401
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=blue")
    for endpoint, cause in ((receiver.url, "401"), (receiver.url[7:], "is no endpoint")):
        done = cli("otlp", "--log", target, "--endpoint", endpoint)
        assert (done.code, done.err.count("\n")) == (1, 1) and cause in done.err
    assert receiver.headers["x-team"] == "blue"


@pytest.mark.parametrize(
    ("status", "headers", "reply"),
    [(302, {"Location": "/login"}, b""), (200, {}, b"<!DOCTYPE html><title>Sign in</title>")],
)
def test_a_login_page_is_no_delivery(chat, follow, receiver, status, headers, reply):
    talk(chat)
    receiver.status, receiver.reply_headers, receiver.reply = status, headers, reply
    with pytest.raises(Undelivered):
        follow()
    receiver.status, receiver.reply = 200, b"OK"
    assert follow() == ONE_RUN


@pytest.mark.parametrize("kind", ["json", "x-protobuf"])
def test_rejected_spans_are_an_error_and_are_not_sent_again(chat, follow, receiver, kind):
    talk(chat)
    loss = {"partial_success": {"rejected_spans": 1, "error_message": "too old"}}
    binary = ExportTraceServiceResponse(**loss).SerializeToString()
    receiver.reply = json.dumps(loss).encode() if kind == "json" else binary
    receiver.reply_headers = {"Content-Type": f"application/{kind}"}
    with pytest.raises(Rejected, match=r"rejected 1 span \(too old\)"):
        follow()
    assert follow() == []


def test_what_is_too_large_is_split_or_goes_without_content(log, send, cli, target, receiver):
    for number in range(4):
        talk(log.session(f"s{number}"), "재고 " * 500)
    receiver.most = 6000
    assert sum("재고" in str(said(span)) for span in send("--content")) == 8
    receiver.most, receiver.spans = 2000, []
    done = cli("otlp", "--log", target, "--endpoint", receiver.url, "--content")
    assert (done.code, len(receiver.spans)) == (1, 8) and "8 spans went without" in done.err


def test_a_failed_model_call_has_a_span_with_what_it_was_sent(chat, send):
    chat.append(UserTurn("go"), Reply(""), ToolCall("pay", {}, "c1"), ToolResult("paid", id="c1"))
    chat.append(Settings({"model": "gpt-5"}), Request("openai-responses", (4,), "resp_1"))
    chat.append(Failure("Slow down", "TooManyRequests", request=6, status=429))
    (span,) = (span for span in send("--content") if span.name == "chat gpt-5")
    assert (span.status.message, said(span)["error.type"]) == ("Slow down", "TooManyRequests")
    result = {"type": "tool_call_response", "id": "c1", "response": "paid"}
    seen = json.loads(said(span)["gen_ai.input.messages"])
    assert [message["role"] for message in seen] == ["user", "assistant", "tool"]
    assert seen[-1]["parts"] == [result]


def test_following_reads_only_the_runs_that_changed(chat, follow):
    chat.append(Settings({"model": "asked"}), *[UserTurn("hi"), Reply("hello")] * 30)
    follow()
    talk(chat)
    with mock.patch("projections.otlp.spans.Span", wraps=Span) as made:
        assert (follow(), made.call_count) == (["chat asked", "invoke_agent"], 2)


def test_following_ends_with_the_spans_that_one_sending_gives(chat, send, follow, receiver):
    dice, followed, calls = random.Random(4), {}, []
    talk(chat)
    for number in range(40):
        match dice.choice(["turn", "call", "result", "score"]):
            case "turn":
                talk(chat)
            case "call":
                calls.append(chat.append(Reply(""), ToolCall("pay", {}, f"c{number}"))[1].seq)
            case "result" if calls:
                chat.append(ToolResult("paid", call=calls.pop(0)))
            case "score":
                chat.score(f"s{number}", 1, run=1)
        if dice.random() < 0.4:
            follow()
            followed |= {span.span_id: span for span in receiver.spans}
    with mock.patch("projections.otlp.sending._PATIENCE", timedelta(0)):
        follow()
    followed |= {span.span_id: span for span in receiver.spans}
    assert followed == {span.span_id: span for span in send()}


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_follow_outlasts_a_refusal_and_stops_on_a_signal(path, receiver):
    with kernel.open(path) as log:
        talk(log.session("chat"))
    receiver.status = 500
    command = [sys.executable, "-c", "from cli.main import main; main()", "otlp", "--follow"]
    command += ["--log", path, "--endpoint", receiver.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert receiver.answers.get(timeout=30) == 500
            receiver.status = 200
            assert receiver.answers.get(timeout=30) == 200
        finally:
            process.terminate()
        assert b"Nothing is lost" in process.communicate()[1]
    assert (process.returncode, names(receiver.spans)) == (0, ONE_RUN)
