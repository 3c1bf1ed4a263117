import asyncio

import shop
from agents import Agent, Runner, function_tool, set_tracing_disabled


async def main():
    tools = [function_tool(tool) for tool in (shop.find, shop.refund, shop.notify)]
    agent, items = Agent("desk", instructions=shop.PROMPT, model="m", tools=tools), []
    for question in shop.QUESTIONS:
        result = await Runner.run(agent, [*items, {"role": "user", "content": question}])
        items = result.to_input_list()
        print(result.final_output)


set_tracing_disabled(True)
asyncio.run(main())
