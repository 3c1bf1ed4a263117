"""From a session to spans: one for each run, and under it one for each model call and tool call.

Their attributes follow version 1.41.1 of OpenTelemetry's GenAI conventions. All text is masked.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from itertools import chain, islice
from typing import Any, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from kernel import events as e
from kernel.events import Event, Record, call_of, tag_of
from kernel.folds import meaning, restated_run
from kernel.formats import Json, mention, obj
from kernel.journal import Stream, origin, undamaged
from kernel.log import Session, stream_of
from kernel.receipts_v1 import as_meant
from kernel.redaction import mask, redact

from ..conversation import Conversation, events_of
from ..dataset import calls_after, prompt_of, tools_in
from ..reports.runs import RunInfo
from ..reports.tables import micros

# A value of None is not sent.
Attributes: TypeAlias = dict[str, Any]
RunKey: TypeAlias = tuple[str, int]

_STEPS = {"user", "reply", "tool_call", "tool_started", "tool_result", "failure", "late", "score"}
_BY_FORMAT = {"openai-responses": "openai", "gemini": "gcp.gemini"}
_BY_MODEL = {"claude": "anthropic", "gemini": "gcp.gemini", "gpt": "openai"}
_SAMPLING = {
    "temperature": ("temperature",),
    "top_p": ("top_p", "topP"),
    "top_k": ("top_k", "topK"),
    "seed": ("seed",),
    "max_tokens": ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens"),
}
_FINISH = {"end": "stop", "tool_calls": "tool_call", "refusal": "content_filter"}
_ROLES = {e.Instructions: "system", e.UserTurn: "user", e.Reply: "assistant"}


class SpanPlace(Struct, frozen=True):
    """Where spans go: in a `trace`, under a span, in the runs of these `turns`, done by `agent`."""

    trace: int | None = None
    under: int | None = None
    turns: tuple[Record, ...] = ()
    agent: str | None = None

    @property
    def runs(self) -> set[RunKey]:
        return {(turn.session, turn.run) for turn in self.turns}


class Span(Struct, frozen=True):
    """Times are in microseconds. `last` is the latest record that it tells of.

    One that is `open` is a run or a call that has not ended. `content` gives the attributes that
    hold text, and `error` is the message of a failed span, which is text too.
    """

    name: str
    id: int
    place: SpanPlace
    start: int
    end: int
    last: Record
    attributes: Attributes
    content: Callable[[], Attributes] = dict
    error: str | None = None
    open: bool = False
    scores: tuple[Record, ...] = ()


def spans_of(
    chat: Session, run_of: Callable[[Record], RunInfo | None], after: int = 0
) -> Iterator[Span]:
    """The spans of the session's own records. What a fork shares is its parent's to send."""
    stream = stream_of(chat)
    outer = _place_of_session(stream)
    steps, settings = _steps(stream, after)
    for records in steps.values():
        turn, place = records[0], outer
        if tag_of(turn.event) == "user" and (run := run_of(turn)):
            place = _inside(outer, turn)
            if turn.session == chat.id and any(type(r.event) is not e.Erased for r in records):
                yield _run(run, records, replace(outer, trace=place.trace, turns=place.turns))
        elif outer.trace is None:
            continue
        calls: dict[int, list[Record]] = {}
        for at, record in enumerate(records):
            if isinstance(record.event, e.ToolCall):
                calls[record.seq] = [record]
            elif (seq := call_of(record.event)) in calls:
                calls[seq].append(record)
            elif record.seq in settings and record.session == chat.id:
                made = [call.event for call in calls_after(records, at)]
                yield _model_call(chat, record, made, settings[record.seq], place)
        for its in calls.values():
            if its[-1].session == chat.id and type(its[-1].event) is not e.Erased:
                yield _tool_call(its, calls, place)


def turn_of(stream: Stream, run: int, before: int) -> Record | None:
    """The user turn that first began a run. In a fork it may be the parent's."""
    for record in stream.read(upto=before, backward=True) if run else ():
        if record.run == run and tag_of(record.event) == "user":
            if not (first_in := restated_run(record.event)):
                return record
            run = first_in
    return None


def _steps(stream: Stream, after: int) -> tuple[dict[int, list[Record]], dict[int, Json]]:
    """Each run's records, undone ones too, and by seq the settings of each model call."""
    steps: dict[int, list[Record]] = {}
    settings: dict[int, Json] = {}
    stated: Json = {}
    # The settings that each request changed, and the run that each restated run repeats.
    varied: dict[int | None, Json] = {}
    first_in: dict[int, int] = {}
    run_of_call: dict[int | None, int] = {}
    settings_before = islice(stream.read(upto=after, backward=True, topic="settings", page=1), 1)
    for record in undamaged(chain(settings_before, stream.read(after))):
        event = as_meant(record.event)
        if isinstance(event, e.Settings):
            stated = redact(event).data
        elif isinstance(event, e.Request):
            varied[record.seq] = event.settings or {}
        elif again := restated_run(event):
            if isinstance(event, e.UserTurn):
                first_in[record.run] = again
        elif tag_of(event) in _STEPS:
            run = event.run if isinstance(event, e.Late | e.Score) else record.run
            run = run_of_call.get(call_of(event), first_in.get(run, run))
            steps.setdefault(run, []).append(record)
            if isinstance(event, e.ToolCall):
                run_of_call[record.seq] = run
            elif _outcome(event):
                settings[record.seq] = stated | varied.get(getattr(event, "request", None), {})
    return steps, settings


