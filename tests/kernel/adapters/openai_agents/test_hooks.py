import asyncio
from contextlib import nullcontext
from functools import partial

import pytest
from agents import (
    AgentHooks,
    ApplyPatchTool,
    Computer,
    ComputerTool,
    CustomTool,
    FunctionTool,
    GuardrailFunctionOutput,
    InputGuardrail,
    InputGuardrailTripwireTriggered,
    LocalShellTool,
    OutputGuardrail,
    OutputGuardrailTripwireTriggered,
    RunConfig,
    RunHooks,
    Runner,
    RunState,
    ShellTool,
    SQLiteSession,
    ToolGuardrailFunctionOutput,
    ToolOutputGuardrail,
    ToolOutputGuardrailTripwireTriggered,
    UserError,
    function_tool,
    handoff,
)
from agents.testing import assistant_message
from openai.types.responses import (
    ResponseCustomToolCall,
    ResponseFunctionShellToolCall,
    ResponseOutputItem,
)
from pydantic import BaseModel, TypeAdapter

import kernel
import projections
from kernel.adapters.openai_agents import KernelHooks, KernelSession
from tests.kernel.adapters.agents_agent import agent, items, say
from tests.kernel.adapters.recorded import events, long_past, status

STOCK = [("c1", "stock", {"part": 7})]
streaming = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def chat():
    with kernel.open(":memory:") as log:
        yield log.session("chat")


def stock(part: int):
    if part < 0:
        raise ValueError("no such part")
    return {"left": part}


def verdict(trips):
    return lambda *_: GuardrailFunctionOutput(None, trips)


def both(chat, story, stream):
    """Play `story(say)` on the SDK's session and on ours with hooks: the items must agree."""
    theirs = SQLiteSession("chat")
    story(lambda agent, input: say(agent, theirs, input, stream=stream, hooks=False))
    story(lambda agent, input: say(agent, chat, input, stream=stream))
    assert items(chat) == asyncio.run(theirs.get_items())
    theirs.close()


@streaming
@pytest.mark.parametrize("handler", [{}, {"failure_error_function": lambda *_: "Sorry"}])
def test_the_log_has_the_real_error_and_the_sdk_its_own_items(chat, stream, handler):
    def story(say):
        script = [STOCK, [("c2", "stock", {"part": -1})], "Done", "Done"]
        helper = agent(script, [function_tool(stock, **handler)], instructions="Help.")
        say(helper, "How many?")
        say(helper, "How many?")

    both(chat, story, stream)
    good, bad = events(chat, kernel.ToolResult)
    assert (bad.error, bad.error_type) == ("ValueError: no such part", "ValueError")
    assert "raise ValueError" in bad.traceback and good.duration > 0
    assert len(events(chat, kernel.ToolStarted)) == 2
    replies = events(chat, kernel.Reply)
    assert [(r.model, r.usage) for r in replies] == [("scripted", kernel.Usage(10, 5))] * 4
    assert [event.text for event in events(chat, kernel.Instructions)] == ["Help."]


@streaming
def test_parallel_calls_and_a_handoff_are_recorded_once(chat, stream):
    billing = agent(["Paid"], name="billing", instructions="Bill.")
    calls = [(f"c{n}", "stock", {"part": n}) for n in range(4)]
    front = agent([calls, [("h", "transfer_to_billing", {})]], [stock], handoffs=[billing])
    say(front, chat, "Go", stream=stream)
    ids = ["c0", "c1", "c2", "c3", "h"]
    assert [call.id for call in events(chat, kernel.ToolCall)] == ids
    assert sorted(result.id for result in events(chat, kernel.ToolResult)) == ids
    assert [e.data for e in events(chat, kernel.events.State)] == [
        {"from": "agent", "to": "billing"}
    ]
    assert len(events(chat, kernel.Reply)) == 3 and status(chat) == "completed"
    assert not any(result.failed for result in events(chat, kernel.ToolResult))


