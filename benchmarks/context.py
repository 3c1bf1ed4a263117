"""What each strategy sends over 500 turns, and what `context` costs in a long session.

With $KERNEL_CORPUS it also measures the ids that survive, and the default count. `--chart`
redraws docs/images/context.png.
"""

import json
import os
import random
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import kernel
import projections
from kernel.formats import FORMATS, parse
from kernel.log import journal_of
from projections.contexts.tokens import estimate

from . import harness
from .harness import interleave, scratch, timed, verdict

STRATEGIES: dict[str, dict[str, Any]] = {
    "everything": {},
    "past_tools=False": {"past_tools": False},
    "budget=8000": {"budget": 8000},
    "turns=10, summary=False": {"turns": 10, "summary": False},
    "turns=0": {"turns": 0},
}
NEWER_CLAUDE = r"claude-[a-z]+-(?:4-[78]|5)"
_ID_LIKE = re.compile(r"(?=.*\d)\S{5,40}")


@dataclass
class Played:
    """The tokens of each request, and the share that began with the whole of the one before."""

    tokens: list[int]
    repeats: float


def main(quick: bool) -> None:
    compare_strategies(60 if quick else 500)
    compare_sizes(10_000 if quick else 100_000, 3 if quick else 5)
    if not os.environ.get("KERNEL_CORPUS"):
        print("Skipped the ids and the count: $KERNEL_CORPUS is not set.")
        return
    corpus = Path(os.environ["KERNEL_CORPUS"])
    kept, needed = ids_kept(corpus)
    verdict(f"ids in the context at budget=1000 ({kept} of {needed})", kept / needed, at_least=0.98)
    for format, ratio in count_ratios(corpus).items():
        print(f"default count / reported, {format}: {ratio:.2f} (target 1.0 to 1.35)")
    newer = count_ratios(corpus, NEWER_CLAUDE)["anthropic"]
    verdict("default count / reported, Claude 4.7 and later", newer, at_least=1.0)


def compare_strategies(turns: int) -> None:
    results = {}
    with kernel.open(":memory:") as log:
        for name, options in STRATEGIES.items():
            chat = log.session(name)
            chat.system("You are the stock assistant.")
            played = results[name] = play(chat, turns, **options)
            print(
                f"{name}: {sum(played.tokens):,} tokens in {len(played.tokens)} requests, "
                f"largest {max(played.tokens):,}, {played.repeats:.1%} repeat the one before"
            )
    verdict("share that repeat under budget=8000", results["budget=8000"].repeats, at_least=0.85)
    if "--chart" in sys.argv:
        draw(results, Path(__file__).parents[1] / "docs" / "images" / "context.png")


