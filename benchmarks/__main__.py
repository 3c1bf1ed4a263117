"""Run the named benchmarks, or all of them, each in a process of its own."""

import subprocess
import sys

NAMES = [
    "turn",
    "peer_turn",
    "sealing",
    "scaling",
    "peers",
    "growth",
    "startup",
    "context",
    "capture",
    "rerun",
    "relay",
    "reports",
    "status",
    "view",
    "search",
    "recall",
    "import_memory",
    "import_scaling",
    "langgraph_disk",
    "erasure",
    "postgres",
]


def main(arguments: list[str]) -> int:
    names = [word for word in arguments if word != "--quick"] or NAMES
    if unknown := set(names) - set(NAMES):
        sys.exit(f"No benchmark is named {min(unknown)}. There are: {', '.join(NAMES)}.")
    failed = 0
    for name in names:
        print(f"\n== {name}", flush=True)
        quick = ["--quick"] if "--quick" in arguments else []
        failed |= subprocess.call([sys.executable, "-m", f"benchmarks.{name}", *quick])
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