@streaming
@pytest.mark.parametrize("approve", [True, False])
@pytest.mark.parametrize("guardrails", [[], [OutputGuardrail(verdict(False))]])
def test_an_approval_pause_is_no_crash(chat, stream, approve, guardrails):
    def story(say):
        tools = [function_tool(stock, needs_approval=True)]
        helper = agent([STOCK, "Done"], tools, output_guardrails=guardrails)
        saved = say(helper, "Go").to_state().to_json()
        assert not any(call.uncertain for call in chat.pending())
        state = asyncio.run(RunState.from_json(helper, saved))
        (state.approve if approve else state.reject)(state.get_interruptions()[0])
        say(helper, state)

    both(chat, story, stream)
    assert len(events(chat, kernel.ToolStarted)) == approve
    assert [reply.usage.input for reply in events(chat, kernel.Reply)] == [10, 10]
    assert status(chat) == "completed"


def test_a_saved_state_that_is_resumed_twice_runs_its_tool_once(chat):
    ran = []

    @function_tool(needs_approval=True)
    def stock(part: int):
        ran.append(part)
        return "12"

    helper = agent([STOCK, RuntimeError("down"), "Done"], [stock])
    saved = say(helper, chat, "Go").to_state().to_json()

    def resume():
        state = asyncio.run(RunState.from_json(helper, saved))
        state.approve(state.get_interruptions()[0])
        return say(helper, chat, state)

    with pytest.raises(RuntimeError):
        resume()
    assert resume().final_output == "Done"
    assert ran == [7] and helper.model.last_call.input[-1]["output"] == "12"
    assert len(events(chat, kernel.ToolResult)) == 1


@pytest.mark.parametrize("since", ["undo", "clear", "erase", "the same id"])
def test_a_saved_state_runs_nothing_again_whatever_came_since(chat, since):
    ran = []

    @function_tool(needs_approval=True)
    def stock(part: int):
        ran.append(part)

    helper = agent([STOCK, "Done", [("c1", "stock", {"part": 8})], "Done"], [stock])
    saved = say(helper, chat, "Go").to_state().to_json()

    def resume():
        state = asyncio.run(RunState.from_json(helper, saved))
        state.approve(state.get_interruptions()[0])
        return say(helper, chat, state)

    (call,) = chat.pending()
    resume()
    if since == "the same id":
        say(helper, chat, "And part 8?")
        resume()
    else:
        {
            "undo": chat.undo,
            "clear": lambda: asyncio.run(KernelSession(chat).clear_session()),
            "erase": lambda: chat.log.erase(session=chat.id, seq=call.seq),
        }[since]()
        with pytest.raises(kernel.UncertainCall, match="send a new message"):
            resume()
    assert ran == [7]


@streaming
@pytest.mark.parametrize(
    "options",
    [
        {"output_guardrails": [OutputGuardrail(verdict(True))]},
        {
            "output_guardrails": [OutputGuardrail(verdict(True))],
            "tool_use_behavior": "stop_on_first_tool",
        },
        {"input_guardrails": [InputGuardrail(verdict(True), run_in_parallel=False)]},
    ],
)
def test_what_a_guardrail_refuses_stays_out_of_the_history(chat, stream, options):
    def story(say):
        with pytest.raises((InputGuardrailTripwireTriggered, OutputGuardrailTripwireTriggered)):
            say(agent([STOCK, "Forbidden"], [stock], **options), "Go")

    both(chat, story, stream)
    assert "Forbidden" not in str(list(chat.events()))
    assert "Guardrail" in events(chat, kernel.Failure)[0].error_type and status(chat) == "failed"


@streaming
def test_a_model_error_fails_the_run_and_the_same_input_continues_it(chat, stream):
    helper = agent([STOCK, RuntimeError("down"), [("c2", *STOCK[0][1:])], "Done"], [stock])
    with pytest.raises(RuntimeError):
        say(helper, chat, "Go", stream=stream)
    assert [failure.error for failure in events(chat, kernel.Failure)] == ["RuntimeError: down"]
    say(helper, chat, "Go", stream=stream)
    assert len(events(chat, kernel.UserTurn)) == 1 and status(chat) == "completed"
    assert [call.input for call in helper.model.calls[2:]] == [items(chat)[:3], items(chat)[:-1]]


