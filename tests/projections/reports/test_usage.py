import json
import random
import sys
from datetime import UTC, datetime, timedelta

import genai_prices
import pytest

import kernel
import projections
from kernel import Reply, Usage, UserTurn
from kernel.formats import parse
from kernel.prices import PriceList, price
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
        listed = genai_prices.calc_price(request, model, genai_request_timestamp=at)
        expected[model] += float(listed.total_price)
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
    counts |= {"input_tokens": 0, "output_tokens": 0}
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


def openai(model="gpt-5", counts=(), **more):
    usage = {"prompt_tokens": 100_000, "completion_tokens": 10_000, **dict(counts)}
    choice = {"message": {"role": "assistant", "content": "Ok."}, "finish_reason": "stop"}
    return {"model": model, "choices": [choice], "usage": usage, **more}


def responses(*items):
    usage = {"input_tokens": 100_000, "output_tokens": 10_000}
    return {"object": "response", "model": "gpt-5", "output": list(items), "usage": usage}


def claude(**counts):
    usage = {"input_tokens": 100_000, "output_tokens": 10_000, **counts}
    facts = {"model": "claude-sonnet-4-5", "stop_reason": "end_turn", "usage": usage}
    return {"role": "assistant", "content": "Ok.", **facts}


def gemini(model, queries=(), **counts):
    candidate = {"content": {"role": "model", "parts": [{"text": "Ok."}]}, "finishReason": "STOP"}
    candidate["groundingMetadata"] = {"webSearchQueries": list(queries)}
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 1000, **counts}
    return {"modelVersion": model, "candidates": [candidate], "usageMetadata": usage}


def searched(action):
    return {"type": "web_search_call", "id": "ws", "action": {"type": action}}


PICTURE = [{"modality": "IMAGE", "tokenCount": 1000}]
SPEECH = [{"modality": "AUDIO", "tokenCount": 500}]
CHARGES = {
    "standard": (openai(service_tier="default"), 0.225),
    "priority": (openai(service_tier="priority"), 0.45),
    "flex": (openai(service_tier="flex"), 0.1125),
    "unlisted tier": (openai(service_tier="scale"), None),
    "batch": (claude(service_tier="batch"), 0.225),
    "claude's searches": (claude(server_tool_use={"web_search_requests": 5}), 0.5),
    "openai's searches": (responses(searched("search"), searched("open_page")), 0.235),
    "a search by prompt": (gemini("gemini-2.5-flash", "ab"), 0.0378),
    "searches by query": (gemini("gemini-3-pro-image-preview", ["a", "", "a", "b"]), 0.042),
    "unlisted fee": (responses({"type": "image_generation_call", "id": "ig"}), None),
    "picture": (gemini("gemini-3-pro-image-preview", candidatesTokensDetails=PICTURE), 0.122),
    "speech": (
        gemini("gemini-2.5-flash", promptTokensDetails=SPEECH, cachedContentTokenCount=100),
        0.003123,
    ),
    "null": (openai(counts={"prompt_tokens": None}), None),
    "no number": (claude(output_tokens="many"), None),
    "true": (gemini("gemini-2.5-flash", candidatesTokenCount=True), None),
    "null detail": (claude(cache_read_input_tokens=None), 0.45),
    "more cached than sent": (openai(counts={"cached_tokens": 200_000}), None),
}


@pytest.mark.parametrize("charge", CHARGES)
def test_a_response_costs_what_it_says_was_used_or_is_unknown(charge):
    response, cost = CHARGES[charge]
    at, events = datetime(2026, 11, 20, tzinfo=UTC), parse(response)
    with kernel.open(":memory:") as log:
        log.session("a").append(*events, *events, at=at)
        assert projections.usage(log).cost == pytest.approx(cost and 2 * cost)
    assert price(events[0], at, PriceList()) == pytest.approx(cost)


def test_the_count_that_is_there_is_kept_when_another_is_missing(log, chat):
    chat.record(openai(counts={"prompt_tokens": None}))
    found = projections.usage(log)
    assert (found.output, found.unmetered, found.cost, found.unpriced) == (10_000, 1, None, [])


