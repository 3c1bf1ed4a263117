"""Generated conversations on the SDK's `SQLiteSession`, and on ours with the hooks."""

import asyncio
import copy
import os
import random
from contextlib import closing, nullcontext
from itertools import count
from types import SimpleNamespace

import agents
import pytest
from agents import Agent, GuardrailFunctionOutput, RunConfig, Runner, RunState, function_tool
from agents.extensions.handoff_filters import remove_all_tools
from agents.memory import OpenAIResponsesCompactionSession
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseReasoningItem

import kernel
import projections
from kernel.adapters.openai_agents import KernelHooks, KernelSession

TRIPS = (agents.InputGuardrailTripwireTriggered, agents.OutputGuardrailTripwireTriggered)


@function_tool
async def slow():
    await asyncio.sleep(0.02)
    return "slow"


@function_tool
async def secret():
    return "SECRET"


@function_tool
async def broken():
    raise ValueError("no")


@function_tool(needs_approval=True)
async def pay():
    return "paid"


async def compact(**request):
    kept = [item for item in request["input"] if item.get("role") == "user"]
    rest = {"type": "compaction", "id": "cmp", "encrypted_content": "x"}
    return SimpleNamespace(output=[*kept[-1:], rest], usage=None)


class Play:
    """The same seed makes the same choices, for as long as the two stores behave alike."""

    def __init__(self, seed, store):
        self.rng, self.ids, self.store = random.Random(seed), count(), store
        self.requests, self.outcomes, self.tokens = [], [], 0
        self.session, self.compacts = store, seed % 4 == 3
        if self.compacts:
            self.session = OpenAIResponsesCompactionSession(
                "chat",
                store,
                client=SimpleNamespace(responses=SimpleNamespace(compact=compact)),
                compaction_mode="input",
                should_trigger_compaction=lambda state: len(state["session_items"]) > 5,
            )

    def model(self, tools, rng):
        def respond(call):
            self.requests.append((call.system_instructions, copy.deepcopy(call.input)))
            n, output = next(self.ids), []
            names = rng.sample(tools, rng.randint(1, 3)) if tools and rng.random() < 0.6 else []
            if rng.random() < 0.3:
                output.append(ResponseReasoningItem(id=f"rs{n}", type="reasoning", summary=[]))
            if not names or rng.random() < 0.4:
                output.append(
                    assistant_message(rng.choice(["Hi", "Hi", "SECRET"]), item_id=f"m{n}")
                )
            for name in names:
                arguments = {"input": "Look"} if name == "ask" else {}
                output.append(function_call(name, arguments, call_id=f"{name}{n}"))
            self.tokens += 10 + n
            return ModelStep(output, agents.Usage(1, 10 + n, output_tokens=1))

        return ScriptedModel([ModelStep.respond(respond)] * 40)

    def agent(self):
        rng, trips = self.rng, self.rng.random() < 0.1
        tools = [slow, secret, broken, pay]
        tools.append(Agent("clerk", model=self.model([], rng)).as_tool("ask", "Ask."))
        names = [tool.name for tool in tools]
        other = Agent("other", "Be brief.", model=self.model(names, rng), tools=tools)
        filter = None if self.compacts else rng.choice([None, remove_all_tools])
        check_output = lambda _, __, out: GuardrailFunctionOutput(None, "SECRET" in out)  # noqa: E731
        check_input = lambda *_: GuardrailFunctionOutput(None, trips)  # noqa: E731
        return Agent(
            "front",
            instructions=rng.choice([None, "Help."]),
            model=self.model([*names, "transfer_to_other"], rng),
            tools=tools,
            handoffs=[agents.handoff(other, input_filter=filter)],
            tool_use_behavior=rng.choice(["run_llm_again", "stop_on_first_tool"]),
            input_guardrails=[agents.InputGuardrail(check_input, run_in_parallel=False)],
            output_guardrails=rng.choice([[], [agents.OutputGuardrail(check_output)]]),
        )

    async def run(self, agent, input):
        ours = isinstance(self.store, KernelSession)
        async with KernelHooks(self.store) if ours else nullcontext() as hooks:
            options = {"session": self.session, "hooks": hooks, "max_turns": 40}
            options["run_config"] = RunConfig(tracing_disabled=True)
            if self.rng.random() < 0.5:
                return await Runner.run(agent, input, **options)
            result = Runner.run_streamed(agent, input, **options)
            async for _ in result.stream_events():
                pass
            return result

    async def turn(self, text):
        agent = self.agent()
        try:
            result = await self.run(agent, text)
            while result.interruptions:
                if self.rng.random() < 0.2:
                    return "unfinished"
                state = await RunState.from_json(agent, result.to_state().to_json())
                for call in state.get_interruptions():
                    self.rng.choice([state.approve, state.reject])(call)
                result = await self.run(agent, state)
        except TRIPS:
            return "failed"
        except agents.UserError:  # The SDK cannot restore every state that it pauses in.
            return "unfinished"
        return "completed"

    async def all(self):
        self.outcomes = [await self.turn(f"Question {n}") for n in range(4)]
        return self


@pytest.mark.parametrize("seed", range(int(os.environ.get("KERNEL_SEEDS", 6))))
def test_the_model_is_sent_the_same_and_the_reports_agree(seed):
    with kernel.open(":memory:") as log, closing(agents.SQLiteSession("chat")) as sqlite:
        theirs = asyncio.run(Play(seed, sqlite).all())
        ours = asyncio.run(Play(seed, KernelSession(log.session("chat"))).all())
        for sent, expected in zip(ours.requests, theirs.requests, strict=True):
            assert sent == expected
        runs = projections.runs(log).latest[::-1]
        assert [(run.status, run.undone) for run in runs] == [(o, False) for o in theirs.outcomes]
        used = projections.usage(log)
        assert (used.input, used.replies) == (theirs.tokens, len(theirs.requests))
        assert not any(call.uncertain for call in log.session("chat").pending())