def test_an_exception_that_the_sdk_lets_through_is_the_calls_result(chat):
    tool = function_tool(stock, failure_error_function=None)
    with pytest.raises(UserError):
        say(agent([[("c1", "stock", {"part": -1})]], [tool]), chat, "Go")
    assert events(chat, kernel.ToolResult)[0].error == "ValueError: no such part"
    assert chat.pending() == [] and status(chat) == "failed"


def test_a_run_that_ends_with_a_tools_output_is_complete_even_without_with(chat):
    session = KernelSession(chat)
    options = {"hooks": KernelHooks(session), "run_config": RunConfig(tracing_disabled=True)}
    script = [STOCK, [("c2", "stock", {"part": 7})]]
    helper = agent(script, [stock], tool_use_behavior="stop_on_first_tool")
    for _ in script:
        asyncio.run(Runner.run(helper, "Go", session=session, **options))
        assert status(chat) == "completed"
    assert len(events(chat, kernel.UserTurn)) == 2 and len(items(chat)) == 6


@streaming
@pytest.mark.parametrize("hooks", [True, False])
def test_a_budget_bounds_what_is_sent_and_explain_rebuilds_it(chat, stream, hooks):
    long_past(chat)
    helper = agent([STOCK, "Done"], [stock], instructions="Help.")
    context = partial(projections.context, budget=1500)
    say(helper, chat, "Go", stream=stream, hooks=hooks, context=context)
    sent = helper.model.last_call
    assert len(sent.input) < 30 and sent.input[-1]["type"] == "function_call_output"
    assert helper.model.first_call.input[-1] == {"role": "user", "content": "Go"}
    assert len(events(chat, kernel.UserTurn)) == 61
    explained = projections.explain(chat, list(chat.events())[-1].seq)
    assert explained.tokens <= 1500
    assert explained.to("openai-responses") == {"input": sent.input, "instructions": "Help."}


def test_a_log_that_redacts_records_nothing_twice():
    chat, secret = kernel.open(":memory:", redact=True).session("chat"), "sk-" + "aB3x" * 10
    seen = []

    def echo(text: str):
        seen.append(text)
        return text

    say(agent([[("c1", "echo", {"text": secret})], f"It is {secret}"], [echo]), chat, secret)
    assert seen == [secret] and secret not in str(list(chat.events()))
    assert len(items(chat)) == 4 and not events(chat, kernel.events.Retraction)


@streaming
def test_an_agent_as_a_tool_can_pause_for_an_approval(chat, stream):
    def story(say):
        clerk = agent([STOCK, "12"], [function_tool(stock, needs_approval=True)], name="clerk")
        front = agent([[("a", "ask", {"input": "?"})], "Done"], [clerk.as_tool("ask", "Ask.")])
        state = say(front, "Go").to_state()
        assert not any(call.uncertain for call in chat.pending())
        state.approve(state.get_interruptions()[0])
        say(front, state)

    both(chat, story, stream)
    assert [result.text for result in events(chat, kernel.ToolResult)] == ["12"]


def test_a_paused_agent_with_hooks_of_its_own_runs_an_approved_tool_once(chat):
    ran = []

    @function_tool(needs_approval=True)
    def stock(part: int):
        ran.append(part)

    def front(script, clerks_script):
        own, clerk = KernelSession(chat.log.session("clerk")), agent(clerks_script, [stock])
        return agent(script, [clerk.as_tool("ask", "Ask.", session=own, hooks=KernelHooks(own))])

    saved = say(front([[("a", "ask", {"input": "?"})]], [STOCK]), chat, "Go").to_state().to_json()
    for _ in range(2):
        state = asyncio.run(RunState.from_json(helper := front(["Done"], ["12"]), saved))
        state.approve(state.get_interruptions()[0])
        assert say(helper, chat, state).final_output == "Done"
    assert ran == [7]