def compare_sizes(large: int, rounds: int) -> None:
    """Both sessions end in the same 1,000 events, so only their length differs."""
    events = list(islice((e for m in dialogue(500) for e in parse(m, "openai")), 1000))
    events = events[: max(at for at, e in enumerate(events) if isinstance(e, kernel.UserTurn))]
    with scratch() as folder, kernel.open(folder / "log.db", durability="normal") as log:
        chats = {size: log.session(str(size)) for size in (1000, large)}
        for size, chat in chats.items():
            for _ in range(size // 1000):
                chat.append(*events)
            chat.user("How many are left?")

        def compare(what: str, calls: int, **options: Any) -> None:
            def work(chat: kernel.Session) -> None:
                for _ in range(calls):
                    # So that nothing is remembered from the last call.
                    journal_of(log).cache.clear()
                    projections.context(chat, **options)

            timers = {str(n): partial(timed, partial(work, chat)) for n, chat in chats.items()}
            small, big = (f.median * 1000 / calls for f in interleave(timers, rounds).values())
            label = f"{what}: {small:.2f} ms at 1,000 events, {big:.2f} ms at {large:,}; ratio"
            verdict(label, big / small, at_most=1.5)

        compare("budget=8000, no summary stored yet", 1, budget=8000)
        compare("budget=8000, summary=False", 5, budget=8000, summary=False)
        compare("turns=10, summary=False", 50, turns=10, summary=False)
        for chat in chats.values():
            projections.compact(chat)
        compare("budget=8000, after a stored summary", 50, budget=8000)


def dialogue(turns: int) -> Iterator[dict[str, Any]]:
    """A seeded stock-keeping chat. Two turns in three use a tool, and some results are long."""
    rng = random.Random(4)
    for turn in range(turns):
        item, left = f"SKU-{rng.randrange(10_000, 99_999)}", rng.randrange(500)
        question = rng.choice(
            ["How many {} are left, and in which bins?", "{} 재고가 몇 개 남았나요?"]
        )
        yield {"role": "user", "content": question.format(item)}
        if turn % 3:
            function = {"name": "check_stock", "arguments": json.dumps({"item": item})}
            call = {"id": f"call_{turn}", "type": "function", "function": function}
            bins = [
                {"bin": f"B{rng.randrange(1000, 9999)}", "count": rng.randrange(99), "state": "dry"}
                for _ in range(rng.choice([1, 2, 4, 8, 40]))
            ]
            yield {"role": "assistant", "content": None, "tool_calls": [call]}
            yield {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(bins)}
        advice = " That should last until the next delivery, so I would not reorder yet."
        yield {"role": "assistant", "content": f"There are {left} of {item}." + advice * (turn % 4)}


def play(chat: kernel.Session, turns: int, /, **options: Any) -> Played:
    tokens, repeats, last = [], 0, None
    for message in dialogue(turns):
        built = projections.context(chat, **options) if message["role"] == "assistant" else None
        if built:
            sent = built.to("openai")["messages"]
            repeats += last is not None and sent[: len(last)] == last
            tokens.append(built.tokens)
            last = sent
        chat.record(message, format="openai", context=built)
    return Played(tokens, repeats / (len(tokens) - 1))


def ids_kept(corpus: Path, build: Callable[..., Any] = projections.context) -> tuple[int, int]:
    """Of the ids that real calls took from earlier on: how many were in the context, and all."""
    kept = needed = 0
    with kernel.open(":memory:") as log:
        for row in _rows(corpus / "data" / "airline.jsonl"):
            chat, past = log.session(row["id"]), ""
            for message in row["messages"][1:]:
                asked = message["role"] == "assistant"
                built = build(chat, budget=1000) if asked else None
                for call in message.get("tool_calls") or ():
                    values = set(_strings(json.loads(call["function"]["arguments"])))
                    taken = [v for v in values if _ID_LIKE.fullmatch(v) and v in past]
                    sent = built.transcript() if built else ""
                    kept, needed = kept + sum(v in sent for v in taken), needed + len(taken)
                chat.record(message, format="openai", context=built)
                past += f"{message.get('content')} {message.get('tool_calls')}"
    return kept, needed


def count_ratios(corpus: Path, models: str = "") -> dict[str, float]:
    """The default count of the replies that are only text, over what each provider reported.

    `models` is a pattern for the names of the models to take.
    """
    ratios = {}
    for format in FORMATS:
        counted = reported = 0
        for row in _rows(corpus / "data" / "exchanges" / f"{format}.jsonl"):
            reply, *calls = parse(row["response"], format)
            assert isinstance(reply, kernel.Reply)
            others = set(reply.wire.data.get("private", ())) - {"reasoning"} if reply.wire else ()
            if (
                reply.text
                and reply.usage
                and re.search(models, reply.model or "")
                and not (calls or others or reply.reasoning or reply.media)
            ):
                counted += estimate(reply.text)
                reported += reply.usage.output - reply.usage.reasoning
        if reported:
            ratios[format] = counted / reported
    return ratios


def draw(results: dict[str, Played], path: Path) -> None:
    from matplotlib.figure import Figure

    canvas = Figure(figsize=(10, 4), layout="constrained")
    each, total = canvas.subplots(1, 2)
    for name, played in results.items():
        each.plot(played.tokens, linewidth=1)
        label = f"{name} ({sum(played.tokens) / 1e6:.1f} M)"
        total.plot([tokens / 1e6 for tokens in accumulate(played.tokens)], label=label)
    each.set(title="Tokens in each request", yscale="log", ylim=(300, None))
    total.set(title="Tokens sent so far, millions")
    total.legend(frameon=False)
    for axes in each, total:
        axes.set_xlabel("model call")
        axes.spines[["top", "right"]].set_visible(False)
    canvas.savefig(path, dpi=100)


def _rows(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


if __name__ == "__main__":
    main(harness.quick())
