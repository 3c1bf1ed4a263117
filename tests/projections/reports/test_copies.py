"""A response counts once by whatever routes it comes, and two responses never count as one."""

import asyncio
import json
import random
from collections import Counter
from datetime import timedelta

import httpx2
import openai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph

import kernel
import projections
from kernel import Reply, Usage, UserTurn
from kernel.adapters.langgraph import KernelSaver
from kernel.events import Import, Wire
from tests.projections.reports.stories import day, used

LONG = "chatcmpl-B9MHDbslfkBeAs8l4bebGdFO"


class Server:
    """Answers anything, and keeps its own totals. With `id`, every response is the same."""

    def __init__(self, chance, **fixed):
        self.chance, self.fixed, self.totals = chance, fixed, Counter()

    def respond(self):
        chance = self.chance
        id = f"chatcmpl-{chance.getrandbits(96):024x}"
        input, output = (chance.choice([100, 200]), 10) if not self.fixed else (7, 3)
        self.totals.update(input=input, output=output)
        usage = {"prompt_tokens": input, "completion_tokens": output}
        choice = {"message": {"role": "assistant", "content": "Ok."}, "finish_reason": "stop"}
        head = {"id": id, "object": "chat.completion", "model": "gpt-4o", **self.fixed}
        return {**head, "choices": [{"index": 0, **choice}], "usage": usage}

    def ask(self, question):
        transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=self.respond()))
        client = openai.OpenAI(api_key="none", http_client=httpx2.Client(transport=transport))
        messages = [{"role": "user", "content": question}]
        return client.chat.completions.create(model="gpt-4o", messages=messages).to_dict()


def write(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def claude_file(folder, session, responses):
    lines = []
    for number, response in responses:
        counts = response["usage"]
        usage = {"input_tokens": counts["prompt_tokens"]}
        usage["output_tokens"] = counts["completion_tokens"]
        said = {"role": "assistant", "id": response["id"], "model": "gpt-4o", "usage": usage}
        for message in {"role": "user", "content": f"Q{number}"}, {**said, "content": "Ok."}:
            links = {"uuid": f"{message['role']}{number}", "parentUuid": None}
            links["parentUuid"] = lines[-1]["uuid"] if lines else None
            stamp = (day(1) + timedelta(minutes=number)).isoformat()
            head = {"type": message["role"], "sessionId": session, "timestamp": stamp}
            lines.append({**head, **links, "message": message})
    return write(folder / f"{session}.jsonl", lines)


def codex_lines(thread, sizes, at, pause=0, ancestors=()):
    lines, total = [("session_meta", {"id": id}) for id in (thread, *ancestors)], 0
    for size in sizes:
        total += size
        counts = {"input_tokens": size, "output_tokens": 10}
        info = {"total_token_usage": {"input_tokens": total}, "last_token_usage": counts}
        lines += [
            ("turn_context", {"model": "gpt-5"}),
            ("event_msg", {"type": "user_message", "message": "Go."}),
            ("response_item", said("user", "input_text", "Go.")),
            ("response_item", said("assistant", "output_text", "Ok.")),
            ("event_msg", {"type": "token_count", "info": info}),
        ]
    return [
        {"timestamp": (at + timedelta(seconds=n * pause)).isoformat(), "type": kind, "payload": its}
        for n, (kind, its) in enumerate(lines)
    ]


def said(role, kind, text):
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}


def as_message(response, **more):
    counts = response["usage"]
    usage = {"input_tokens": counts["prompt_tokens"], "output_tokens": counts["completion_tokens"]}
    usage["total_tokens"] = sum(usage.values())
    about = {"model_name": "gpt-4o", "id": response["id"]}
    return AIMessage("Ok.", usage_metadata=usage, response_metadata=about, **more)


def graph_says(log, thread, *messages):
    graph = StateGraph(MessagesState).add_node("say", lambda _: {"messages": list(messages)})
    agent = graph.add_edge(START, "say").compile(KernelSaver(log))
    agent.invoke({"messages": [f"For {thread}."]}, {"configurable": {"thread_id": thread}})


def totals(log):
    found = projections.usage(log)
    return {"input": found.input, "output": found.output}


@pytest.mark.parametrize("seed", range(3))
def test_totals_are_the_servers_own_by_any_routes_in_any_order(log, tmp_path, seed):
    chance = random.Random(seed)
    server, deliveries = Server(chance), []
    mocks = [Server(chance, id=id) for id in (LONG, "chatcmpl-1", None)]
    with log.session("captured").capture():
        responses = [(number, server.ask(f"Q{number}")) for number in range(2)]
    responses += [(number, server.respond()) for number in range(2, 6)]

    def record(name, number, response):
        log.session(name).user(f"Q{number}")
        log.session(name).record(response)

    def fork(name):
        record(name, *responses[0])
        record(log.session(name).fork().id, 9, server.respond())

    for copy in range(3):
        some = sorted(chance.sample(responses, 3), key=lambda one: one[0]) if copy else responses
        file = claude_file(tmp_path, f"claude-{copy}", some)
        deliveries += [(kernel.import_files, log, file)] * 2
        deliveries.append((graph_says, log, f"graph-{copy}", as_message(some[-1][1])))
        deliveries.append((record, f"recorded-{copy}", *chance.choice(responses)))
        deliveries.append((fork, f"forked-{copy}"))
        for n, mock in enumerate(mocks):
            deliveries += [(record, f"mock-{n}-{copy}", 0, mock.respond()) for _ in range(2)]
    for thread, sizes, ancestors in ("a", [50], ()), ("b", [50, 60], "a"), ("c", [50], ()):
        lines = codex_lines(thread, sizes, day(ord(thread) - 96), 0 if ancestors else 1, ancestors)
        deliveries.append((kernel.import_files, log, write(tmp_path / f"{thread}.jsonl", lines)))
        server.totals.update(input=sizes[-1], output=10)
    chance.shuffle(deliveries)
    for deliver, *arguments in deliveries:
        deliver(*arguments)
        if chance.random() < 0.2:
            projections.refresh(log)
    expected = sum((mock.totals for mock in mocks), server.totals)
    assert totals(log) == expected
    rows = projections.usage(log, by="session").rows
    projections.refresh(log, rebuild=True)
    assert projections.usage(log, by="session").rows == rows
    for name in chance.sample(["captured", "claude-0", "claude-1", "graph-0", "a", "b"], 3):
        log.erase(session=name)
    assert totals(log) == expected