def test_other_kinds_of_tool_are_claimed_before_they_run(chat):
    claimed = []

    async def run(*_):
        claimed.append([call.started for call in chat.pending()])
        return "ok"

    by_hand = FunctionTool("stock", "", {"type": "object", "properties": {}}, run)
    custom = ResponseCustomToolCall(type="custom_tool_call", call_id="u", name="poem", input="x")
    shell = ResponseFunctionShellToolCall(
        type="shell_call", id="sh", call_id="s", status="completed", action={"commands": ["ls"]}
    )

    def story(say):
        helper = agent([STOCK], [by_hand])
        helper.tools += [CustomTool("poem", "", run), ShellTool(executor=run)]
        helper.model.extend([[custom], [shell], [assistant_message("Done")]])
        say(helper, "Go")

    both(chat, story, stream=False)
    assert claimed[3:] == [[True]] * 3 and status(chat) == "completed"


def test_a_timeout_is_recorded_as_one(chat):
    @function_tool(timeout=0.01)
    async def stock(part: int):
        await asyncio.Event().wait()

    say(agent([STOCK, "Sorry"], [stock]), chat, "Go")
    (result,) = events(chat, kernel.ToolResult)
    assert result.error.startswith("TimeoutError") and result.error_type == "UncertainCall"


@streaming
@pytest.mark.parametrize("limit", [None, 1, 2])
def test_the_same_turn_after_a_completed_run_is_a_new_run(chat, stream, limit):
    helper = agent(["Ok"] * 3)
    session = KernelSession(chat, session_settings={"limit": limit})
    for _ in range(3):
        say(helper, session, "Yes", stream=stream)
    assert [item["role"] for item in items(chat)] == ["user", "assistant"] * 3
    assert len(helper.model.last_call.input) == (limit or 4) + 1


def shell_call(id, command="pay"):
    return ResponseFunctionShellToolCall(
        type="shell_call", id=id, call_id=id, status="completed", action={"commands": [command]}
    )


def with_shell(executor, *steps, **options):
    helper = agent([])
    helper.tools += [ShellTool(executor=executor, **options)]
    helper.model.extend([*steps, [assistant_message("Done")]])
    return helper


def test_each_shell_call_is_running_only_in_its_turn(chat):
    seen = []

    def run(_):
        seen.append([(call.running, call.uncertain) for call in chat.pending()])
        return "ok"

    say(with_shell(run, [shell_call("a", "ls"), shell_call("b", "pwd")]), chat, "Go", hooks=False)
    assert seen == [[(True, False), (False, False)], [(True, False)] * 2]
    assert chat.pending() == []


def test_a_regenerated_shell_call_gets_its_first_output(chat):
    ran = []

    def run(_):
        ran.append(1)
        return "paid 7"

    say(with_shell(run, [shell_call("a")]), chat, "Go")
    while items(chat):
        asyncio.run(KernelSession(chat).pop_item())
    say(helper := with_shell(run, [shell_call("b")]), chat, "Go")
    assert ran == [1] and "paid 7" in str(helper.model.last_call.input[-1])
    assert [item.get("type") for item in items(chat)].count("shell_call_output") == 1


@streaming
@pytest.mark.parametrize("kind", ["function", "as_tool", "shell"])
def test_an_approval_sent_twice_to_a_bare_session_runs_once(chat, kind, stream):
    ran = []

    def stock(part: int):
        ran.append(part)
        return "12"

    def build(first):
        tool = function_tool(stock, needs_approval=True)
        if kind == "shell":
            steps = [[shell_call("s")]] * first
            return with_shell(lambda _: stock(7), *steps, needs_approval=True)
        if kind == "function":
            return agent([STOCK if first else "Done"], [tool])
        clerk = agent([STOCK if first else "12"], [tool], name="clerk").as_tool("ask", "Ask.")
        return agent([[("a", "ask", {"input": "?"})] if first else "Done"], [clerk])

    saved = say(build(True), chat, "Go", hooks=False).to_state().to_json()
    for _ in range(2):
        state = asyncio.run(RunState.from_json(helper := build(False), saved))
        state.approve(state.get_interruptions()[0])
        assert say(helper, chat, state, hooks=False, stream=stream).final_output == "Done"
        assert "12" in str(helper.model.last_call.input[-1])
    assert ran == [7] and chat.pending() == []


