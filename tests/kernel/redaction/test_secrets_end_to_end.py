"""Secrets go in by every way there is, and are looked for in everything that comes out."""

import json
import random
import string
import threading
import warnings
from http.server import BaseHTTPRequestHandler, HTTPServer

import agents
import httpx2
import openai
import pydantic_ai
import pytest
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import kernel
import projections
from kernel.adapters.langgraph import KernelSaver
from kernel.adapters.openai_agents import KernelHooks, KernelSession
from kernel.adapters.pydantic_ai import KernelCapability
from tests.kernel.adapters.langgraph_agent import Scripted

SENTENCES = [
    "Deploy with sk-proj-{} please.",
    "My password is {} and it is new.",
    "배포 비밀번호는 {}입니다",
    "Deploy to postgres://app:{}@db/shop",
    "Deploy https://files.example/a.pdf?sp=r&sig={}",
    'Deploy:\n  curl -H "Authorization: Bearer {}"',
    'Deploy {{"api_key": "{}"}}',
]


class Script:
    """What is said in the turns of one seed, and what the models and the tool were given."""

    def __init__(self, seed):
        self.dice, self.secrets, self.requests, self.given = random.Random(seed), [], [], []

    def secret(self):
        self.secrets.append("Q7" + "".join(self.dice.choices(string.ascii_letters, k=22)))
        return self.secrets[-1]

    def sentence(self):
        return self.dice.choice(SENTENCES).format(self.secret())

    def turn(self):
        """The user's text, a call's id and arguments, the tool, and the reply."""
        output = {"session": {"token": self.secret()}, "log": self.sentence()}

        def log_in(password: str) -> dict:
            """Log in."""
            self.given.append(password)
            return output

        id = f"call_{len(self.secrets)}"
        return self.sentence(), id, {"password": self.secret()}, log_in, self.sentence()


def asking(id, arguments):
    function = {"name": "log_in", "arguments": json.dumps(arguments)}
    return {
        "role": "assistant",
        "tool_calls": [{"id": id, "type": "function", "function": function}],
    }


def loop(log, script, folder):
    text, id, arguments, tool, answer = script.turn()
    chat = log.session("loop", user="kim")
    with chat.run(text, tags={"token": script.secret()}):
        for message in asking(id, arguments), {"role": "assistant", "content": answer}:
            context = projections.context(chat, budget=450)
            script.requests += [context.to("openai"), context.to("anthropic")]
            chat.record(message, context=context)
            chat.run_tools([tool])
    chat.score("rating", 1, comment=script.sentence())
    chat.append(kernel.Custom("config", {"password": script.secret()}))
    chat.append(kernel.Custom("headers", [["accept", "*/*"], ["x-api-key", script.secret()]]))
    link = kernel.Media("image", url=f"https://files.example/a.png?sig={script.secret()}")
    chat.fork().append(kernel.Reply("Here it is.", media=(link,)))
    failing = log.session("failing", user="kim")
    with pytest.raises(ValueError), failing.run(script.sentence()):
        raise ValueError(script.sentence())
    failing.append(kernel.ToolCall("log_in", {"password": script.secret()}))


def capture(log, script, folder):
    text, id, arguments, tool, answer = script.turn()
    replies = [asking(id, arguments), {"role": "assistant", "content": answer}]

    def provider(request):
        script.requests.append(json.loads(request.content))
        choice = {"index": 0, "message": replies.pop(0), "finish_reason": "stop"}
        return httpx2.Response(200, json={"choices": [choice]})

    http = httpx2.Client(transport=httpx2.MockTransport(provider))
    create = openai.OpenAI(api_key="none", http_client=http).chat.completions.create
    chat = log.session("capture", user="kim")
    messages = projections.history(chat).to("openai")["messages"]
    with chat.capture():
        messages.append({"role": "user", "content": text})
        create(model="m", messages=messages)
        output = json.dumps(kernel.tool(tool)(**arguments))
        messages += [asking(id, arguments), {"role": "tool", "tool_call_id": id, "content": output}]
        create(model="m", messages=messages)


def langgraph(log, script, folder):
    text, id, arguments, tool, answer = script.turn()
    model, saver = (
        Scripted(script=[[(id, "log_in", arguments)], answer], asked=[]),
        KernelSaver(log),
    )
    agent = create_agent(model, [tool], middleware=[saver.middleware()], checkpointer=saver)
    agent.invoke({"messages": [("user", text)]}, {"configurable": {"thread_id": "langgraph"}})
    for messages in model.asked:
        script.requests.append([(m.content, getattr(m, "tool_calls", None)) for m in messages])


def agents_sdk(log, script, folder):
    text, id, arguments, tool, answer = script.turn()
    steps = [[function_call("log_in", arguments, call_id=id)], [assistant_message(answer)]]
    model, session = ScriptedModel(steps), KernelSession(log.session("agents_sdk"))
    agent = agents.Agent("Shop", model=model, tools=[agents.function_tool(tool)])
    with KernelHooks(session) as hooks:
        agents.Runner.run_sync(agent, text, session=session, hooks=hooks)
    script.requests += [call.input for call in model.calls]