def test_own_prices_come_before_the_listed_ones(log, chat, tmp_path, monkeypatch):
    batch = {"when": {"processing": "batch"}, "prices": {"input_mtok": 0.5}}
    long = {"base": 1, "tiers": [{"start": 1000, "price": 3}]}
    own = {
        "gpt-4o": {"input_mtok": 1, "output_mtok": 2, "price_variants": [batch]},
        "사내-*": {"input_mtok": long, "output_mtok": 0},
        "llama3:8b": {"input_mtok": 0, "output_mtok": 0},
        "half-priced": {"input_mtok": 1},
    }
    chat.append(
        *(reply(model, 1000, 100) for model in ("gpt-4o-2024-08-06", "llama3:8b", "half-priced")),
        *(reply("사내-7", size, 100) for size in (1000, 2000)),
        Reply("", model="gpt-4o", usage=Usage(1000, 100, tier="batch")),
        reply("gpt-4o-mini", 1000, 100),
    )
    costs = {"gpt-4o-2024-08-06": 0.0012, "llama3:8b": 0, "half-priced": None, "사내-7": 0.007}
    costs |= {"gpt-4o": 0.0007, "gpt-4o-mini": 0.00021}
    assert {row.model: row.cost for row in projections.usage(log, prices=own)} == costs
    (tmp_path / "prices.json").write_text(json.dumps(own, ensure_ascii=False), "utf-8-sig")
    monkeypatch.setenv("KERNEL_PRICES", str(tmp_path / "prices.json"))
    assert {row.model: row.cost for row in projections.usage(log)} == costs


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        ({"m": {"input": 1}}, "m: genai-prices has no rate called 'input'"),
        ({"m": {"input_mtok": "cheap"}}, "'cheap' is not a number"),
        ({"m": {"input_mtok": -1}}, "non-negative"),
        ({"m": {"input_mtok": {"base": 1}}}, "'tiers' is missing"),
        ({"m": 1}, "must give each model its rates"),
        ("absent.json", "absent.json cannot be read"),
    ],
)
def test_a_mistake_in_own_prices_is_named(own, cause):
    with pytest.raises(kernel.InvalidInput, match=cause):
        PriceList(own)


def test_usage_adds_up_by_a_tag(log, chat):
    for tags, size in ({"project": "가게", "branch": "a"}, 5), ({"project": "가게"}, 4), (None, 3):
        chat.append(UserTurn("Go.", tags=tags), reply("m", size), *used("t"))
    found = projections.usage(log, by="tag:project")
    assert [(row.tag, row.input, row.tool_calls) for row in found] == [("가게", 9, 2), (None, 3, 1)]
    for wrong in "tag", "tag:", "day:x":
        with pytest.raises(kernel.InvalidInput, match="tag:NAME"):
            projections.usage(log, by=wrong)


def test_what_an_erased_user_spent_stays_and_is_nobodys(log):
    chat = log.session("a", user="kim")
    chat.user("I am Kim.")
    chat.record(openai(id="chatcmpl-B9MHDbslfkBeAs8l4bebGdFO", service_tier="priority"))
    chat.reply("Canned words.")
    before = projections.usage(log)
    log.erase(user="kim")
    assert projections.usage(log) == before and before.cost == 0.45
    assert [row.user for row in projections.usage(log, by="user")] == [None]
    assert "B9MHDbsl" not in repr(list(chat.events()))


@pytest.mark.parametrize(
    "summary", ["They talked.", "Error: overloaded", "long " * 9000], ids=["kept", "error", "long"]
)
def test_a_summariser_is_paid_for_whether_or_not_its_summary_is_kept(log, chat, summary):
    chat.append(*[UserTurn("How many are left? " * 20), Reply("Twelve.")] * 30)
    calls = []

    def summarize(text):
        calls.append(text)
        return claude(input_tokens=150_000) | {"content": summary}

    made = projections.compact(chat, over=100, summarize=summarize)
    assert (made is not None) == (len(calls) > 1) == (summary == "They talked.")
    found = projections.usage(log)
    assert (found.input, found.cost) == (150_000 * len(calls), pytest.approx(0.6 * len(calls)))
