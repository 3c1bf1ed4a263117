"""A Pydantic AI agent on the log. The model is a script, so it needs no key.

pip install ".[pydantic-ai]"
python examples/pydantic_ai_agent.py
kernel replay pydantic-ai
kernel failures
"""

from functools import partial

from pydantic_ai import Agent, ModelRetry
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import kernel
import projections
from kernel.adapters.pydantic_ai import KernelCapability

SCRIPT = [
    ToolCallPart("stock", {"part": "bolts"}),
    ToolCallPart("stock", {"part": "bolt"}),
    TextPart("There are 12 bolts left."),
]


def stock(part: str) -> int:
    """How many of a part are left."""
    try:
        return {"bolt": 12}[part]
    except KeyError as error:
        raise ModelRetry("Name the part in the singular.") from error


def main():
    model = FunctionModel(lambda *_: ModelResponse([SCRIPT.pop(0)]), model_name="scripted")
    agent = Agent(model, instructions="Answer from the stock.", tools=[stock])
    with kernel.open() as log:
        budget = partial(projections.context, budget=8000)
        memory = KernelCapability(log.session("pydantic-ai"), context=budget)
        print(agent.run_sync("How many bolts are left?", capabilities=[memory]).output)


if __name__ == "__main__":
    main()