def _outcome(event: Event) -> e.Reply | e.Failure | None:
    """How a model call ended, if that is what the event tells. Only capture sees one fail."""
    outcome = (event.reply or event.failure) if isinstance(event, e.Late) else event
    if isinstance(outcome, e.Failure):
        return outcome if outcome.request is not None or outcome.status else None
    return outcome if isinstance(outcome, e.Reply) else None


def _id(record: Record, size: int = 8) -> int:
    """The same in every copy of the log. The time tells apart logs that use the same names."""
    name = f"{size} {record.seq} {micros(record.at)} {record.session}"
    return int.from_bytes(sha256(name.encode()).digest()[:size])


def _inside(outer: SpanPlace, turn: Record) -> SpanPlace:
    return SpanPlace(outer.trace or _id(turn, 16), _id(turn), (*outer.turns, turn))


def _place_of_session(stream: Stream) -> SpanPlace:
    """A child's runs go under the call, or else the run, that began it."""
    if (begun_by := origin(stream.now())) is None:
        return SpanPlace()
    parent = Stream(stream.journal, begun_by.session)
    if not ((link := parent.record(begun_by.seq)) and isinstance(child := link.event, e.Child)):
        return SpanPlace()
    place = _place_of_session(parent)
    if turn := turn_of(parent, child.run, link.seq):
        place = _inside(place, turn)
    call = parent.record(child.call or 0) if place.trace else None
    return SpanPlace(place.trace, _id(call) if call else place.under, place.turns, child.name)


def _run(run: RunInfo, records: list[Record], place: SpanPlace) -> Span:
    events = [record.event for record in records]
    reply = next((event for event in reversed(events) if isinstance(event, e.Reply)), None)
    found: Attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.provider.name": _provider(reply, {}),
        "gen_ai.agent.name": place.agent,
        "kernel.run": run.run,
        "kernel.run.status": run.status,
        "kernel.run.undone": run.undone or None,
        **{f"kernel.tag.{mask(name)}": value for name, value in run.tags.items()},
    }
    error = None
    if run.status == "failed":
        failures = (event.failure if isinstance(event, e.Late) else event for event in events[::-1])
        failure = next((event for event in failures if isinstance(event, e.Failure)), None)
        found["error.type"] = (failure and failure.error_type) or "_OTHER"
        error = failure.error if failure else None

    def content() -> Attributes:
        answer: list[Event] = [redact(reply)] if reply and run.status == "completed" else []
        return _of_content([redact(events[0])], answer, {})

    start = micros(records[0].at)
    return Span(
        f"invoke_agent {place.agent or ''}".strip(),
        _id(records[0]),
        place,
        start,
        start + round(run.duration * 1e6),
        records[-1],
        found,
        content,
        error,
        open=run.status == "unfinished",
        scores=tuple(record for record in records if isinstance(record.event, e.Score)),
    )


def _model_call(
    chat: Session, record: Record, calls: list[Event], settings: Json, place: SpanPlace
) -> Span:
    late = record.event if isinstance(record.event, e.Late) else None
    outcome = _outcome(record.event)
    assert outcome
    reply = outcome if isinstance(outcome, e.Reply) else e.Reply("")
    found, error = _of_model_call(reply, settings), None
    end = micros(record.at)
    if isinstance(outcome, e.Failure):
        found["error.type"], error = outcome.error_type or "_OTHER", outcome.error
        found["http.response.status_code"] = outcome.status or None
    elif meaning(reply.stop).failed:
        found["error.type"] = reply.stop

    def content() -> Attributes:
        # A late reply's worker had been replaced, and the log does not say what it had sent.
        prompt = None if late else prompt_of(chat, record.seq)[0]
        seen = _as_sent(prompt, bool(outcome.request)) if prompt else ()
        answer = [] if error else [reply, *(late.calls if late else calls)]
        return _of_content(seen, [*map(redact, answer)], settings)

    name = f"chat {found['gen_ai.request.model'] or ''}".strip()
    return Span(
        name, _id(record), place, _before(end, reply.duration), end, record, found, content, error
    )


