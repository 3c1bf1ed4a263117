import random
import sys
from datetime import timedelta

import genai_prices
import pytest

import kernel
import projections
from kernel import Reply, Usage, UserTurn
from tests.projections.reports.stories import day, used


def reply(model, *tokens):
    return Reply("", model=model, usage=Usage(*tokens))


def test_usage_adds_up_by_run_session_day_model_and_user(log):
    first, second = log.session("a", user="kim"), log.session("b")
    first.append(UserTurn("1"), reply("m", 100, 10, 40, 5), *used("t"), at=day(1))
    first.append(reply("m", 150, 20), UserTurn("2"), reply("n", 300, 1), at=day(2))
    second.append(UserTurn("1"), reply("n", 7, 2), at=day(2))

    def rows(by, *names):
        found = projections.usage(log, by=by)
        assert (found.input, found.output, found.cached, found.reasoning) == (557, 33, 40, 5)
        return [
            tuple(getattr(row, name) for name in (*names, "input", "tool_calls")) for row in found
        ]

    assert rows("run", "session", "run", "largest_input") == [
        ("a", 1, 150, 250, 1),
        ("a", 2, 300, 300, 0),
        ("b", 1, 7, 7, 0),
    ]
    assert rows("session", "session") == [("a", 550, 1), ("b", 7, 0)]
    assert rows("day", "day") == [(day(1).date(), 100, 1), (day(2).date(), 457, 0)]
    assert rows("model", "model") == [("n", 307, 0), ("m", 250, 1)]
    assert rows("user", "user") == [("kim", 550, 1), (None, 7, 0)]
    with pytest.raises(kernel.InvalidInput, match="run, session, day"):
        projections.usage(log, by="week")


def test_cost_is_what_genai_prices_gives_for_each_request(log, chat):
    chance = random.Random(0)
    models = ["gpt-4o", "claude-sonnet-4-5", "gemini-2.5-pro", "deepseek-chat", "o3"]
    expected = dict.fromkeys(models, 0.0)
    for number in range(60):
        model, at = models[number % 5], day(1) - timedelta(hours=chance.uniform(0, 9000))
        size = chance.choice([900, 150_000, 200_000, 200_001, 300_000])
        chat.append(reply(model, size, 500, 300, 100, 200), at=at)
        request = genai_prices.Usage(
            input_tokens=size,
            output_tokens=500,
            cache_read_tokens=300,
            output_reasoning_tokens=100,
            cache_write_tokens=200,
        )
        price = genai_prices.calc_price(request, model, genai_request_timestamp=at)
        expected[model] += float(price.total_price)
    found = projections.usage(log)
    assert {row.model: row.cost for row in found} == pytest.approx(expected)
    assert found.cost == pytest.approx(sum(expected.values()))


@pytest.mark.parametrize("unknown", [reply("our-own", 5, 5), reply(None, 5), Reply("", model="o3")])
def test_an_unknown_price_is_never_zero(unknown):
    with kernel.open(":memory:") as log:
        log.session("known").append(reply("openai:gpt-4o", 1000, 100), Reply("canned words"))
        log.session("unknown").append(unknown)
        found = projections.usage(log, by="session")
        assert [row.cost for row in found] == [0.0035, None]
        assert (found.cost, found.known_cost) == (None, 0.0035)


def test_without_the_extra_tokens_are_counted_and_cost_is_unknown(log, chat, monkeypatch):
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    monkeypatch.delitem(sys.modules, "projections.reports.prices", raising=False)
    chat.append(reply("gpt-4o", 1000, 100))
    found = projections.usage(log)
    assert (found.input, found.cost, found.unpriced) == (1000, None, ["gpt-4o"])


def test_what_the_server_asked_by_itself_is_counted_and_priced_as_its_own_request(log, chat):
    steps = [
        {"type": "compaction", "input_tokens": 180_000, "output_tokens": 1000},
        {"type": "advisor_message", "model": "claude-opus-4-1", "input_tokens": 2000},
        {"type": "message", "input_tokens": 30_000, "output_tokens": 100},
    ]
    counts = {"input_tokens": 30_000, "output_tokens": 100, "iterations": steps}
    facts = {"model": "claude-sonnet-4-5", "stop_reason": "end_turn", "usage": counts}
    (record,) = chat.record({"role": "assistant", "content": "Done.", **facts})
    found = projections.usage(log)
    assert (found.replies, found.input, found.output) == (1, 212_000, 1100)
    assert record.event.usage.input == found.input
    # Together they would pass the 200,000 tokens above which Sonnet costs double.
    assert [(row.model, row.largest_input, row.cost) for row in found] == [
        ("claude-sonnet-4-5", 180_000, 0.6465),
        ("claude-opus-4-1", 2000, 0.03),
    ]


def test_a_cache_write_is_priced_by_how_long_it_is_kept(log, chat):
    written = {"ephemeral_1h_input_tokens": 1000, "ephemeral_5m_input_tokens": 2000}
    counts = {"cache_creation_input_tokens": 3000, "cache_creation": written}
    facts = {"model": "claude-sonnet-4-5", "stop_reason": "end_turn", "usage": counts}
    chat.record({"role": "assistant", "content": "Done.", **facts})
    assert projections.usage(log).cost == pytest.approx(0.006 + 0.0075)


def test_a_local_or_free_model_is_not_priced_as_the_hosted_one_of_its_name(log, chat):
    local = ["deepseek-r1:8b", "deepseek-r1:latest", "ollama/deepseek-r1"]
    local += ["deepseek-r1-distill-qwen-7b", "DeepSeek-R1-Q4_K_M.gguf"]
    hosted = ["deepseek-reasoner", "openai:gpt-4o", "ministral-8b-latest", "groq:llama3-8b-8192"]
    free = "deepseek/deepseek-r1:free"
    chat.append(*(reply(model, 1000, 100) for model in (*local, *hosted, free)))
    costs = {row.model: row.cost for row in projections.usage(log)}
    assert [costs[model] for model in (*local, free)] == [None] * len(local) + [0]
    assert [model for model in hosted if not costs[model]] == []
