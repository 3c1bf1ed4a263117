"""Make up a month of a shop's support agent, and write its report to report.html.

python examples/report_page.py
"""

import random
from datetime import UTC, datetime, timedelta
from pathlib import Path

import kernel
import projections
from kernel import Event, Failure, Reply, ToolCall, ToolResult, Usage, UserTurn

START = datetime(2026, 3, 1, tzinfo=UTC)
# The question, the tool that answers it, its usual seconds, and how it fails how often.
ERRANDS = [
    ("Where is order {}?", "find_order", 0.08, "Order {} was not found", 0.07),
    ("Please refund order {}.", "issue_refund", 0.9, "Payment gateway timed out after 30s", 0.0),
    ("주문 {} 배송지를 바꿔 주세요.", "change_address", 0.2, "주문 {}은 이미 출고되었습니다", 0.06),
    ("Is item {} in stock?", "check_stock", 0.04, "", 0.0),
]


def one_run(chance: random.Random, day: int) -> list[Event]:
    question, tool, seconds, error, rate = chance.choice(ERRANDS)
    number, model = chance.randrange(1000, 9999), chance.choice(["gpt-4o", "gpt-4o-mini"])
    prompt = "v8" if day >= 18 else "v7"
    if tool == "issue_refund" and day in (18, 19, 20):
        rate = 0.7

    def reply(text: str) -> Reply:
        used = Usage(chance.randrange(2500, 5000), chance.randrange(80, 500), cached=2048)
        took = (1.9 if prompt == "v8" else 1.1) * chance.lognormvariate(0, 0.4)
        return Reply(text, model=model, usage=used, duration=took)

    failed, took = chance.random() < rate, seconds * chance.lognormvariate(0, 0.5)
    turn = UserTurn(question.format(number), tags={"prompt": prompt})
    events = [turn, reply(""), ToolCall(tool, {"id": number})]
    if failed:
        events.append(ToolResult(error=error.format(number), name=tool, duration=took))
    else:
        events.append(ToolResult({"ok": True}, name=tool, duration=took))
    if chance.random() < (0.5 if failed and rate > 0.5 else 0.01):
        return [*events, Failure("The model is overloaded", "APIStatusError")]
    if chance.random() < 0.02:
        return events
    return [
        *events,
        reply("Sorry, that did not work. I have told the team." if failed else "Done."),
    ]


def main() -> None:
    chance = random.Random(7)
    with kernel.open(":memory:") as log:
        for day in range(-7, 31):
            morning = START + timedelta(days=day, hours=8)
            for number in range(chance.randrange(38, 50) + day - 22 * (morning.weekday() > 4)):
                chat = log.session(f"ticket-{morning:%m%d}-{number}")
                events = one_run(chance, day)
                chat.append(*events, at=morning + timedelta(minutes=9 * number))
                if chance.random() < 0.3:
                    helped = getattr(events[-1], "text", "") == "Done."
                    chat.score("thumbs", "up" if helped and chance.random() < 0.9 else "down")
        page = projections.report(log, since="2026-03-01", until="2026-03-31", content=True)
    Path("report.html").write_text(page, encoding="utf-8")
    print("Wrote report.html")


if __name__ == "__main__":
    main()
