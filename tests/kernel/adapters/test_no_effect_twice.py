"""Under each framework, with no option: runs take turns, and no side effect happens twice."""

import asyncio
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
from agents import RunConfig, Runner, function_tool
from agents.mcp import MCPServer, MCPUtil
from langchain.agents import create_agent
from langchain_core.tools import StructuredTool
from mcp.types import CallToolResult, TextContent, ToolAnnotations
from mcp.types import Tool as MCPTool
from pydantic_ai import Tool

import kernel
import projections
from kernel.adapters.langgraph import KernelSaver
from kernel.adapters.openai_agents import KernelHooks, KernelSession
from kernel.adapters.pydantic_ai import KernelCapability
from tests.kernel.adapters import agents_agent, langgraph_agent, pydantic_agent
from tests.kernel.adapters.recorded import events
from tests.kernel.adapters.test_one_log import TellTheModel


class Killed(BaseException):
    pass


async def agents_sdk(chat, text, script, tools=(), **options):
    session, config = KernelSession(chat), RunConfig(tracing_disabled=True)
    hooks = KernelHooks(session, **options) if options else None
    agent = agents_agent.agent(script, tools)
    await Runner.run(agent, text, session=session, hooks=hooks, run_config=config)


async def agents_sdk_streamed(chat, text, script, tools=(), **options):
    session, config = KernelSession(chat), RunConfig(tracing_disabled=True)
    hooks = KernelHooks(session, **options) if options else None
    agent = agents_agent.agent(script, tools)
    run = Runner.run_streamed(agent, text, session=session, hooks=hooks, run_config=config)
    async for _ in run.stream_events():
        pass


async def pydantic_ai(chat, text, script, tools=(), **options):
    capabilities = [KernelCapability(chat, **options), TellTheModel()]
    await pydantic_agent.agent(script, tools).run(text, capabilities=capabilities)


async def langchain(chat, text, script, tools=(), busy="wait", **options):
    saver, model = KernelSaver(chat.log, busy=busy), langgraph_agent.Scripted(script=list(script))
    middleware = [saver.middleware(**options)] if options else []
    agent = create_agent(model, tools, middleware=middleware, checkpointer=saver)
    await agent.ainvoke({"messages": [text]}, langgraph_agent.thread(chat.id))


every = pytest.mark.parametrize("run", [agents_sdk, pydantic_ai, langchain])
streamed_too = pytest.mark.parametrize(
    "run", [agents_sdk, agents_sdk_streamed, pydantic_ai, langchain]
)


@pytest.fixture
def chat():
    with kernel.open(":memory:") as log:
        yield log.session("chat")


class Bank:
    """`refund` pays, and then does the next of `mishaps`, if any is left."""

    def __init__(self, *mishaps, mark=lambda tool: tool):
        self.keys, self.paying, self.may_end = [], asyncio.Event(), asyncio.Event()
        mishaps = list(mishaps)

        async def refund(order: str, reason: str = ""):
            """Pay an order back."""
            self.keys.append(kernel.idempotency_key())
            self.paying.set()
            if (mishap := mishaps and mishaps.pop(0)) == "slow":
                await self.may_end.wait()
            elif mishap:
                raise mishap
            return f"refund {len(self.keys)}"

        self.tools = [mark(refund)]


def asks(**more):
    return [(uuid.uuid4().hex, "refund", {"order": "A", **more})]


def results(chat):
    return [result.text for result in events(chat, kernel.ToolResult)]


def die(run, chat, bank):
    with pytest.raises(Killed):
        asyncio.run(run(chat, "Refund A", [asks(reason="late")], bank.tools))


def again(run, chat, bank, text="Refund A", times=1, **options):
    """The model asks for the refund unless it can see that it was paid."""
    line = lambda sent: "Done" if "refund 1" in str(sent) else asks(reason="late")  # noqa: E731
    asyncio.run(run(chat, text, [*[line] * times, "Done"], bank.tools, **options))


