"""What the SDK blocks, filters, encrypts or compacts, and what its sub-agents spend."""

import asyncio
import importlib
from functools import partial
from types import SimpleNamespace

import agents
import pytest
from agents import GuardrailFunctionOutput, OutputGuardrail, RunConfig, Runner, RunState
from agents.extensions.handoff_filters import remove_all_tools
from agents.extensions.memory.encrypt_session import EncryptedSession
from agents.memory import OpenAIResponsesCompactionSession
from agents.testing import ModelStep, assistant_message, function_call
from openai.types.responses import ResponseReasoningItem

import kernel
import projections
from kernel.adapters.openai_agents import KernelHooks, KernelSession
from tests.kernel.adapters.agents_agent import agent, items, say
from tests.kernel.adapters.recorded import events, status

streaming = pytest.mark.parametrize("stream", [False, True])
BLOCKS = {
    "output_guardrails": [OutputGuardrail(lambda *_: GuardrailFunctionOutput(None, True))],
    "tool_use_behavior": "stop_on_first_tool",
}
THOUGHT = ResponseReasoningItem(id="r", type="reasoning", summary=[])
CALL = function_call("salary", {}, call_id="s")


@pytest.fixture
def chat():
    with kernel.open(":memory:") as log:
        yield log.session("chat", user="u")


def salary():
    return "HIDDEN 900"


def through(wrapper, session, helper, text, stream, hooks=True, **config):
    async def run():
        options = {"session": wrapper, "run_config": RunConfig(tracing_disabled=True, **config)}
        options["hooks"] = KernelHooks(session) if hooks else None
        if not stream:
            return await Runner.run(helper, text, **options)
        return [_ async for _ in Runner.run_streamed(helper, text, **options).stream_events()]

    asyncio.run(run())


@streaming
@pytest.mark.parametrize("opening", [THOUGHT, assistant_message("HIDDEN words")])
def test_a_blocked_step_leaves_its_claim_and_none_of_its_words(chat, stream, opening):
    with pytest.raises(agents.OutputGuardrailTripwireTriggered):
        say(agent([ModelStep([opening, CALL])], [salary], **BLOCKS), chat, "Go", stream=stream)
    assert "HIDDEN" not in str(list(chat.events())) and chat.pending() == []
    runs = projections.runs(chat)
    assert (runs.total, runs.failed, runs.tool_calls) == (1, 1, 1)
    say(agent(["Hi"]), chat, "Go", stream=stream)
    assert projections.runs(chat).failed == 1


@streaming
def test_what_a_handoff_filters_is_never_written(chat, stream):
    handoffs = [agents.handoff(agent(["Hi"], name="b"), input_filter=remove_all_tools)]
    script = [[("s", "salary", {}), ("t", "transfer_to_b", {})]]
    say(agent(script, [salary], handoffs=handoffs), chat, "Go", stream=stream)
    assert "HIDDEN" not in str(list(chat.events())) and len(items(chat)) == 2
    assert status(chat) == "completed" and projections.failures(chat).total == 0


def test_a_state_whose_output_was_blocked_does_not_run_its_tool_again(chat):
    ran = []
    tool = agents.function_tool(
        lambda: ran.append(1) or "x", name_override="salary", needs_approval=True
    )
    helper = agent([ModelStep([THOUGHT, CALL])], [tool], **BLOCKS)
    saved = say(helper, chat, "Go").to_state().to_json()
    for _ in range(2):
        state = asyncio.run(RunState.from_json(helper, saved))
        state.approve(state.get_interruptions()[0])
        with pytest.raises(agents.OutputGuardrailTripwireTriggered):
            say(helper, chat, state)
    assert ran == [1]


def test_a_call_in_flight_when_a_guardrail_trips_stays_uncertain(chat):
    started = asyncio.Event()

    async def pay():
        started.set()
        await asyncio.Event().wait()

    async def late(*_):
        await started.wait()
        return GuardrailFunctionOutput(None, True)

    helper = agent([[("p", "pay", {})]], [pay], input_guardrails=[agents.InputGuardrail(late)])
    with pytest.raises(agents.InputGuardrailTripwireTriggered):
        say(helper, chat, "Go")
    assert [(call.name, call.uncertain) for call in chat.pending()] == [("pay", True)]
    with pytest.raises(kernel.UncertainCall):
        say(agent(["Hi"]), chat, "Again")


@streaming
def test_an_async_call_waits_for_its_own_output(chat, stream):
    call = {"type": "function_call", "call_id": "j", "name": "f", "arguments": "{}", "async": True}
    asyncio.run(KernelSession(chat).add_items([{"role": "user", "content": "Go"}, call]))
    say(helper := agent(["Soon"]), chat, "Well?", stream=stream)
    assert helper.model.last_call.input[1] == call and not events(chat, kernel.ToolResult)


@pytest.mark.parametrize("budget", [False, True])
def test_history_that_a_callback_repeats_is_stored_once(chat, budget):
    session = KernelSession(chat)
    config = {"session_input_callback": lambda old, new: old + old[:1] + new}
    if budget:
        config["call_model_input_filter"] = session.model_input(projections.context)
    for text in "abc":
        through(session, session, agent(["Ok"]), text, True, **config)
    assert [turn.text for turn in events(chat, kernel.UserTurn)] == list("abc")


