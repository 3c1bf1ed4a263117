"""Seeded sessions, as disorderly as real ones get, under every strategy."""

import os
import random

import pytest

import kernel
from kernel import Custom, Failure, Instructions, Media, Reply, ToolCall, ToolResult, UserTurn
from kernel.formats import FORMATS
from kernel.log import stream_of
from projections import compact, context, explain
from projections.contexts.tokens import estimate
from tests.kernel.formats import samples
from tests.projections.contexts.sessions import FILLER, assert_guarantees, rendered_tokens

IMAGE = Media("image", "image/png", samples.PNG)


def text(rng):
    words = [
        "",
        " ",
        "재고가 몇 개예요? ",
        "a\ud83d\x00",
        FILLER,
        f"Order X-{rng.randrange(9999)}. ",
    ]
    return rng.choice(words) * rng.choice([1, 1, 1, 6, 60])


def result(rng, **link):
    rows = [{"id": f"R{rng.randrange(99999)}", "n": n} for n in range(rng.choice([1, 8, 80]))]
    if rng.random() < 0.2:
        return ToolResult(error=text(rng), **link)
    return ToolResult(rng.choice([text(rng), rows]), media=(IMAGE,) * (rng.random() < 0.1), **link)


def disturb(rng, chat):
    last = next(chat.events(last=1)).seq
    rng.choice(
        [
            lambda: chat.system(text(rng)[:300]),
            lambda: chat.note(f"Shelf {last} is full.", scope=rng.choice(["project", "user"])),
            lambda: chat.append(Instructions(text(rng), inline=True), Custom("x"), Failure("no")),
            lambda: chat.append(Reply(""), ToolCall("lost", text(rng), "z"), UserTurn("Stop.")),
            lambda: chat.append(result(rng, id="z")),
            lambda: compact(chat, over=300, keep=rng.choice([0, 200])),
            lambda: stream_of(chat).now().current_run()[0].run > 1 and chat.undo(),
        ]
    )()


@pytest.mark.parametrize("seed", range(12))
def test_the_guarantees_hold_and_explain_equals_what_was_sent(memory, seed, request):
    rules = request.getfixturevalue("rules") if os.environ.get("KERNEL_CORPUS") else None
    rng, chat, sent = random.Random(seed), memory.session(user="kim"), {}
    chat.user("Hello.")
    for _ in range(30):
        if rng.random() < 0.3:
            disturb(rng, chat)
        if rng.random() < 0.5:
            chat.append(UserTurn(text(rng), media=(IMAGE,) * (rng.random() < 0.05)))
        budget, count = rng.choice([60, 300, 1000, 1000, 3000, 20_000]), rng.choice([estimate, len])
        options = {
            "turns": rng.choice([None, None, None, 0, 2]),
            **{name: rng.random() < 0.8 for name in ("past_tools", "summary", "notes")},
            "recall": rng.random() < 0.1,
            "count": count,
        }
        try:
            built = context(chat, budget=budget, **options)
        except kernel.BudgetTooSmall as error:
            assert error.needed > budget
            budget = error.needed
            built = context(chat, budget=budget, **options)
        except kernel.OpenCalls:
            chat.user("Go on.")
            continue
        assert_guarantees(
            built,
            budget,
            stream_of(chat).now().instructions(),
            stream_of(chat).now().current_run()[0],
            rules,
        )
        assert rendered_tokens(built, count) <= built.tokens
        seqs = {record.seq for record in built}
        for record in stream_of(chat).at().history():
            if isinstance(record.event, ToolResult) and record.event.call in seqs:
                assert record.seq in seqs
        call = rng.choice([None, ("stock", "{}", {})])
        response = samples.response(rng.choice(FORMATS), text(rng) or "Hm.", call)
        records = chat.record(response, context=built)
        sent[records[0].seq] = built
        if call:
            chat.append(result(rng, call=records[-1].seq))
    for seq, built in sent.items():
        rebuilt = explain(chat, seq)
        assert rebuilt.exact and [r.event for r in rebuilt] == [r.event for r in built]