@streamed_too
def test_a_second_question_waits_for_the_first_answer(log, run):
    chat, bank, sent = log.session("chat"), Bank("slow"), []

    async def both():
        first = asyncio.create_task(run(chat, "One", [asks(), "First"], bank.tools))
        await bank.paying.wait()
        with pytest.raises(kernel.Busy):
            await run(chat, "No", ["No"], busy="reject")
        second = asyncio.create_task(run(chat, "Two", [lambda m: sent.append(m) or "Second"]))
        await asyncio.sleep(0.1)
        bank.may_end.set()
        await asyncio.gather(first, second)

    asyncio.run(both())
    assert projections.history(chat).transcript().endswith("First\nUser: Two\nAssistant: Second")
    assert "First" in str(sent)


@every
def test_a_double_click_pays_once(chat, run):
    bank = Bank("slow")

    async def both():
        first = asyncio.create_task(run(chat, "Refund A", [asks(), "Done"], bank.tools))
        await bank.paying.wait()
        second = asyncio.create_task(run(chat, "Refund A", [asks(), "Done"], bank.tools))
        await asyncio.sleep(0.2)
        bank.may_end.set()
        await asyncio.gather(first, second)

    asyncio.run(both())
    assert results(chat) == ["refund 1"] * 2 and len(bank.keys) == 1


@every
def test_a_knowing_repeat_runs(chat, run):
    bank = Bank()
    asyncio.run(run(chat, "Refund A", [asks(), asks(), "Done"], bank.tools))
    asyncio.run(run(chat, "Refund A", [asks(), "Done"], bank.tools))
    assert len(set(bank.keys)) == 3


@pytest.mark.parametrize("run", [agents_sdk, pydantic_ai])
def test_a_retry_after_a_failure_keeps_its_key(chat, run):
    bank = Bank(ValueError("down"))
    asyncio.run(run(chat, "Refund A", [asks(), asks(), "Done"], bank.tools))
    assert bank.keys == bank.keys[:1] * 2


@pytest.mark.parametrize("run", [agents_sdk, agents_sdk_streamed, pydantic_ai])
def test_an_undone_request_that_comes_again_gets_its_result(chat, run):
    bank, sent = Bank(), []
    again(run, chat, bank)
    chat.undo()
    script = [asks(reason="late"), lambda m: sent.append(m) or "Done"]
    asyncio.run(run(chat, "Refund A", script, bank.tools))
    assert len(bank.keys) == 1 and "refund 1" in str(sent)
    assert projections.history(chat).transcript().count("refund 1") == 1


@pytest.mark.parametrize(("text", "payments"), [("Refund A", 1), ("Refund my next order", 2)])
def test_after_a_clear_only_the_same_turn_is_another_try(chat, text, payments):
    again(agents_sdk, chat, bank := Bank())
    asyncio.run(KernelSession(chat).clear_session())
    again(agents_sdk, chat, bank, text)
    assert len(set(bank.keys)) == payments and results(chat)[-1] == f"refund {payments}"


@pytest.mark.parametrize("text", ["Refund A", "Well?"])
@every
def test_a_request_after_a_crash_pays_nothing_again(chat, run, text):
    die(run, chat, bank := Bank(Killed()))
    with pytest.raises(kernel.UncertainCall):
        again(run, chat, bank, text)
    with pytest.raises(kernel.UncertainCall):
        again(run, chat, bank, text, times=3, uncertain="report")
    assert len(bank.keys) == 1


@pytest.mark.parametrize("text", ["Refund A", "Well?"])
@pytest.mark.parametrize("happened", [True, False])
@every
def test_a_check_settles_a_crash_with_nobody_watching(chat, run, text, happened):
    async def find(call):
        assert call.idempotency_key == bank.keys[0]
        if not happened:
            raise kernel.NotFound("no such refund")
        return "refund 1"

    die(run, chat, bank := Bank(Killed(), mark=kernel.tool(check=find)))
    line = lambda sent: "Done" if "'refund " in str(sent) else asks(reason="late")  # noqa: E731
    asyncio.run(run(chat, text, [line, line], bank.tools))
    assert len(bank.keys) == (1 if happened else 2)
    assert len(set(bank.keys)) == 1
    assert projections.history(chat).transcript().endswith("Done")


