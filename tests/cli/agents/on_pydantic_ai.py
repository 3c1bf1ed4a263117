import shop
from pydantic_ai import Agent

tools = [shop.find, shop.refund, shop.notify]
agent, messages = Agent("openai-chat:m", instructions=shop.PROMPT, tools=tools), []
for question in shop.QUESTIONS:
    result = agent.run_sync(question, message_history=messages)
    messages = result.all_messages()
    print(result.output)
