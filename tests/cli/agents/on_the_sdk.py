import json
import os

import openai
import shop

client = openai.OpenAI()
messages = [{"role": "system", "content": shop.PROMPT + os.environ.get("CLOCK", "")}]
for question in shop.QUESTIONS:
    messages.append({"role": "user", "content": question})
    while True:
        reply = client.chat.completions.create(model="m", messages=messages).choices[0].message
        messages.append(reply.model_dump(exclude_none=True))
        if not reply.tool_calls:
            break
        for call in reply.tool_calls:
            result = getattr(shop, call.function.name)(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    print(reply.content)
