"""The entries of one conversation, as events. One that cannot be read costs only itself."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from msgspec.structs import replace

from .. import formats
from ..error_rule import plainly_an_error
from ..errors import InvalidInput, LimitExceeded
from ..events import Event, Instructions, Reply, ToolResult, Usage, Wire
from ..formats import anthropic, langchain
from ..formats.openai import read_usage
from ..formats.payloads import Json, kind_of, obj, string
from ..formats.providers import certain_format
from ..formats.wire import stored_form
from . import branches, shapes, spellings
from .findings import Findings
from .transcripts import Entry, Holder, Item

_SAMPLE = 200
_SAMPLE_SIZE = 1 << 20
_LARGEST_REPLY = 1 << 23
_LISTS = {"openai-responses": "input", "gemini": "contents"}
# The keys under which a request holds its system prompt, and the format that reads each.
_PROMPTS = {
    "system": "anthropic",
    "system_prompt": "anthropic",
    "instructions": "openai-responses",
    "system_instruction": "gemini",
    "systemInstruction": "gemini",
    "config": "gemini",
}
_BESIDE_MESSAGES = ("response", "completion", "output", "answer", "choices", "system_message")


def format_of(holder: Holder) -> str:
    """The conversation's format. A plain message, which could be of any, is read in this one."""
    sample = [entry.value for entry in _spelled(first_entries(holder), Findings(""))]
    if sample and all(map(langchain.is_message, sample)):
        return "langchain"
    sample = [one for one in sample if shapes.is_entry(one) and not langchain.is_message(one)]
    request = {key: holder.fields[key] for key in ("system", "model") if key in holder.fields}
    with suppress(InvalidInput, LimitExceeded):
        found = formats.detect({**request, "messages": sample})
        plain = found == "openai" and not any(map(certain_format, sample))
        return "openai-responses" if plain and holder.list_key == "input" else found
    return "openai"


def items(holder: Holder, format: str, findings: Findings) -> Iterator[Item]:
    usual = format if format in formats.FORMATS else "openai"
    first = True
    for event in _prompt(holder, usual, findings):
        yield Item(holder.line, len(str(event)), event)
        first = False
    for what in _overlooked(holder):
        findings.lose_part(holder.line, what)
    entries = chain(branches.marked(holder, findings), _exchange(holder))
    for group in _groups(_spelled(entries, findings), usual):
        for event in _with_aside(_events(group, usual, findings), group, usual):
            if isinstance(event, Instructions) and event.inline == first:
                event = replace(event, inline=not first)
            yield group[0].item(event)
            first = False


def _with_aside(events: list[Event], group: list[Entry], usual: str) -> list[Event]:
    """The file's own keys are kept, and never sent. They give a model, usage or an error flag."""
    aside = {key: value for entry in group for key, value in (entry.aside or {}).items()}
    if not (aside and events):
        return events
    first: Any = events[0]
    wire = first.wire or Wire(usual, {})
    kept = {**wire.data, "aside": {**obj(wire.data.get("aside")), **stored_form(aside)}}
    first = replace(first, wire=Wire(wire.format, kept))
    if isinstance(first, Reply):
        model = first.model or string(aside.get("model"))
        first = replace(first, model=model, usage=first.usage or _usage(aside, model))
    elif isinstance(first, ToolResult) and string(first.output) and plainly_an_error(aside):
        first = replace(first, output=None, error=first.output)
    return [first, *events[1:]]


def _usage(aside: Json, model: str | None) -> Usage | None:
    if "prompt_tokens" in (counts := obj(aside.get("usage"))):
        return read_usage(aside, "prompt", "completion")
    # Claude counts its cache beside the input, and OpenAI inside it.
    if counts.keys() & {"cache_read_input_tokens", "cache_creation_input_tokens"}:
        return anthropic.read_usage(counts, model)
    return read_usage(aside, "input", "output") if "input_tokens" in counts else None


def _overlooked(holder: Holder) -> Iterator[str]:
    """What the holder has of the conversation outside its list."""
    read = [entry.value for entry in _exchange(holder)]
    for key in _BESIDE_MESSAGES:
        if (value := holder.fields.get(key)) and value not in read:
            yield f'"{key}" beside the messages. To import it, make it one of them'


