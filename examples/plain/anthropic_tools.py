"""A chat with a tool, that keeps only questions and answers. Needs `pip install anthropic`."""

from contextlib import suppress

from anthropic import Anthropic

ORDERS = {"7": "shipped on Monday"}
TOOL = {
    "name": "find_order",
    "description": "Where an order is.",
    "input_schema": {"type": "object", "properties": {"order": {"type": "string"}}},
}
client = Anthropic()


def result_of(call):
    found = ORDERS.get(call.input["order"])
    content = found or f"There is no order {call.input['order']}."
    return {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": content,
        "is_error": not found,
    }


def answer(messages):
    while True:
        response = client.messages.create(
            model="claude-sonnet-5", max_tokens=1024, tools=[TOOL], messages=messages
        )
        results = [result_of(block) for block in response.content if block.type == "tool_use"]
        if not results:
            return "".join(block.text for block in response.content if block.type == "text")
        messages.append({"role": "assistant", "content": response.content})
        messages.append({"role": "user", "content": results})


history = []
with suppress(EOFError):
    while question := input("you> "):
        history.append({"role": "user", "content": question})
        history.append({"role": "assistant", "content": answer(list(history))})
        print("claude>", history[-1]["content"])
