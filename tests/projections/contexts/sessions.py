"""Ways to fill a session, and the guarantees of every context."""

import json

import kernel
from kernel import Reply, ToolCall, ToolResult, UserTurn
from kernel.formats import FORMATS
from projections import context

OK = {"role": "assistant", "content": "Noted."}
FILLER = "The shelves were counted again and nothing was out of place. "


def run(number, output="12 left"):
    return [
        UserTurn(f"Question {number}?"),
        Reply(f"Checking {number}."),
        ToolCall("stock", {"item": number}, "c"),
        ToolResult(output, id="c"),
        Reply(f"Answer {number}."),
    ]


def fill(chat, runs, output="12 left", start=1):
    for first in range(start, start + runs, 20):
        numbers = range(first, min(first + 20, start + runs))
        chat.append(*(event for number in numbers for event in run(number, output)))


def ask(chat, text="And now?", **options):
    """One more run, as an agent loop makes it. Returns its context and its reply's seq."""
    chat.user(text)
    built = context(chat, **options)
    return built, chat.record(OK, context=built)[0].seq


def said(built):
    return [message.get("content") for message in built.to("openai")["messages"]]


def summaries(chat):
    return [r.event for r in chat.events() if isinstance(r.event, kernel.Summary)]


def rendered_tokens(built, count):
    """What the OpenAI request holds, counted without the code under test."""
    total = 0
    for message in built.to("openai")["messages"]:
        content = message.get("content") or []
        parts = [content] if isinstance(content, str) else [p.get("text", "") for p in content]
        calls = [call.get("function", {}) for call in message.get("tool_calls") or ()]
        total += sum(map(count, parts + [text for call in calls for text in call.values()]))
    return total


def assert_guarantees(built, budget, prompt, turn, rules=None):
    assert built.tokens <= budget
    assert built.tokens == sum(part.tokens for part in built.parts)
    events = [record.event for record in built]
    assert prompt is None or prompt.event in events
    assert turn is None or turn.event in events
    for format in FORMATS:
        request = built.to(format)
        assert rules.problems(format, request) == [] if rules else json.dumps(request)