def test_a_programs_own_hooks_are_called_and_may_stop_a_tool_before_its_claim(chat):
    class Veto(RunHooks):
        async def on_tool_start(self, *_):
            raise UserError("Not today")

    options = {"session": KernelSession(chat), "run_config": RunConfig(tracing_disabled=True)}
    with pytest.raises(UserError, match="Not today"):
        asyncio.run(Runner.run(agent([STOCK], [stock]), "Go", hooks=Veto(), **options))
    assert status(chat) == "failed" and not events(chat, kernel.ToolStarted)


def test_a_run_that_ends_between_a_claim_and_its_tool_leaves_no_doubt(chat):
    class Late(AgentHooks):
        async def on_tool_start(self, *_):
            while not events(chat, kernel.ToolStarted):
                await asyncio.sleep(0.005)
            raise UserError("Not today")

    with pytest.raises(UserError):
        say(agent([STOCK], [stock], hooks=Late()), chat, "Go")
    assert say(agent([[("c2", "stock", {"part": 7})], "Done"], [stock]), chat, "Go")
    assert [result.error_type for result in events(chat, kernel.ToolResult)] == ["NotRun", None]


def test_a_repeated_result_fits_an_output_schema(chat):
    class Left(BaseModel):
        left: int

    tool = function_tool(stock, output_type=Left)
    say(first := agent([STOCK, "Done"], [tool]), chat, "Go")
    chat.undo()
    say(second := agent([[("c2", "stock", {"part": 7})], "Done"], [tool]), chat, "Go")
    assert second.model.last_call.input[-1]["output"] == first.model.last_call.input[-1]["output"]
    assert len(events(chat, kernel.ToolStarted)) == 1


def test_a_call_whose_output_was_withheld_does_not_run_again(chat):
    check = [ToolOutputGuardrail(lambda _: ToolGuardrailFunctionOutput.raise_exception())]
    tool = function_tool(stock, tool_output_guardrails=check)
    with pytest.raises(ToolOutputGuardrailTripwireTriggered):
        say(agent([STOCK], [tool]), chat, "Go")
    with pytest.raises(kernel.UncertainCall):
        say(agent([[("c2", "stock", {"part": 7})]], [tool]), chat, "Go")
    assert len(events(chat, kernel.ToolStarted)) == 1


def test_a_knowing_repeat_runs_after_the_sdk_has_restated_a_step(chat):
    other = agent([[("c2", "stock", {"part": 7})], "Done"], [stock], name="other")
    same = handoff(other, input_filter=lambda data: data)
    helper = agent([[*STOCK, ("h", "transfer_to_other", {})]], [stock], handoffs=[same])
    say(helper, chat, "Go")
    assert not any(result.repeats for result in events(chat, kernel.ToolResult))
    assert len(events(chat, kernel.ToolStarted)) == 2


@pytest.mark.parametrize("kind", ["shell", "local shell", "patch", "computer"])
def test_a_built_in_call_that_is_regenerated_runs_once(chat, kind):
    ran = []

    def act(*_):
        ran.append([call.running for call in chat.pending()])
        return "ok"

    acts = dict.fromkeys([*Computer.__abstractmethods__, "delete_file"], act)
    machine = type("Machine", (Computer,), acts)()
    tool, made, fields = {
        "shell": (
            ShellTool(executor=act, name="bash"),
            "shell_call",
            {"action": {"commands": ["pay"]}},
        ),
        "local shell": (
            LocalShellTool(act),
            "local_shell_call",
            {"action": {"type": "exec", "command": ["pay"], "env": {}}},
        ),
        "patch": (
            ApplyPatchTool(machine),
            "apply_patch_call",
            {"operation": {"type": "delete_file", "path": "a"}},
        ),
        "computer": (
            ComputerTool(machine),
            "computer_call",
            {"action": {"type": "screenshot"}, "pending_safety_checks": []},
        ),
    }[kind]

    def go(id):
        call = {"type": made, "id": id, "call_id": id, "status": "completed", **fields}
        helper = agent([])
        helper.tools.append(tool)
        item = TypeAdapter(ResponseOutputItem).validate_python(call)
        helper.model.extend([[item], [assistant_message("Done")]])
        say(helper, chat, "Go")

    go("a")
    assert status(chat) == "completed"
    chat.undo()
    with nullcontext() if "shell" in kind else pytest.raises(kernel.Conflict):
        go("b")
    assert ran == [[True]]