@streaming
@pytest.mark.parametrize("adds", ["hooks", "budget", "nothing"])
def test_encryption_works_alone_and_is_refused_beside_what_would_leak(chat, stream, adds):
    session, helper = KernelSession(chat), agent(["HIDDEN"] * 2, instructions="Help.")
    run = partial(
        through, EncryptedSession("chat", session, "key"), session, helper, "HIDDEN", stream
    )
    if adds == "nothing":
        run(hooks=False)
        run(hooks=False)
        assert len(helper.model.last_call.input) == 3 and "HIDDEN" not in str(list(chat.events()))
        return
    budget = session.model_input(projections.context) if adds == "budget" else None
    with pytest.raises(kernel.InvalidInput, match="EncryptedSession"):
        run(hooks=adds == "hooks", call_model_input_filter=budget)
    assert list(chat.events()) == []


class Forwarding:
    """A program's own wrapper, which changes nothing."""

    def __init__(self, inner):
        self._inner = inner

    def __getattr__(self, name):
        return getattr(self._inner, name)


def encrypted(session):
    return EncryptedSession("chat", session, "key")


def paying(paid, mark=lambda tool: tool):
    def pay():
        paid.append(1)
        return "HIDDEN"

    return agent([[("p", "pay", {})], "Done"], [mark(pay)])


wrapped = pytest.mark.parametrize(
    "wrap", [encrypted, Forwarding, lambda session: Forwarding(encrypted(session))]
)


@streaming
@wrapped
def test_under_a_wrapper_only_a_repeatable_tool_runs(chat, stream, wrap):
    session, paid = KernelSession(chat), []
    with pytest.raises(kernel.InvalidInput, match="pay was not run"):
        through(wrap(session), session, paying(paid), "Go", stream, hooks=False)
    assert paid == []
    through(wrap(session), session, paying(paid, kernel.repeatable), "Go", stream, hooks=False)
    assert paid == [1] and ("HIDDEN" in str(list(chat.events()))) == (wrap is Forwarding)


@streaming
@wrapped
def test_under_a_wrapper_a_log_with_limits_calls_no_model(stream, wrap):
    with kernel.open(":memory:", limits=kernel.Limits(steps=1)) as log:
        session, helper = KernelSession(log.session("chat")), agent(["Hi"])
        with pytest.raises(kernel.InvalidInput, match="limits cannot be kept"):
            through(wrap(session), session, helper, "Go", stream, hooks=False)
        assert not helper.model.calls and list(log.read()) == []


@streaming
def test_hooks_guard_a_run_under_a_wrapper_that_hides_nothing(chat, stream):
    session, paid = KernelSession(chat), []
    through(Forwarding(session), session, paying(paid), "Go", stream)
    chat.undo()
    through(Forwarding(session), session, paying(paid), "Go", stream)
    assert paid == [1] and status(chat) == "completed"


def test_a_compaction_can_be_popped_and_goes_with_what_it_repeats(chat):
    async def compact(input, **_):
        return SimpleNamespace(output=[input[0], {"role": "user", "content": "Gist"}], usage=None)

    session = KernelSession(chat)
    client = SimpleNamespace(responses=SimpleNamespace(compact=compact))
    options = {"compaction_mode": "input", "should_trigger_compaction": lambda _: True}
    wrapper = OpenAIResponsesCompactionSession("chat", session, client=client, **options)
    through(wrapper, session, agent(["Ok"]), "HIDDEN", False)
    assert asyncio.run(session.pop_item())["content"] == "Gist" and len(items(chat)) == 1
    assert projections.history(chat).transcript() == "User: HIDDEN\nAssistant: Ok"
    chat.log.erase(session="chat", seq=1)
    assert "HIDDEN" not in str(list(chat.events())) and len(items(chat)) == 2


@streaming
@pytest.mark.parametrize("records", [False, True])
def test_agents_as_tools_are_children_whose_tokens_count_once(chat, stream, records):
    own = KernelSession(chat.log.session("own"))
    options = {"session": own, "hooks": KernelHooks(own)} if records else {}
    tools = [agent(["1"]).as_tool("a", "", **options), agent(["2"]).as_tool("b", "")]
    script = [[(name, name, {"input": "?"}) for name in "ab"], "Done"]
    result = say(agent(script, tools), chat, "Go", stream=stream)
    children = [chat.log.session(child.session) for child in events(chat, kernel.events.Child)]
    assert [projections.usage(child).input for child in children] == [10, 10]
    assert projections.usage(chat).input == projections.usage(chat.log).input == 40
    assert result.context_wrapper.usage.input_tokens == 40


def test_a_reply_has_its_settings_and_its_time(chat):
    tuned = agents.ModelSettings(temperature=0.5, extra_headers={"key": "HIDDEN"})
    say(agent([[("s", "salary", {})], "Ok"], [salary], model_settings=tuned), chat, "Go")
    (settings,) = [event.data for event in events(chat, kernel.events.Settings)]
    assert set(settings) == {"model", "temperature", "tools"}
    assert settings["tools"][0]["name"] == "salary"
    assert all(reply.duration > 0 for reply in events(chat, kernel.Reply))


def test_hooks_record_a_run_that_was_not_given_the_session(chat):
    chat.user("Go")
    with KernelHooks(KernelSession(chat)) as hooks:
        helper = agent([[("s", "salary", {})], "Ok"], [salary])
        config = RunConfig(tracing_disabled=True)
        asyncio.run(Runner.run(helper, "Go", hooks=hooks, run_config=config))
    assert len(items(chat)) == 4 and status(chat) == "completed"


def test_an_sdk_that_lacks_a_private_detail_is_refused(monkeypatch):
    monkeypatch.delattr(OpenAIResponsesCompactionSession, "_replace_underlying_session_items")
    with pytest.raises(kernel.MissingExtra, match="Install a version"):
        importlib.reload(kernel.adapters.openai_agents)
