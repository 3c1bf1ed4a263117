"""An order desk with a bug, and how a rerun turns its failure into a test. It works offline.

pip install openai
python examples/order_agent.py                      # the second question fails
kernel failures
kernel export order-desk --to fixture -o fixture.jsonl
python examples/order_agent.py fixture.jsonl        # the test fails, since the tool still does
FIXED=1 python examples/order_agent.py fixture.jsonl        # it passes

In PowerShell, set `$env:FIXED = 1` first.
"""

import json
import os
import re
import sys

import httpx2
import openai

import kernel
import projections

PROMPT = "You answer questions about orders."
ORDERS = {"7": "shipped", "12": "packed"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "find_order",
            "parameters": {"type": "object", "properties": {"order": {"type": "string"}}},
        },
    }
]


@kernel.tool
def find_order(order: str) -> str:
    if os.environ.get("FIXED"):
        order = order.removeprefix("#")
    return ORDERS[order]


def ask(question):
    messages = [
        {"role": "system", "content": PROMPT},
        {"role": "user", "content": question},
    ]
    while True:
        response = client.chat.completions.create(model="scripted", messages=messages, tools=TOOLS)
        messages.append(message := response.choices[0].message)
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            try:
                result = find_order(**json.loads(call.function.arguments))
            except KeyError as error:
                result = f"Error: no order {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def scripted_model(request):
    """Stands in for the provider: it asks for the order, then words the result."""
    last = json.loads(request.content)["messages"][-1]
    if last["role"] == "tool":
        failed = last["content"].startswith("Error")
        message = {"content": "I cannot find it." if failed else f"It is {last['content']}."}
    else:
        order = re.search(r"#?\d+", last["content"])[0]
        function = {"name": "find_order", "arguments": json.dumps({"order": order})}
        message = {"tool_calls": [{"id": "call_1", "type": "function", "function": function}]}
    choice = {"message": {"role": "assistant", **message}, "finish_reason": "stop"}
    return httpx2.Response(200, json={"model": "scripted", "choices": [choice]})


client = openai.OpenAI(
    api_key="none", http_client=httpx2.Client(transport=httpx2.MockTransport(scripted_model))
)


def again(rerun):
    """For `kernel rerun examples.order_agent:again`."""
    for question in rerun.inputs:
        ask(question)


def check_the_fix(fixture):
    with projections.rerun(fixture, run=2, live=True, live_tools=["find_order"]) as rerun:
        again(rerun)
    print(rerun.changes)
    assert not rerun.changes.new.errors, rerun.changes.new.errors


def main():
    with kernel.open() as log, log.session("order-desk").capture():
        for question in ("Where is order 7?", "And order #12?"):
            print(f"{question}\n    {ask(question)}")


if __name__ == "__main__":
    check_the_fix(sys.argv[1]) if sys.argv[1:] else main()