@every
def test_identity_sees_through_other_words(chat, run):
    die(run, chat, bank := Bank(Killed(), mark=kernel.tool(identity=["order"])))
    script = [asks(reason="lost"), asks(reason="broken"), "Done"]
    with pytest.raises(kernel.UncertainCall):
        asyncio.run(run(chat, "Refund A", script, bank.tools, uncertain="report"))
    assert len(bank.keys) == 1


@pytest.mark.parametrize("run", [agents_sdk, pydantic_ai])
def test_a_repeatable_tool_runs_again_under_its_first_key(chat, run):
    die(run, chat, bank := Bank(Killed(), mark=kernel.repeatable))
    line = lambda sent: "Done" if "refund 2" in str(sent) else asks(reason="late")  # noqa: E731
    asyncio.run(run(chat, "Refund A", [line, line], bank.tools))
    assert bank.keys == bank.keys[:1] * 2 and chat.pending() == []


@every
def test_a_new_question_does_not_stop_at_a_repeatable_call(chat, run):
    die(run, chat, bank := Bank(Killed(), mark=kernel.repeatable))
    asyncio.run(run(chat, "Never mind", ["Fine"], bank.tools))
    assert projections.history(chat).transcript().endswith("Fine")


@every
def test_a_cancelled_caller_returns_while_its_tool_finishes(log, run):
    chat, bank = log.session("chat"), Bank("slow")
    line = lambda sent: "Done" if "refund 1" in str(sent) else asks()  # noqa: E731

    async def story():
        first = asyncio.create_task(run(chat, "Refund A", [asks()], bank.tools))
        await bank.paying.wait()
        first.cancel()
        await asyncio.wait([first])
        assert [call.running for call in chat.pending()] == [True]
        second = asyncio.create_task(run(chat, "Refund A", [line, line], bank.tools))
        await asyncio.sleep(0.1)
        bank.may_end.set()
        await second

    asyncio.run(story())
    assert len(bank.keys) == 1 and "refund 1" in results(chat)
    assert projections.history(chat).transcript().endswith("Done")


@pytest.mark.parametrize("run", [agents_sdk, pydantic_ai])
def test_a_tool_that_timed_out_may_have_paid(chat, run):
    limited = function_tool if run is agents_sdk else Tool
    bank = Bank("slow", mark=lambda tool: limited(tool, timeout=0.05))
    with pytest.raises(kernel.UncertainCall):
        asyncio.run(run(chat, "Refund A", [asks(), asks(), "Done"], bank.tools))
    assert len(bank.keys) == 1


@streamed_too
def test_a_run_that_fails_frees_its_session(chat, run):
    with pytest.raises(RuntimeError):
        asyncio.run(run(chat, "One", [RuntimeError("down")]))
    asyncio.run(run(chat, "Two", ["Fine"], busy="reject"))


@every
def test_a_run_inside_a_tool_does_not_wait_for_the_one_around_it(chat, run):
    async def refund(order: str):
        """Have a clerk do it."""
        await run(chat, "Please", ["Paid"])
        return "asked"

    asyncio.run(run(chat, "Refund A", [asks(), "Done"], [refund]))
    transcript = projections.history(chat).transcript()
    assert "Please" not in transcript and transcript.endswith("asked\nAssistant: Done")


@every
def test_a_sub_agents_refund_is_not_paid_again_when_its_caller_is_retried(chat, run):
    bank, failures = Bank(), [Killed()]

    @kernel.repeatable
    async def ask():
        """Have a clerk do it."""
        await run(chat.child(uuid.uuid4().hex), "Please", [asks(), "Paid"], bank.tools)
        if failures:
            raise failures.pop()
        return "clerk has paid"

    line = lambda m: "Done" if "clerk has" in str(m) else [(uuid.uuid4().hex, "ask", {})]  # noqa: E731
    with pytest.raises(Killed):
        asyncio.run(run(chat, "Refund A", [line], [ask]))
    asyncio.run(run(chat, "Refund A", [line, line], [ask]))
    assert len(bank.keys) == 1


