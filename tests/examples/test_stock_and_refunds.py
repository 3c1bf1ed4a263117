import os
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def start(name, folder, *arguments, **variables):
    return subprocess.Popen(
        [sys.executable, EXAMPLES / name, *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONIOENCODING": "utf-8"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )


def test_the_stock_agent_remembers_across_restarts(tmp_path):
    start("stock_agent.py", tmp_path, "4471 2개 예약해 줘", "And item 9000?").communicate()
    out, _ = start("stock_agent.py", tmp_path, "How many 4471?").communicate()
    assert out == "run 3: How many 4471?\n    Item 4471 has 10 left.\n"


def test_the_refund_story(tmp_path, cli):
    with start("refunds.py", tmp_path) as first:
        assert any("in flight" in line for line in first.stdout)
        first.kill()
    assert "UncertainCall" in start("refunds.py", tmp_path).communicate()[0]
    log = ("--log", tmp_path / "agent_data" / "log.db")
    (call,) = cli("pending", "--json", *log).json
    cli("settle", "refunds", call["seq"], "--output", "refunded B", *log)
    assert "Done: refunded A; refunded B." in start("refunds.py", tmp_path).communicate()[0]
    payments = (tmp_path / "payments.txt").read_text().split()
    assert (payments[::2], payments[3]) == (["A", "B"], call["idempotency_key"])
