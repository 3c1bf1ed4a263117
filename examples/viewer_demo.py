"""Write a made-up shop's log to demo.db, for `kernel view --log demo.db`."""

import json
import random
import sys
import time
from datetime import UTC, datetime, timedelta

import kernel
import projections
from kernel import Failure, Reply, ToolCall, ToolResult, Usage, UserTurn

MODEL = "gpt-4o-mini"
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("find_order", "refund")]


def answer(chat, text=None, *, seconds, **call):
    """Record a reply as an agent loop does: with the context and the settings that were sent."""
    context = projections.context(chat, budget=1380)
    message = {"role": "assistant", "content": text}
    for name, arguments in call.items():
        function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
        message["tool_calls"] = [{"id": f"call_{name}", "type": "function", "function": function}]
    used = {"prompt_tokens": context.tokens, "completion_tokens": 24 + len(text or "")}
    choice = {"message": message, "finish_reason": "tool_calls" if call else "stop"}
    response = {"object": "chat.completion", "model": MODEL, "choices": [choice], "usage": used}
    time.sleep(seconds)
    chat.record(response, context=context, request={"model": MODEL, "tools": TOOLS})


def find_order(order):
    time.sleep(0.2)
    scans = [{"hub": "옥천 허브", "status": "간선 상차", "scan": 5200 + n} for n in range(42)]
    return {"order": order, "item": "무선 키보드", "price": 59000, "scans": scans}


def refund(order):
    time.sleep(0.3)
    raise TimeoutError("payment gateway timed out after 3000 ms")


def support(log):
    chat, tools = log.session("support-42", user="customer-7"), [find_order, refund]
    chat.system("You are the shop's assistant. Answer in the customer's language.")
    with chat.run("주문 1042번이 아직 안 왔어요. 어디쯤인가요?", tags={"prompt": "v7"}):
        answer(chat, seconds=0.3, find_order={"order": 1042})
        chat.run_tools(tools)
        answer(chat, "지금 옥천 허브에 있습니다. 내일 도착할 예정이에요.", seconds=0.4)
    with chat.run("너무 늦네요. 그냥 환불해 주세요.", tags={"prompt": "v7"}):
        answer(chat, seconds=0.2, refund={"order": 1042})
        chat.run_tools(tools)
        answer(
            chat,
            "결제사가 응답하지 않아 다시 시도할게요.",
            seconds=0.4,
            refund={"order": 1042},
        )
        chat.run_tools(tools, hold=["refund"])


def past_weeks(log):
    chance = random.Random(1)
    questions = [
        "배송은 언제 오나요?",
        "Where is my order?",
        "사이즈를 교환하고 싶어요.",
        "Can I get a refund?",
    ]
    for number in range(120):
        prompt, order = "v6" if number < 60 else "v7", 900 + number
        lost = chance.random() < (0.05 if prompt == "v6" else 0.4)
        used = Usage(chance.randrange(900, 4000), chance.randrange(30, 200), cached=512)
        log.session(f"chat-{order}", user=f"customer-{number % 9}").append(
            UserTurn(chance.choice(questions), tags={"prompt": prompt}),
            Reply("", model=MODEL, usage=used, duration=0.8),
            ToolCall("find_order", {"order": order}),
            ToolResult(
                f"Error: order {order} not found" if lost else {"status": "배송 중"},
                name="find_order",
                duration=0.2,
            ),
            Failure("the provider is overloaded")
            if chance.random() < 0.06
            else Reply("확인해 드렸습니다.", model=MODEL, usage=used, duration=1.1),
            at=datetime.now(UTC) - timedelta(hours=4 * (120 - number)),
        )


if __name__ == "__main__":
    path = sys.argv[1] if sys.argv[1:] else "demo.db"
    with kernel.open(path) as log:
        past_weeks(log)
        support(log)
    print(f"Wrote {path}. To look: kernel view --log {path}")
