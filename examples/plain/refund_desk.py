"""An agent that knows nothing of the kernel, and can be killed half-way. It needs no key.

pip install openai
DIE_AT=9 kernel capture --tool refund examples/plain/refund_desk.py
kernel capture --resume --tool refund examples/plain/refund_desk.py
"""

import json
import os
import signal

import httpx2
import openai

ORDERS = ["7", "8", "9"]


def refund(order: str) -> str:
    print(f"  the bank pays back order {order}", flush=True)
    return f"Order {order} is refunded."


def scripted_model(request):
    """Stands in for the provider: it asks for each refund in turn, and then sums up."""
    done = sum(message["role"] == "tool" for message in json.loads(request.content)["messages"])
    message = {"content": f"All {done} orders are refunded."}
    for order in ORDERS[done : done + 1]:
        if order == os.environ.get("DIE_AT"):
            print("  the process is killed", flush=True)
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        function = {"name": "refund", "arguments": json.dumps({"order": order})}
        message = {
            "tool_calls": [{"id": f"call_{order}", "type": "function", "function": function}]
        }
    print(f"  the model is paid for reply {done + 1}", flush=True)
    choice = {"message": {"role": "assistant", **message}, "finish_reason": "stop"}
    return httpx2.Response(200, json={"model": "scripted", "choices": [choice]})


client = openai.OpenAI(
    api_key="none", http_client=httpx2.Client(transport=httpx2.MockTransport(scripted_model))
)
schema = {"type": "object", "properties": {"order": {"type": "string"}}}
tools = [{"type": "function", "function": {"name": "refund", "parameters": schema}}]
messages = [{"role": "user", "content": f"Refund orders {', '.join(ORDERS)}."}]
while True:
    response = client.chat.completions.create(model="scripted", messages=messages, tools=tools)
    messages.append(reply := response.choices[0].message)
    if not reply.tool_calls:
        break
    for call in reply.tool_calls:
        result = refund(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
print(reply.content)
