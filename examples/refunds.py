"""Two refunds and a crash. The model is a script; the "bank" is the file payments.txt.

python examples/refunds.py      # kill it (Ctrl+C, or kill -9) while refund B is in flight
python examples/refunds.py      # A is not paid again, and B is reported as uncertain
kernel pending
kernel settle refunds 4 --output "refunded B"     # after looking in payments.txt
python examples/refunds.py      # the run finishes
"""

import json
import os
import sys
import time

import kernel
import projections

SECONDS_IN_FLIGHT = float(os.environ.get("SECONDS_IN_FLIGHT", "20"))


def refund(order: str):
    with open("payments.txt", "a") as bank:
        bank.write(f"{order} {kernel.idempotency_key()}\n")
    if order == "B":
        print(f"Refund B is in flight. Kill me now: kill -9 {os.getpid()}", flush=True)
        time.sleep(SECONDS_IN_FLIGHT)
    print(f"Refund {order} is paid.", flush=True)
    return f"refunded {order}"


def scripted_model(messages):
    """Like a real model, it asks again for whatever it sees no result for."""
    results = [message["content"] for message in messages if message["role"] == "tool"]
    calls = [
        {
            "id": f"call_{order}",
            "type": "function",
            "function": {"name": "refund", "arguments": json.dumps({"order": order})},
        }
        for order in "AB"[len(results) :]
    ]
    if calls:
        return {"role": "assistant", "content": None, "tool_calls": calls}
    return {"role": "assistant", "content": f"Done: {'; '.join(results)}."}


def main():
    with kernel.open() as log:
        chat = log.session("refunds")
        # The key makes a second start continue this run rather than begin another.
        with chat.run("Refund orders A and B.", key="ticket-1") as run:
            while not run.done:
                chat.run_tools([refund])
                context = projections.context(chat, budget=2000)
                chat.record(scripted_model(**context.to("openai")), context=context)
        print(projections.history(chat).transcript())


if __name__ == "__main__":
    try:
        main()
    except kernel.UncertainCall as doubt:
        sys.exit(f"UncertainCall: {doubt}")
    except KeyboardInterrupt:
        sys.exit(130)