def _exchange(holder: Holder) -> Iterator[Entry]:
    for key in ("request", "response"):
        payload = holder.fields.get(key)
        if isinstance(payload, dict) and shapes.is_entry(payload):
            yield Entry(holder.line, 0, payload)


def first_entries(holder: Holder) -> Iterator[Entry]:
    size = 0
    for entry in islice(chain(holder.entries, _exchange(holder)), _SAMPLE):
        yield entry
        if (size := size + entry.size) > _SAMPLE_SIZE:
            return


def _prompt(holder: Holder, usual: str, findings: Findings) -> list[Event]:
    for key, format in _PROMPTS.items():
        if (prompt := holder.fields.get(key)) is not None:
            format = "openai" if (format, usual) == ("anthropic", "openai") else format
            request = {key.removesuffix("_prompt"): prompt, _LISTS.get(format, "messages"): []}
            try:
                if events := formats.parse(request, format):
                    return events
            except InvalidInput as error:
                findings.lose(holder.line, f"the system prompt is unreadable: {cause(error)}")
    return []


def _spelled(entries: Iterable[Entry], findings: Findings) -> Iterator[Entry]:
    for entry in entries:
        value, time = spellings.split_time(entry.value)
        found, aside = [value], None
        if not langchain.is_message(value):
            value, aside = spellings.split_extras(value)
            try:
                found = spellings.messages(value)
            except InvalidInput as error:
                entry.lose(findings, str(error))
                continue
            if time is None:
                aside, time = spellings.split_time(aside)
            for key in spellings.with_content(value, aside, found):
                entry.lose_part(findings, unknown_part(key))
        entry = entry.timed(time, findings)
        yield from (entry._replace(value=message) for message in found[:-1])
        yield from (entry._replace(value=message, aside=aside) for message in found[-1:])


def _groups(entries: Iterable[Entry], usual: str) -> Iterator[list[Entry]]:
    """Each entry alone, except that the items or chunks of one response stay together."""
    group: list[Entry] = []
    kind, size = None, 0
    for entry in entries:
        previous, kind = kind, _piece_of(entry.value, usual)
        if group and (
            kind is None or kind != previous or size > _LARGEST_REPLY or entry.live != group[0].live
        ):
            yield group
            group, size = [], 0
        group.append(entry)
        size += entry.size
    if group:
        yield group


def _piece_of(message: Json, usual: str) -> str | None:
    if "candidates" in message:
        return "gemini"
    if shapes.is_item(message) or (usual == "openai-responses" and shapes.is_typed(message)):
        return None if kind_of(message).endswith("_output") else "openai-responses"
    if message.get("role") == "assistant":
        format = certain_format(message) or usual
        return format if format == "openai-responses" else None
    return None


def _events(group: list[Entry], usual: str, findings: Findings) -> list[Event]:
    try:
        events = _parse(group, usual)
    except (InvalidInput, LimitExceeded) as error:
        if len(group) == 1:
            group[0].lose(findings, cause(error))
            return []
    else:
        if langchain.is_message(group[0].value):
            for kind in langchain.unread(group[0].value):
                group[0].lose_part(findings, unknown_part(kind))
        return events
    readable = [entry for entry in group if _events([entry], usual, findings)]
    if len(readable) == len(group):
        return [event for entry in group for event in _parse([entry], usual)]
    return _events(readable, usual, findings) if readable else []


def _parse(group: list[Entry], usual: str) -> list[Event]:
    first = group[0].value
    if langchain.is_message(first):
        return langchain.message_events(first)
    if len(group) == 1 and shapes.is_payload(first):
        return formats.parse(first)
    if usual != "openai-responses" and not shapes.is_entry(first):
        raise InvalidInput("the entry is not a message: it has no known role")
    values = [entry.value for entry in group]
    format = next(filter(None, map(certain_format, values)), None)
    if format is None and usual != "openai":
        # A plain message among Gemini's contents, say, is not theirs.
        with suppress(InvalidInput):
            return formats.parse(values, usual)
    return formats.parse(values, format)


def unknown_part(kind: object) -> str:
    return f'a part of the message that is not understood: "{kind!s:.60}"'


def cause(error: Exception) -> str:
    """The error's first sentence: its advice is for a caller of `record`."""
    cause = str(error).partition(". ")[0].rstrip(".")
    return cause[:1].lower() + cause[1:]
