"""Generated conversations on Pydantic AI's `message_history`, and on the capability."""

import asyncio
import os
import random
from dataclasses import replace
from itertools import count

import pytest
from pydantic_ai import (
    DeferredToolRequests,
    DeferredToolResults,
    ModelRetry,
    RunContext,
    Tool,
    ToolApproved,
)
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.messages import ModelRequest, SystemPromptPart, UserPromptPart

import kernel
import projections
from kernel.adapters.pydantic_ai import KernelCapability
from tests.kernel.adapters.pydantic_agent import agent


def last_turn(messages):
    turns = [at for at, m in enumerate(messages) if m.parts[-1].part_kind == "user-prompt"]
    return messages[turns[-1] :]


def summarise(kind):
    return lambda m: m if len(m) < 6 else [ModelRequest([kind(f"{len(m)} said")]), *last_turn(m)]


def shout(messages):
    def loud(part):
        return UserPromptPart(part.content.upper()) if part.part_kind == "user-prompt" else part

    return [replace(message, parts=[*map(loud, message.parts)]) for message in messages]


PROCESSORS = [None, last_turn, summarise(UserPromptPart), summarise(SystemPromptPart), shout]


async def slow():
    await asyncio.sleep(0.02)
    return {"left": 3}


async def broken():
    raise ModelRetry("Try another.")


async def pay(to: str = "Smith"):
    return f"paid {to}"


async def ask(ctx: RunContext):
    return (await agent(["Found"]).run("Look", usage=ctx.usage)).output


async def play(seed, chat):
    rng, ids, requests, history, tokens = random.Random(seed), count(), [], [], 0

    def respond(messages):
        fields = "part_kind", "content", "tool_call_id", "outcome", "args"
        parts = [[getattr(p, name, None) for name in fields] for m in messages for p in m.parts]
        requests.append((messages[-1].instructions, parts))
        if rng.random() < 0.5:
            names = rng.sample(["slow", "broken", "pay", "ask"], rng.randint(1, 3))
            return [(f"c{next(ids)}", name, {}) for name in names]
        return [(f"c{next(ids)}", "final_result", {"response": 3})] if structured else "Done"

    async def run(prompt, **options):
        nonlocal history, tokens
        options |= (
            {"capabilities": [KernelCapability(chat)]} if chat else {"message_history": history}
        )
        if rng.random() < 0.5:
            result = await helper.run(prompt, **options)
        else:
            async with helper.run_stream_events(prompt, **options) as events:
                result = [event async for event in events][-1].result
        history, tokens = result.all_messages(), tokens + result.usage.input_tokens
        return result.output

    structured, processor = rng.random() < 0.4, PROCESSORS[seed % len(PROCESSORS)]
    helper = agent(
        [respond] * 200,
        [slow, broken, ask, Tool(pay, requires_approval=True)],
        output_type=[int if structured else str, DeferredToolRequests],
        system_prompt=rng.choice([(), "Shop."]),
        instructions=rng.choice([None, "Help."]),
        capabilities=[ProcessHistory(processor)] if processor else [],
        retries=50,
    )
    for n in range(5):
        output = await run(f"Question {n}")
        while isinstance(output, DeferredToolRequests):
            words = [True, False, ToolApproved(override_args={"to": "Jones"})]
            approvals = {call.tool_call_id: rng.choice(words) for call in output.approvals}
            output = await run(None, deferred_tool_results=DeferredToolResults(approvals=approvals))
    return requests, tokens


@pytest.mark.parametrize("seed", range(int(os.environ.get("KERNEL_SEEDS", 5))))
def test_the_model_is_sent_the_same_and_the_reports_agree(seed):
    with kernel.open(":memory:") as log:
        theirs, tokens = asyncio.run(play(seed, None))
        ours, _ = asyncio.run(play(seed, log.session("chat")))
        for sent, expected in zip(ours, theirs, strict=True):
            assert sent == expected
        runs = projections.runs(log).latest
        assert [(run.status, run.undone) for run in runs] == [("completed", False)] * 5
        assert projections.usage(log).input == tokens
        replies = [r for r in log.session("chat").events() if getattr(r.event, "usage", None)]
        assert len(replies) == len(theirs)
