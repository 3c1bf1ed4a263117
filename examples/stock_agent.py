"""A stock-keeping agent that works offline, in Korean and English.

The model is a script, not a language model. The tools and the log are real: start it again and
it goes on counting its runs and remembers what it reserved.

    python examples/stock_agent.py                      # three sample questions
    python examples/stock_agent.py "Reserve 2 of 4471"  # your own
"""

import json
import re
import sys

import kernel
import projections

SHELF = {"4471": 12, "5820": 0}


def main(questions):
    with kernel.open() as log:
        answer(log.session("stock-room", user="demo"), questions, scripted_model)


def again(rerun):
    """For `kernel rerun examples.stock_agent:again`: the same loop, answered from the log."""
    answer(rerun.chat, rerun.inputs, rerun.model)


def answer(chat, questions, model):
    chat.system("You are the stock assistant. Answer in the user's language.")
    tools = stock_tools(chat)
    for question in questions:
        with chat.run(question) as run:
            while not run.done:
                chat.run_tools(tools)
                context = projections.context(chat, budget=2000)
                reply, *_ = chat.record(model(**context.to("openai")), context=context)
        print(f"run {run.number}: {question}\n    {reply.event.text}")


def stock_tools(chat):
    def check_stock(item: str):
        reservations = [
            record.event.data
            for record in chat.events()
            if isinstance(record.event, kernel.Custom) and record.event.name == "reserved"
        ]
        reserved = sum(each["count"] for each in reservations if each["item"] == item)
        if item not in SHELF:
            raise LookupError(f"no item {item} in the catalogue")
        return {"item": item, "left": SHELF[item] - reserved}

    def reserve(item: str, count: int):
        left = check_stock(item)["left"]
        if count > left:
            raise ValueError(f"only {left} of item {item} left")
        chat.append(kernel.Custom("reserved", {"item": item, "count": count}))
        return {"item": item, "left": left - count}

    return [check_stock, reserve]


def scripted_model(messages):
    """Stands in for a model: it asks for one tool, then words that tool's result."""
    question = next(m["content"] for m in reversed(messages) if m["role"] == "user")
    korean = re.search("[가-힣]", question)
    if messages[-1]["role"] == "tool":
        return {"role": "assistant", "content": worded(messages[-1]["content"], korean)}
    item = re.search(r"\d{4}", question)
    if not item:
        text = "네 자리 품목 번호를 알려 주세요." if korean else "Which four-digit item number?"
        return {"role": "assistant", "content": text}
    name, arguments = "check_stock", {"item": item[0]}
    if re.search("reserve|예약", question, re.IGNORECASE):
        count = re.search(r"(?<!\d)\d{1,3}(?!\d)", question)
        name, arguments = "reserve", arguments | {"count": int(count[0]) if count else 1}
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": f"call_{len(messages)}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def worded(result, korean):
    if not result.startswith("{"):
        cause = result.partition(": ")[2]
        return f"처리하지 못했습니다: {cause}" if korean else f"I could not do that: {cause}."
    stock = json.loads(result)
    if korean:
        return f"{stock['item']} 품목은 {stock['left']}개 남았습니다."
    return f"Item {stock['item']} has {stock['left']} left."


if __name__ == "__main__":
    main(sys.argv[1:] or ["How many 4471 are left?", "4471 2개 예약해 줘", "And item 9000?"])
