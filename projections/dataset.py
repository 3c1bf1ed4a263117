"""Runs as examples for training or evaluation, in the shape of OpenAI chat."""

import json
import re
from collections.abc import Iterator
from itertools import groupby, takewhile
from operator import attrgetter
from typing import IO, Any

from kernel.errors import NotFound
from kernel.events import Damaged, Erased, Record, Reply, Settings, ToolCall, ToolResult
from kernel.files import replacing
from kernel.folds import renumbered, restated_run
from kernel.formats import Json, encodable, obj, reply_continued, tools_of, without_nulls
from kernel.log import Log, Session, journal_of, stream_of
from kernel.redaction import MASK, redact, redact_record
from kernel.values import escape_json

from .contexts.explain import Captured, explain
from .conversation import Conversation, history
from .reports.runs import RunInfo

_JSON_SCHEMAS = ("input_schema", "parameters_json_schema", "parametersJsonSchema")


def write(log: Log, runs: list[RunInfo], file: str | IO[bytes]) -> tuple[int, int]:
    """Write a line for each run that makes an example. Counts the lines, and their masks."""
    written = masks = 0
    with replacing(journal_of(log), file) as out:
        for example in _examples(log, runs):
            line = escape_json(json.dumps(encodable(example), ensure_ascii=False))
            out.write(f"{line}\n".encode())
            written, masks = written + 1, masks + line.count(MASK)
    return written, masks


def _examples(log: Log, runs: list[RunInfo]) -> Iterator[Json]:
    for id, its in groupby(sorted(runs, key=attrgetter("session", "run")), attrgetter("session")):
        chat = log.session(id)
        answers = _last_answers(stream_of(chat).at().history())
        yield from filter(None, (_example(chat, answers[r.run]) for r in its if r.run in answers))


def prompt_of(chat: Session, seq: int) -> tuple[Conversation, bool]:
    """What the model saw for the reply at `seq`, with secrets masked, and whether it is whole."""
    seen: Conversation
    try:
        seen = context = explain(chat, seq)
        exact = context.exact
        # The provider held the conversation, so the request has only its end.
        if isinstance(context, Captured) and reply_continued(context.settings):
            seen = history(chat, upto=seq - 1)
    except NotFound:
        seen, exact = history(chat, upto=seq - 1), True
    whole = exact and not any(isinstance(record.event, Erased | Damaged) for record in seen)
    records = list(map(redact_record, seen))
    # In a captured request, results know their calls only by id and order.
    if {r.event.call for r in records if isinstance(r.event, ToolResult)} == {None}:
        records = renumbered(records)
    return seen if records == list(seen) else Conversation(records), whole


def calls_after(records: list[Record], at: int) -> list[Record]:
    """The calls that the reply at index `at` made."""
    following = (records[index] for index in range(at + 1, len(records)))
    made = takewhile(lambda r: isinstance(r.event, ToolCall) and not r.event.direct, following)
    return list(made)


def tools_in(settings: Json) -> list[Json]:
    """The functions that a request in any format offers. A provider's own tools are left out."""
    return [
        _function(tool)
        for tool in tools_of(settings)
        if tool.get("name") and ("input_schema" in tool or tool.get("type") in (None, "function"))
    ]


def _last_answers(records: list[Record]) -> dict[int, list[Record]]:
    """By run, the last reply that says or calls anything, with its calls."""
    answers, first_in = {}, dict[int, int]()
    for at, record in enumerate(records):
        run = first_in.setdefault(record.run, restated_run(record.event) or record.run)
        if isinstance(record.event, Reply):
            calls = calls_after(records, at)
            if calls or record.event.text.strip():
                answers[run] = [record, *calls]
        elif isinstance(record.event, Erased) and record.event.tag == "reply":
            answers.pop(run, None)
    return answers


def _example(chat: Session, answer: list[Record]) -> Json | None:
    prompt, whole = prompt_of(chat, answer[0].seq)
    if not whole:
        return None
    # Rendering adds stand-ins for the results of its calls, which are no part of the answer.
    rendered = Conversation(map(redact_record, answer)).to("openai")["messages"]
    said = [message for message in rendered if message["role"] == "assistant"]
    stated = stream_of(chat).at(answer[0].seq).latest("settings")
    settings = redact(stated.event).data if stated and isinstance(stated.event, Settings) else {}
    tools = [{"type": "function", "function": function} for function in tools_in(settings)]
    return {"messages": prompt.to("openai")["messages"] + said, "tools": tools}


def _function(tool: Json) -> Json:
    schema = next(filter(None, map(tool.get, _JSON_SCHEMAS)), tool.get("parameters"))
    found = {key: tool.get(key) for key in ("name", "description", "strict")}
    return without_nulls(found | {"parameters": _json_schema(schema)})


def _json_schema(schema: Any) -> Any:
    """Gemini's own schemas have types in capitals, `nullable`, and perhaps keys in snake case."""
    if not isinstance(schema, dict):
        return [_json_schema(each) for each in schema] if isinstance(schema, list) else schema
    kind = schema.get("type")
    if not (str(kind).isupper() if kind else schema.keys() & {"anyOf", "any_of"}):
        return schema
    new = {re.sub("_(.)", lambda found: found[1].upper(), k): v for k, v in schema.items()}
    new.pop("propertyOrdering", None)
    if kind:
        kind = str(kind).lower()
        new["type"] = [kind, "null"] if new.pop("nullable", False) else kind
    if "properties" in new:
        new["properties"] = {k: _json_schema(v) for k, v in obj(new["properties"]).items()}
    return new | {key: _json_schema(new[key]) for key in ("items", "anyOf") if key in new}
