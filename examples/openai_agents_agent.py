"""An OpenAI Agents SDK agent on the log. The model is a script, so it needs no key.

pip install ".[openai-agents]"
python examples/openai_agents_agent.py
kernel replay openai-agents
kernel failures
"""

from functools import partial

from agents import Agent, RunConfig, Runner, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call

import kernel
import projections
from kernel.adapters.openai_agents import KernelSession


@function_tool
def stock(part: str) -> int:
    """How many of a part are left."""
    return {"bolt": 12}[part]


def main():
    with kernel.open() as log:
        chat = log.session("openai-agents")
        # The SDK wants each call id of a session to be new.
        n = len(list(chat.events()))
        model = ScriptedModel(
            [
                [function_call("stock", {"part": "bolts"}, call_id=f"call_{n}_1")],
                [function_call("stock", {"part": "bolt"}, call_id=f"call_{n}_2")],
                [assistant_message("There are 12 bolts left.")],
            ]
        )
        agent = Agent("Shop", instructions="Answer from the stock.", model=model, tools=[stock])

        session = KernelSession(chat)
        budget = session.model_input(partial(projections.context, budget=8000))
        config = RunConfig(call_model_input_filter=budget, tracing_disabled=True)
        question = "How many bolts are left?"
        result = Runner.run_sync(agent, question, session=session, run_config=config)
        print(result.final_output)


if __name__ == "__main__":
    main()
