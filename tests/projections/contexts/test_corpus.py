"""The guarantees at every model call of real conversations."""

import json
from functools import partial

import pytest

import kernel
from benchmarks.context import NEWER_CLAUDE, count_ratios, ids_kept
from kernel import Reply, UserTurn, import_files
from kernel.formats import FORMATS
from kernel.log import stream_of
from projections import context
from tests.projections.contexts.sessions import assert_guarantees


def checked(rules, chat, budget):
    turn = next(iter(stream_of(chat).now().current_run()), None)
    turn = turn if turn and isinstance(turn.event, UserTurn) else None
    built = context(chat, budget=budget)
    assert_guarantees(built, budget, stream_of(chat).now().instructions(), turn, rules)
    return built


def check(chat, rules, budgets):
    """Under budgets that many tokens over the least. Returns the first context."""
    with pytest.raises(kernel.BudgetTooSmall) as raised:
        context(chat, budget=0)
    built = [checked(rules, chat, raised.value.needed + room) for room in budgets]
    return built[0]


def rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def replay(chat, messages, build):
    for at, message in enumerate(messages):
        built = build(chat) if at and message["role"] == "assistant" else None
        chat.record(message, format="openai", context=built)


def test_airline_transcripts_under_a_tight_budget_keep_what_the_agent_needs_next(corpus, rules):
    kept, needed = ids_kept(corpus, partial(checked, rules))
    assert needed > 500 and kept / needed >= 0.98


def test_airline_transcripts_under_a_loose_budget(corpus, rules, memory):
    # Neighbouring conversations are tries at one task.
    for row in rows(corpus / "data" / "airline.jsonl")[::2]:
        replay(memory.session(row["id"]), row["messages"], partial(checked, rules, budget=8000))


def test_korean_transcripts(corpus, rules, memory):
    build = partial(check, rules=rules, budgets=[60, 3000])
    for row in rows(corpus / "data" / "korean.jsonl"):
        replay(memory.session(row["id"]), row["messages"], build)


def test_long_talks_between_people(corpus, rules, memory):
    for talk in json.loads((corpus / "data" / "locomo.json").read_bytes()):
        roles = dict(zip(talk["speakers"], ["user", "assistant"], strict=True))
        turns = [turn for session in talk["sessions"] for turn in session["turns"]]
        messages = [{"role": roles[turn["speaker"]], "content": turn["text"]} for turn in turns]
        chat = memory.session(talk["id"])
        replay(chat, messages[:30], partial(checked, rules, budget=600))
        chat.record(messages[30:])
        check(chat, rules, [1000, 100_000])


@pytest.mark.parametrize("format", FORMATS)
def test_recorded_requests(corpus, rules, memory, format):
    for number, row in enumerate(rows(corpus / "data" / "exchanges" / f"{format}.jsonl")):
        chat = memory.session(str(number))
        if chat.record(row["request"], format=format) and not chat.pending():
            check(chat, rules, [0, 150, 50_000])


def test_awkward_files(corpus, rules, memory):
    names = json.loads((corpus / "cases" / "expected.json").read_bytes())
    import_files(memory, *(corpus / "cases" / name for name in names))
    calls = 0
    for record in list(memory.read()):
        if isinstance(record.event, Reply) and record.run:
            before = memory.session(record.session).fork(record.seq - 1)
            try:
                check(before, rules, [0, 100, 300, 8000])
                calls += 1
            except kernel.OpenCalls:
                assert before.pending()
    assert calls > 40


def test_the_default_count_is_a_little_over_what_each_provider_reported(corpus):
    ratios = count_ratios(corpus)
    assert len(ratios) == 4 and all(1.0 <= ratio <= 1.35 for ratio in ratios.values())
    assert count_ratios(corpus, NEWER_CLAUDE)["anthropic"] >= 1.0
