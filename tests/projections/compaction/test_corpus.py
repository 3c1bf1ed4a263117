"""The guarantees at every model call of real conversations."""

import json

import pytest

import kernel
from benchmarks.context import count_ratios, ids_kept
from kernel import Reply, UserTurn, view
from kernel.files.importing import import_files
from kernel.formats import FORMATS
from projections import context
from tests.projections.compaction.sessions import assert_guarantees


def check(chat, rules, budgets):
    """Under budgets that many tokens over the least. Returns the first context."""
    prompt, turn = view.instructions(chat), next(iter(view.current_run(chat)), None)
    turn = turn if turn and isinstance(turn.event, UserTurn) else None
    with pytest.raises(kernel.BudgetTooSmall) as raised:
        context(chat, budget=0)
    built = [context(chat, budget=raised.value.needed + room) for room in budgets]
    for each in built:
        assert_guarantees(each, each.budget, prompt, turn, rules)
    return built[0]


def rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def replay(chat, messages, rules, budgets):
    for at, message in enumerate(messages):
        built = check(chat, rules, budgets) if at and message["role"] == "assistant" else None
        chat.record(message, format="openai", context=built)


def test_chat_transcripts(corpus, rules, memory):
    # Neighbouring airline conversations are tries at one task, so they take turns with budgets.
    for number, row in enumerate(rows(corpus / "data" / "airline.jsonl")):
        replay(memory.session(row["id"]), row["messages"], rules, [300 if number % 2 else 3000])
    for row in rows(corpus / "data" / "korean.jsonl"):
        replay(memory.session(row["id"]), row["messages"], rules, [60, 3000])


@pytest.mark.parametrize("format", FORMATS)
def test_recorded_requests(corpus, rules, memory, format):
    for number, row in enumerate(rows(corpus / "data" / "exchanges" / f"{format}.jsonl")):
        chat = memory.session(str(number))
        if chat.record(row["request"], format=format) and not chat.pending():
            check(chat, rules, [0, 150, 50_000])


def test_awkward_files(corpus, rules, memory):
    names = json.loads((corpus / "cases" / "expected.json").read_bytes())
    import_files(memory, *(corpus / "cases" / name for name in names))
    checked = 0
    for record in list(memory.read()):
        if isinstance(record.event, Reply) and record.run:
            before = memory.session(record.session).fork(record.seq - 1)
            try:
                check(before, rules, [0, 100, 300, 8000])
                checked += 1
            except kernel.OpenCalls:
                assert before.pending()
    assert checked > 40


def test_what_the_agent_needs_next_survives_a_tight_budget(corpus):
    kept, needed = ids_kept(corpus)
    assert needed > 500 and kept / needed >= 0.97


def test_the_default_count_is_a_little_over_what_each_provider_reported(corpus):
    ratios = count_ratios(corpus)
    assert len(ratios) == 4 and all(1.0 <= ratio <= 1.35 for ratio in ratios.values())
