"""What the agents beside this share: two questions, and tools that leave a trace in a file."""

import os
import signal
from pathlib import Path

QUESTIONS = ["Refund order 7, please.", "주문 8도 환불해 주세요."]
PROMPT = "You refund orders."


def trace(name, line):
    with open(Path(os.environ["SHOP"], name), "a", encoding="utf-8") as file:
        file.write(f"{line}\n")


def moment(name):
    """The process dies at the first moment that is listed, and only once."""
    plan = Path(os.environ["SHOP"], "die at " + name)
    if plan.exists():
        plan.unlink()
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


def find(order: str) -> str:
    """Find an order."""
    return _act("find", order)


def refund(order: str) -> str:
    """Refund an order."""
    return _act("refund", order)


def notify(order: str) -> str:
    """Tell the customer."""
    return _act("notify", order)


def _act(name, order):
    moment(f"before {name} {order}")
    trace("effects", f"{name} {order}")
    moment(f"after {name} {order}")
    return f"{name} {order} is done"
