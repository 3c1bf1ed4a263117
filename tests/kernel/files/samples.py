"""Small conversations, and a way to see what an import made of them."""

import json

import kernel
import projections
from kernel import import_files


def said(role, content):
    return {"role": role, "content": content}


def call(id, name="stock", arguments='{"item": 4471}'):
    function = {"name": name, "arguments": arguments}
    calls = [{"id": id, "type": "function", "function": function}]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


def talk(runs, word="question"):
    return [
        message
        for run in range(runs)
        for message in (said("user", f"{word} {run}"), said("assistant", f"answer {run}"))
    ]


STOCK = [
    said("system", "You keep the stock."),
    said("user", "똠얌 소스 재고가 {몇} 개 [남았]나요?"),
    call("c1"),
    result("c1", '{"left": 12}'),
    said("assistant", 'Twelve are left, in the "cold" room.'),
]


def as_json(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


def as_lines(values):
    return "".join(as_json(value) + "\n" for value in values)


def save(path, content):
    if not isinstance(content, str | bytes):
        content = as_json(content, indent=2)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def events(log, session=None):
    records = log.session(session).events() if session else log.read()
    return [record.event for record in records if not isinstance(record.event, kernel.Import)]


def texts(log, session=None):
    return [getattr(event, "text", None) for event in events(log, session)]


def imported(path, content, **options):
    """The events of a file with this content, and the import's result."""
    with kernel.open(":memory:") as log:
        outcome = import_files(log, save(path, content), **options)
        return events(log), outcome


def figures(log):
    """What the reports count."""
    runs, kinds = projections.runs(log), projections.failures(log).by_kind
    used = projections.usage(log)
    return {
        "user_turns": runs.total,
        "tool_calls": runs.tool_calls,
        "tool_errors": kinds.get("tool_error", 0),
        "unanswered_calls": kinds.get("unanswered_call", 0),
        "failed_runs": kinds.get("run_failed", 0),
        "cut_off": kinds.get("cut_off", 0),
        "input_tokens": used.input,
        "cached_tokens": used.cached,
        "output_tokens": used.output,
    }