def _tool_call(records: list[Record], calls: dict[int, list[Record]], place: SpanPlace) -> Span:
    """`records` are a call, its claims and its results. The first result is the one that counts."""
    call = records[0].event
    assert isinstance(call, e.ToolCall)
    last = next((r for r in records if isinstance(r.event, e.ToolResult)), records[-1])
    result = last.event if isinstance(last.event, e.ToolResult) else None
    found: Attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": call.name,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": call.id,
        "kernel.call.unanswered": result is None or None,
    }
    error = None
    if result and result.failed:
        found["error.type"], error = result.error_type or "_OTHER", redact(result).text
    claimed = [r for r in records if isinstance(r.event, e.ToolStarted) and r.seq <= last.seq]
    start, end = micros((claimed or records[:1])[-1].at), micros(last.at)
    if result and result.duration is not None:
        start = _before(end, result.duration)
    if call.parent in calls:
        place = replace(place, under=_id(calls[call.parent][0]))

    def content() -> Attributes:
        answer = _result_text(redact(result)) if result and not result.failed else None
        arguments = _as_json(redact(call).arguments)
        return {"gen_ai.tool.call.arguments": arguments, "gen_ai.tool.call.result": answer}

    name, id = f"execute_tool {call.name}", _id(records[0])
    return Span(name, id, place, start, end, last, found, content, error, open=result is None)


def _before(end: int, seconds: float | None) -> int:
    return end - round(min(max(seconds or 0, 0), 1e9) * 1e6)


def _provider(reply: e.Reply | None, settings: Json) -> str:
    """By the model's name or, failing that, by the format in which it answered."""
    model = (reply and reply.model) or str(settings.get("model"))
    format = reply.wire.format if reply and reply.wire else ""
    named = (name for word, name in _BY_MODEL.items() if word in model)
    spoken = format if format in ("openai", "anthropic") else _BY_FORMAT.get(format, "unknown")
    return next(named, spoken)


def _of_model_call(reply: e.Reply, settings: Json) -> Attributes:
    asked = settings.get("model")
    found: Attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _provider(reply, settings),
        "gen_ai.request.model": asked if isinstance(asked, str) else reply.model,
        "gen_ai.response.model": reply.model,
        "gen_ai.response.id": reply.id,
        "gen_ai.response.finish_reasons": reply.stop and [_FINISH.get(reply.stop, reply.stop)],
    }
    given = settings | obj(settings.get("config")) | obj(settings.get("generationConfig"))
    for name, keys in _SAMPLING.items():
        numbers = (given[key] for key in keys if type(given.get(key)) in (int, float))
        found[f"gen_ai.request.{name}"] = next(numbers, None)
    if usage := reply.usage:
        found |= {
            "gen_ai.usage.input_tokens": usage.input,
            "gen_ai.usage.output_tokens": usage.output,
            "gen_ai.usage.cache_read.input_tokens": usage.cached or None,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning or None,
            # Later conventions renamed it, and collectors know one name or the other.
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write or None,
            "gen_ai.usage.cache_write.input_tokens": usage.cache_write or None,
        }
    return found


def _as_sent(prompt: Conversation, captured: bool) -> Iterator[Event]:
    """The prompt's events, each result with its call's id. A captured one is left unrepaired."""
    ids = {record.seq: record.event.id for record in prompt if isinstance(record.event, e.ToolCall)}
    for event in (record.event for record in prompt) if captured else events_of(prompt):
        if isinstance(event, e.ToolResult):
            event = replace(event, id=ids.get(call_of(event) or 0, event.id))
        yield event


def _of_content(seen: Iterable[Event], answer: list[Event], settings: Json) -> Attributes:
    """The attributes that hold text. `answer` is a reply and its calls, or nothing."""
    given, said = _messages(seen), _messages(answer)
    system = given.pop(0)["parts"] if given and given[0]["role"] == "system" else None
    if said and isinstance(reply := answer[0], e.Reply):
        stop = reply.stop or ("tool_calls" if answer[1:] else "end")
        said[0]["finish_reason"] = "error" if meaning(stop).failed else _FINISH.get(stop, stop)
    found = {
        "gen_ai.system_instructions": system,
        "gen_ai.input.messages": given,
        "gen_ai.output.messages": said,
        "gen_ai.tool.definitions": [{"type": "function", **tool} for tool in tools_in(settings)],
    }
    return {name: _as_json(value) for name, value in found.items() if value}


def _as_json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _result_text(result: e.ToolResult) -> str:
    return "\n".join(filter(None, [result.text, *map(mention, result.media)]))


def _messages(events: Iterable[Event]) -> list[Json]:
    messages: list[Json] = []
    for event in events:
        if isinstance(event, e.Instructions | e.UserTurn | e.Reply):
            texts = [("reasoning", getattr(event, "reasoning", None)), ("text", event.text)]
            texts += [("text", mention(media)) for media in getattr(event, "media", ())]
            parts = [{"type": kind, "content": text} for kind, text in texts if text]
            messages.append({"role": _ROLES[type(event)], "parts": parts})
        elif isinstance(event, e.ToolCall) and messages:
            call = {"id": event.id, "name": event.name, "arguments": event.arguments}
            messages[-1]["parts"].append({"type": "tool_call", **call})
        elif isinstance(event, e.ToolResult):
            result = {"type": "tool_call_response", "id": event.id, "response": _result_text(event)}
            messages.append({"role": "tool", "parts": [result]})
    return messages
