"""The same generated scripts on LangGraph's own saver, and on ours with the middleware."""

import random
from collections import Counter

import pytest
from langchain.agents import create_agent
from langchain.agents import middleware as m
from langchain.agents.structured_output import ToolStrategy
from langchain_core.callbacks import get_usage_metadata_callback
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic import BaseModel

import kernel
import projections
from kernel.adapters.langgraph import KernelSaver
from tests.kernel.adapters.langgraph_agent import FORMS, Scripted, thread

TURNS = 6
TOOLS = ["stock", "refund", "flaky", "broken"]
DECISIONS = [
    {"type": "approve"},
    {"type": "reject", "message": "No"},
    {"type": "edit", "edited_action": {"name": "refund", "args": {"n": -1}}},
]


class Answer(BaseModel):
    n: int


def script(rng):
    """For each turn: rounds of calls, then a text, a structured answer, a handoff or an error."""
    numbers = iter(range(999))

    def calls(*names):
        return [(f"c{(n := next(numbers))}", name, {"n": n}) for name in names]

    for _ in range(TURNS):
        names = [*TOOLS, "missing"]
        rounds = [calls(*rng.sample(names, rng.randint(1, 2))) for _ in range(rng.randint(0, 2))]
        rounds += [calls("consult")] * (rng.random() < 0.3)
        ends = ["Done", "A secret", calls("Answer"), calls("handoff"), calls("crash"), OSError()]
        yield [*rounds, rng.choice(ends)]


def play(seed, saver, ours):
    """Gives each request, each tool that ran, how each turn ended, and the input tokens."""
    rng, ran, ended = random.Random(seed), Counter(), []
    model, experts = Scripted(script=[]), Scripted(script=["Advice"] * TURNS)
    expert = create_agent(experts, middleware=ours, system_prompt="Advise.")

    def make(name):
        def run(n: int):
            ran[name, n] += 1
            if name in ("broken", "crash") or (name == "flaky" and ran[name, n] == 1):
                raise ValueError(name)
            if name == "consult":
                return expert.invoke({"messages": [f"About {n}"]})["messages"][-1].text
            return f"{name} {n} for a@example.com"

        return tool(name, description=name, return_direct=name == "handoff")(run)

    @m.after_model
    def guardrail(state, runtime):
        last = state["messages"][-1]
        return {"messages": [AIMessage("Blocked", id=last.id)]} if "secret" in last.text else None

    summariser = GenericFakeChatModel(messages=iter(f"Summary {n}" for n in range(99)))
    optional = [
        m.SummarizationMiddleware(summariser, trigger=("messages", 8), keep=("messages", 3)),
        m.PIIMiddleware("email", apply_to_tool_results=True),
        m.ContextEditingMiddleware(edits=[m.ClearToolUsesEdit(trigger=50, keep=1)]),
        m.HumanInTheLoopMiddleware(
            {"refund": True}, interrupt_mode=rng.choice(["batched", "per_call"])
        ),
        guardrail,
    ]
    retry = m.ToolRetryMiddleware(max_retries=1, initial_delay=0, tools=["flaky", "broken"])
    agent = create_agent(
        model,
        [make(name) for name in [*TOOLS, "crash", "consult", "handoff"]],
        middleware=[*ours, retry, *(one for one in optional if rng.random() < 0.7)],
        system_prompt="Help.",
        response_format=ToolStrategy(Answer),
        checkpointer=saver,
    )
    run = FORMS[seed % len(FORMS)]
    with get_usage_metadata_callback() as used:
        for number, lines in enumerate(script(random.Random(seed))):
            model.script[:] = lines
            try:
                run(agent, {"messages": [f"Turn {number} from b@example.com"]})
                while asked := agent.get_state(thread()).interrupts:
                    decision = rng.choice(DECISIONS)
                    in_one = "action_requests" in asked[0].value
                    run(agent, Command(resume={"decisions": [decision]} if in_one else decision))
                ended.append("completed")
            except (OSError, ValueError):
                ended.append("failed")
    requests = [
        [message.model_dump(exclude={"id"}) for message in request]
        for request in [*model.asked, *experts.asked]
    ]
    return requests, ran, ended, used.usage_metadata["scripted"]["input_tokens"]


@pytest.mark.parametrize("seed", range(4))
def test_the_model_is_sent_the_same_and_the_reports_match(seed):
    expected = *_, ran, ended, tokens = play(seed, InMemorySaver(), [])
    with kernel.open(":memory:") as log:
        saver = KernelSaver(log)
        assert play(seed, saver, [saver.middleware()]) == expected
        runs = sorted(projections.runs(log, limit=None), key=lambda run: run.run)
        assert [run.status for run in runs if run.session == "chat"] == ended
        assert len(runs) == TURNS + sum(name == "consult" for name, _ in ran)
        assert not any(run.undone for run in runs)
        assert (
            projections.usage(log).input == projections.usage(log.session("chat")).input == tokens
        )