@pytest.mark.parametrize("id", [LONG, "chatcmpl-1", None])
def test_a_server_that_always_gives_the_same_response_is_paid_each_time(log, id):
    server = Server(random.Random(0), id=id)
    for name in "ab":
        with log.session(f"captured-{name}").capture():
            server.ask("Hello.")
    assert totals(log) == server.totals
    other = Server(random.Random(0), id=id and f"{id}x")
    for name in "ab":
        log.session(name).user(f"I am {name}.")
        log.session(name).record(other.respond())
    assert totals(log) == server.totals + other.totals


def test_a_response_belongs_to_the_session_and_day_that_had_it_first(log):
    for name, at in ("copy", day(3)), ("original", day(1)):
        reply = Reply("Ok.", usage=Usage(9), id=LONG)
        log.session(name).append(UserTurn("Go."), reply, *used("count"), at=at)
        found = projections.usage(log)
        assert (found.replies, found.tool_calls, found.input) == (1, 1, 9)
    assert [row.session for row in projections.usage(log, by="session")] == ["original"]
    assert projections.usage(log, since=day(2)).input == 0


def test_a_reply_that_was_imported_half_written_is_still_one_response(log, tmp_path):
    def imported(session, output):
        usage = {"prompt_tokens": 100, "completion_tokens": output}
        file = claude_file(tmp_path, session, [(0, {"id": LONG, "usage": usage})])
        kernel.import_files(log, file)
        return totals(log)

    assert imported("first", 1) == {"input": 100, "output": 1}
    assert imported("resumed", 40) == imported("first", 40) == {"input": 100, "output": 40}


def test_codex_replies_that_name_no_thread_are_copies_only_if_restamped(log):
    wire = Wire("openai-responses", {"form": []})
    for name, start, took in ("parent", 1, 3), ("unrelated", 2, 3), ("fork", 3, 0):
        chat, at = log.session(name), day(start) + timedelta(seconds=took)
        chat.append(UserTurn("Go."), at=day(start))
        chat.append(Reply("Ok.", usage=Usage(50), wire=wire), Import(name, "codex"), at=at)
    assert {row.session for row in projections.usage(log, by="session")} == {"parent", "unrelated"}


def test_unrelated_codex_threads_that_say_the_same_both_count(log, tmp_path):
    for thread in "ab":
        write(tmp_path / f"{thread}.jsonl", codex_lines(thread, [50], day(1)))
        kernel.import_files(log, tmp_path / f"{thread}.jsonl")
    assert projections.usage(log).input == 100


def test_a_codex_compaction_is_counted_once_also_in_a_session_that_lacked_it(log, tmp_path):
    lines = codex_lines("a", [50, 60], day(1))
    counts = {"input_tokens": 900, "output_tokens": 5}
    record = {"type": "token_usage_record", "payload": {"response_id": "r", "usage": counts}}
    compacted = {"type": "compacted", "payload": {"compaction_response_id": "r"}}
    for between, total in ([compacted], 110), *[([record, compacted], 1010)] * 2:
        file = write(tmp_path / "a.jsonl", [*lines[:6], *between, *lines[6:]])
        kernel.import_files(log, file)
        assert [(row.session, row.input) for row in projections.usage(log, by="session")] == [
            ("a", total)
        ]


def test_langchains_summariser_counts_in_the_run_that_called_it(log):
    server = Server(random.Random(0))
    model = GenericFakeChatModel(messages=iter(lambda: as_message(server.respond()), None))
    shorten = SummarizationMiddleware(model, trigger=("messages", 3), keep=("messages", 1))
    agent = create_agent(model, middleware=[shorten], checkpointer=KernelSaver(log))
    for text in "One.", "Two.":
        agent.invoke({"messages": [text]}, {"configurable": {"thread_id": "t"}})
    assert totals(log) == server.totals
    assert [row.replies for row in projections.usage(log, by="run")] == [1, 2]


def test_a_run_configs_model_and_tier_are_the_ones_that_are_priced(log, chat):
    from agents import Agent, ModelSettings, OpenAIChatCompletionsModel, RunConfig, Runner

    from kernel.adapters.openai_agents import KernelHooks, KernelSession

    answer = httpx2.Response(200, json=Server(random.Random(0), created=1).respond())
    http = httpx2.AsyncClient(transport=httpx2.MockTransport(lambda _: answer))
    model = OpenAIChatCompletionsModel("gpt-5", openai.AsyncOpenAI(api_key="x", http_client=http))
    flex = ModelSettings(extra_args={"service_tier": "flex"})
    config = RunConfig(model=model, model_settings=flex, tracing_disabled=True)
    agent, session = Agent("clerk", model="gpt-4o-mini"), KernelSession(chat)
    with KernelHooks(session) as hooks:
        asyncio.run(Runner.run(agent, "Hi.", session=session, hooks=hooks, run_config=config))
    ((name, cost),) = [(row.model, row.cost) for row in projections.usage(log)]
    assert (name, cost) == ("gpt-5", pytest.approx((7 * 0.625 + 3 * 5) / 1e6))
