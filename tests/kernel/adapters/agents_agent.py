"""An OpenAI Agents SDK agent whose model reads from a script."""

import asyncio

from agents import Agent, FunctionTool, RunConfig, Runner, Usage, function_tool
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from kernel.adapters.openai_agents import KernelHooks, KernelSession


def step(line):
    """A text, a list of (call id, tool, arguments), an exception, or a function of the input."""
    if isinstance(line, Exception):
        return ModelStep.raise_error(line)
    if isinstance(line, ModelStep):
        return line
    if callable(line):
        return ModelStep.respond(lambda call: step(line(call.input)))
    if isinstance(line, str):
        output = [assistant_message(line)]
    else:
        output = [function_call(name, arguments, call_id=id) for id, name, arguments in line]
    return ModelStep(output, Usage(requests=1, input_tokens=10, output_tokens=5, total_tokens=15))


def agent(script, tools=(), name="agent", **options):
    model = ScriptedModel(map(step, script))
    model.model = "scripted"
    tools = [tool if isinstance(tool, FunctionTool) else function_tool(tool) for tool in tools]
    return Agent(name, model=model, tools=tools, **options)


def say(agent, chat, input, *, stream=False, context=None, hooks=True, **options):
    """One run, through a new session object as after a restart."""
    session = KernelSession(chat) if hasattr(chat, "log") else chat
    config = RunConfig(
        tracing_disabled=True, call_model_input_filter=context and session.model_input(context)
    )

    async def run(hooks):
        if not stream:
            return await Runner.run(agent, input, session=session, hooks=hooks, run_config=config)
        result = Runner.run_streamed(agent, input, session=session, hooks=hooks, run_config=config)
        async for _ in result.stream_events():
            pass
        return result

    async def hooked():
        async with KernelHooks(session, **options) as made:
            return await run(made)

    return asyncio.run(hooked() if hooks else run(None))


def items(chat, limit=None):
    return asyncio.run(KernelSession(chat).get_items(limit))
