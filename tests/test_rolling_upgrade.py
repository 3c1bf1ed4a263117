"""While workers are upgraded one by one, the first release and this one share a log."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

import kernel
import projections
from benchmarks.releases import first_release
from tests.agents import of
from tests.kernel.capture.conftest import _server, client, provider  # noqa: F401
from tests.provider import says

OLD_WORKER = """
import json, sys, kernel, projections

with kernel.open(sys.argv[1]) as log, (chat := log.session("shop")).run():
    assert not hasattr(chat, "score")
    chat.run_tools({"refund": lambda order: "refunded by the old worker"})
    context = projections.context(chat, budget=8000)
    (reply,) = chat.record({"role": "assistant", "content": "Done."}, context=context)
    assert log.verify().ok and projections.runs(chat).total == 2
    print(json.dumps([reply.seq, context.to("openai")]))
"""


@pytest.fixture
def old_code():
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(first_release())
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs git, and this repository's history")
        yield folder


def old_worker(path, code):
    command, env = [sys.executable, "-c", OLD_WORKER, path], os.environ | {"PYTHONPATH": str(code)}
    return json.loads(subprocess.check_output(command, cwd=code, env=env))


def answer(chat, message):
    usage = {"prompt_tokens": 9, "completion_tokens": 2}
    choices = [{"message": {"role": "assistant", **message}, "finish_reason": "stop"}]
    response = {"id": "r1", "object": "chat.completion", "choices": choices, "usage": usage}
    context = projections.context(chat, budget=8000)
    return chat.record(response, context=context, request={"model": "small"})


def test_the_first_release_finishes_a_run_that_this_one_began(tmp_path, old_code):
    call = {"id": "1", "function": {"name": "refund", "arguments": '{"order": "A"}'}}
    with kernel.open(tmp_path / "log.db") as log:
        chat = log.session("shop")
        with chat.run("Hello.") as run:
            answer(chat, {"content": "Hi."})
            assert run.done
            chat.call(lambda: "sent", {})
        chat.score("thumbs", 1)
        chat.user("Refund A.")
        chat.child("researcher").user("Look it up.")
        answer(chat, {"tool_calls": [call | {"type": "function"}]})

        seq, sent = old_worker(tmp_path / "log.db", old_code)

        assert sent["messages"][-1]["content"] == "refunded by the old worker"
        explained = projections.explain(chat, seq)
        assert explained.exact and explained.to("openai") == sent
        assert chat.pending() == [] and projections.runs(chat).completed == 2
        assert log.verify().ok


def test_the_first_release_continues_a_captured_session(tmp_path, old_code, provider, client):  # noqa: F811
    with kernel.open(tmp_path / "log.db") as log:
        chat = log.session("shop")
        provider.will("Hi.", says(None, ("refund", {"order": "A"})))
        past = [{"role": "system", "content": "Help."}, {"role": "user", "content": "Hello."}]
        with chat.capture():
            past.append(client.chat.completions.create(model="m", messages=past).choices[0].message)
            past[1] = {"role": "user", "content": "(shortened)"}
            past.append({"role": "user", "content": "Refund A."})
            client.chat.completions.create(model="m", messages=past)
        assert of(chat, kernel.Extra)

        seq, sent = old_worker(tmp_path / "log.db", old_code)

        said = ["Help.", "Hello.", "Hi.", "Refund A.", None, "refunded by the old worker"]
        assert [message["content"] for message in sent["messages"]] == said
        assert projections.explain(chat, seq).to("openai") == sent
        for reply, request in zip(of(chat, kernel.Reply), provider.requests, strict=False):
            assert projections.explain(chat, reply.seq).to("openai") | {"model": "m"} == request
        assert projections.runs(chat).completed == 2 and log.verify().ok
