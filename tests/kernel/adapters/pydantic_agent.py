"""A Pydantic AI agent whose model reads from a script."""

import asyncio
import json

from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.usage import RequestUsage

from kernel.adapters.pydantic_ai import KernelCapability


def agent(script, tools=(), **options):
    """Lines are as in `agents_agent.step`, or responses. `.asked` has what the model was sent."""
    script, asked = list(script), []

    def respond(messages, info):
        asked.append(list(messages))
        line = script.pop(0)
        line = line(messages) if callable(line) else line
        if isinstance(line, Exception):
            raise line
        if isinstance(line, ModelResponse):
            return line
        if isinstance(line, str):
            parts = [TextPart(line)]
        else:
            parts = [ToolCallPart(name, arguments, id) for id, name, arguments in line]
        return ModelResponse(parts, usage=RequestUsage(input_tokens=10, output_tokens=5))

    async def stream(messages, info):
        response = respond(messages, info)
        if response.text:
            yield response.text
        for at, call in enumerate(response.tool_calls):
            arguments = json.dumps(call.args)
            yield {at: DeltaToolCall(call.tool_name, arguments, tool_call_id=call.tool_call_id)}

    model = FunctionModel(respond, stream_function=stream, model_name="scripted")
    made = Agent(model, tools=tools, **options)
    made.asked = asked
    return made


def say(agent, chat, prompt, *, stream=False, context=None, uncertain="raise", **options):
    options["capabilities"] = [KernelCapability(chat, context=context, uncertain=uncertain)]

    async def run():
        if not stream:
            return await agent.run(prompt, **options)
        async with agent.run_stream(prompt, **options) as result:
            await result.get_output()
        return result

    return asyncio.run(run())