@every
def test_no_claim_no_tool(chat, run, monkeypatch):
    bank, store = Bank(), kernel.log.journal_of(chat.log).store
    mark = store.mark

    def full(session, seq, shared=False):
        if seq > 0 and not shared:
            raise kernel.StorageError("The disk is full.")
        return mark(session, seq, shared)

    monkeypatch.setattr(store, "mark", full)
    with pytest.raises(kernel.StorageError):
        asyncio.run(run(chat, "Refund A", [asks(), "Done"], bank.tools))
    assert bank.keys == []


def test_threads_take_turns_in_a_graph(log):
    def slowly(sent):
        time.sleep(0.02)
        return f"Re: {sent[-1].text}"

    graph = langgraph_agent.agent(KernelSaver(log), [slowly] * 4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda text: langgraph_agent.say(graph, text), "abcd"))
    lines = projections.history(log.session("chat")).transcript().splitlines()
    assert [f"Assistant: Re: {line[-1]}" for line in lines[::2]] == lines[1::2] and len(lines) == 8


@pytest.mark.parametrize("read_only", [True, False])
@pytest.mark.parametrize("run", [agents_sdk, pydantic_ai, langchain])
def test_an_mcp_tool_that_only_reads_is_repeatable(chat, run, read_only):
    hints = ToolAnnotations(read_only_hint=read_only)
    listed = MCPTool(name="refund", input_schema={"type": "object"}, annotations=hints)
    bank = Bank(Killed())
    (function,) = bank.tools

    class Server(MCPServer):
        name = "bank"
        connect = cleanup = list_tools = list_prompts = get_prompt = None

        async def call_tool(self, name, arguments, **_):
            return CallToolResult(content=[TextContent(type="text", text=await function("A"))])

    if run is agents_sdk:
        bank.tools = [MCPUtil.to_function_tool(listed, Server(), False)]
    elif run is langchain:
        about = {"mcp": {"tool": {"annotations": hints.model_dump(exclude_none=True)}}}
        bank.tools = [StructuredTool.from_function(coroutine=function, metadata=about)]
    else:
        bank.tools = [Tool(function, metadata={"annotations": hints.model_dump(by_alias=True)})]
    die(run, chat, bank)
    line = lambda sent: "Done" if "refund 2" in str(sent) else asks(reason="late")  # noqa: E731
    with nullcontext() if read_only else pytest.raises(kernel.UncertainCall):
        asyncio.run(run(chat, "Refund A", [line, line], bank.tools))
    assert len(bank.keys) == 1 + read_only


@pytest.mark.parametrize("left", ["agents", "pydantic", "langgraph"])
def test_a_stream_that_its_reader_leaves_frees_its_session(chat, left):
    async def leave():
        if left == "agents":
            options = {
                "session": KernelSession(chat),
                "run_config": RunConfig(tracing_disabled=True),
            }
            run = Runner.run_streamed(agents_agent.agent(["Hi"]), "One", **options)
            async for _ in run.stream_events():
                run.cancel()
        elif left == "pydantic":
            capabilities = [KernelCapability(chat)]
            async with pydantic_agent.agent(["Hi"]).run_stream("One", capabilities=capabilities):
                pass
        else:
            graph, turn = (
                langgraph_agent.agent(KernelSaver(chat.log), ["Hi"]),
                {"messages": ["One"]},
            )
            await anext(graph.astream(turn, langgraph_agent.thread(), stream_mode="values"))

    async def story():
        await asyncio.create_task(leave())
        async with chat.run("Two"):
            chat.reply("Fine")

    asyncio.run(story())
    assert projections.history(chat).transcript().endswith("User: Two\nAssistant: Fine")