def pydantic(log, script, folder):
    text, id, arguments, tool, answer = script.turn()
    parts = [ToolCallPart("log_in", arguments, id), TextPart(answer)]

    def model(messages, _):
        sent = [part for message in messages for part in message.parts]
        script.requests.append([getattr(part, "args", None) or part.content for part in sent])
        return ModelResponse([parts.pop(0)])

    agent = pydantic_ai.Agent(FunctionModel(model), tools=[tool])
    agent.run_sync(text, capabilities=[KernelCapability(log.session("pydantic"))])


def imported(log, script, folder):
    text, id, arguments, tool, answer = script.turn()
    chat = log.session("imported", user="kim")
    messages = projections.history(chat).to("openai")["messages"]
    messages += [
        {"role": "user", "content": text},
        asking(id, arguments),
        {"role": "tool", "tool_call_id": id, "content": json.dumps(tool(**arguments))},
        {"role": "assistant", "content": answer},
    ]
    (file := folder / "imported.json").write_text(json.dumps(messages))
    kernel.import_files(log, file, user="kim")
    file.unlink()
    script.requests.append(projections.context(chat).to("openai"))


WAYS = [loop, capture, langgraph, agents_sdk, pydantic, imported]


def played(target, folder, **options):
    """The log is opened anew for each turn."""
    script = Script(29)
    for way in WAYS * 3:
        with kernel.open(target, **options) as log:
            way(log, script, folder)
    return script


@pytest.fixture(scope="module")
def as_given(tmp_path_factory):
    path = tmp_path_factory.mktemp("as given") / "log.db"
    return path, played(path, path.parent, redact=False)


@pytest.fixture
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.received += self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received = b""
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def all_that_leaves(target, cli, collector):
    commands = [
        "tail -n 999",
        "search deploy --limit 999",
        "pending",
        "sessions",
        "runs",
        "failures",
    ]
    commands += [f"replay --full {way.__name__}" for way in WAYS]
    commands += ["context loop --text", "explain loop --text", "explain capture --text"]
    commands += [f"{command} --json" for command in commands]
    commands += ["replay failing --errors --full", "export --to dataset"]
    commands += [
        f"{name} --to gemini" for name in ("replay loop", "context loop", "explain capture")
    ]
    commands += [f"export {w.__name__} --to {to}" for w in WAYS for to in ("fixture", "openai")]
    commands += ["export loop", "export loop --to markdown"]
    commands += [f"otlp --content --endpoint http://127.0.0.1:{collector.server_port}"]
    left = {}
    for command in commands:
        done = cli(*command.split(), "--log", target)
        assert done.code == 0 and done.out, (command, done.err)
        left[command] = done.out + done.err
    with kernel.open(target) as log:
        other = log.session("other", user="kim")
        other.user("How did we deploy?")
        said = projections.Projection(
            "said", lambda state, r: state.update({str(r.position): repr(r.event)})
        )
        shown = {
            "spans": collector.received.decode(errors="replace"),
            "recall": projections.context(other, recall=True).transcript(),
            "memory": projections.memory_tools(other).search_memory("deploy"),
            "projection": str(said.read(log)),
            "summariser": "",
        }

        def summarise(text):
            shown["summariser"] += text
            return "Deployed."

        projections.compact(log.session("imported"), over=0, summarize=summarise)
        shown["summary"] = projections.compact(log.session("pydantic"), over=0).event.text
        assert all("[REDACTED]" in text for name, text in shown.items() if name != "summary")
        return left | shown | {"report": projections.report(log)}


def leaks(script, texts):
    """The search index would keep a secret in lower case, and perhaps without its ending."""
    starts = [secret[:16].lower() for secret in script.secrets]
    return [name for name, text in texts.items() if any(s in text.lower() for s in starts)]


def contents(files):
    return {file.name: file.read_bytes().decode("latin-1") for file in files if file.is_file()}


def test_sealed_secrets_reach_their_session_and_nothing_else(
    target, tmp_path, as_given, cli, collector, monkeypatch
):
    script = played(target, tmp_path)
    assert (script.requests, script.given) == (as_given[1].requests, as_given[1].given)
    assert len(script.given) == 18 and set(script.given) <= set(script.secrets)
    assert leaks(script, all_that_leaves(target, cli, collector)) == []
    with kernel.open(target) as log:
        log.backup(tmp_path / "backup.db")
        kernel.export_log(log, tmp_path / "log.jsonl")
        whole, digest = list(log.read()), log.verify().digest
    assert leaks(script, contents(tmp_path.rglob("*"))) == []
    with kernel.open(":memory:") as restored:
        kernel.import_files(restored, tmp_path / "log.jsonl")
        assert [record.event for record in restored.read()] == [record.event for record in whole]

    monkeypatch.setenv("KERNEL_KEY", "another machine's key")
    with kernel.open(target) as log, warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        masked = list(log.read())
        assert log.verify(against=digest).ok
        assert all(projections.history(log.session(way.__name__)).transcript() for way in WAYS)
    assert ["KERNEL_KEY" in str(each.message) for each in heard] == [True]
    assert [type(record.event) for record in masked] == [type(record.event) for record in whole]
    assert leaks(script, {"records": repr(masked)}) == []


def test_a_log_that_holds_secrets_as_given_lets_none_out(as_given, cli, collector):
    path, script = as_given
    assert leaks(script, all_that_leaves(path, cli, collector)) == []
    assert leaks(script, contents(path.parent.iterdir())) == ["log.db"]
