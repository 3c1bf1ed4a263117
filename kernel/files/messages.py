"""The conversations in JSON, as events. An entry that cannot be read costs only itself."""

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
from . import products, rows, shapes
from .json_reader import Cursor, JsonReader
from .sources import Text
from .times import split_time
from .transcripts import Entry, Findings, Holder, Item, Transcript, cause, only

# Which product wrote a file is told from so many of its values.
_FIRST_VALUES = 20
# A list's format is told from its first entries, up to this number and size.
_SAMPLE = 200
_SAMPLE_SIZE = 1 << 20
_LARGEST_REPLY = 1 << 23
_RESPONSES = "openai-responses"
_LISTS = {_RESPONSES: "input", "gemini": "contents"}
# The keys under which a request holds its system prompt, and the format that reads each.
_PROMPTS = {
    "system": "anthropic",
    "system_prompt": "anthropic",
    "instructions": _RESPONSES,
    "system_instruction": "gemini",
    "systemInstruction": "gemini",
    "config": "gemini",
}
_BESIDE_MESSAGES = ("response", "completion", "output", "answer", "choices", "system_message")


def in_json(text: Text) -> Iterator[Transcript]:
    """The conversations of a known product's file, or else of any lists of messages in it."""
    preview = text.preview()
    pieces = preview.pieces()
    start = list(islice(pieces, 2))
    # A first value that is longer may be the whole file, so it is read on only if it has a clue.
    ahead = Cursor(chain(start, pieces if products.CLUE.search("".join(start)) else ()), text.limit)
    first = islice(JsonReader(ahead, preview.findings, products.is_record).values(), _FIRST_VALUES)
    product = products.of_file(entry.value for entry in first)
    cursor = Cursor(text.pieces(), text.limit)
    if product is None:
        return in_holders(JsonReader(cursor, text.findings, shapes.is_or_holds_messages).holders())
    text.findings.recognised = True
    values = JsonReader(cursor, text.findings, product.recognises).values()
    what = "a message: it is no JSON object"
    return product.read(only(values, lambda value: isinstance(value, dict), what))


def in_holders(holders: Iterable[Holder]) -> Iterator[Transcript]:
    for holder in holders:
        name = shapes.name_of(holder.fields) or holder.key or None
        if read := products.of_messages(holder.fields, [entry.value for entry in _sample(holder)]):
            conversation = read(holder)
            yield conversation._replace(name=name or conversation.name)
            continue
        for at, (session, own) in enumerate(rows.by_session(holder)):
            if (entries := rows.with_branches(own, session or name)) is not None:
                # While a list held only its first session, that went under the list's own name.
                formerly = (name or "") if session and at == 0 else None
                format = _format_of(own)
                items = _items(own, entries, format if format in formats.FORMATS else "openai")
                yield Transcript(session or name, format, items, formerly=formerly)


def _format_of(holder: Holder) -> str:
    """The conversation's format. A plain message, which could be of any, is read in this one."""
    unreported = Findings()
    quiet = (entry._replace(findings=unreported) for entry in _sample(holder))
    sample = [entry.value for entry in _respelled(quiet)]
    if sample and all(map(langchain.is_message, sample)):
        return "langchain"
    sample = [one for one in sample if shapes.is_entry(one) and not langchain.is_message(one)]
    request = {key: holder.fields[key] for key in ("system", "model") if key in holder.fields}
    with suppress(InvalidInput, LimitExceeded):
        found = formats.detect({**request, "messages": sample})
        plain = found == "openai" and not any(map(certain_format, sample))
        return _RESPONSES if plain and holder.list_key == "input" else found
    return "openai"


def _items(holder: Holder, entries: Iterable[Entry], usual: str) -> Iterator[Item]:
    prompt, exchange = _prompt(holder, usual), _exchange(holder)
    yield from (Item(holder.line, len(str(event)), event) for event in prompt)
    for key in _BESIDE_MESSAGES:
        if (value := holder.fields.get(key)) and value not in [entry.value for entry in exchange]:
            what = f'"{key}" beside the messages. To import it, make it one of them'
            holder.findings.lose_part(holder.line, what)
    first = not prompt
    for group in _groups(_respelled(chain(entries, exchange)), usual):
        for event in _with_aside(_events(group, usual), group, usual):
            if isinstance(event, Instructions):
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


def _exchange(holder: Holder) -> list[Entry]:
    """The request and the response, if the holder is `{"request": ..., "response": ...}`."""
    payloads = filter(shapes.is_entry, map(holder.fields.get, ("request", "response")))
    return [Entry(holder.findings, holder.line, 0, payload) for payload in payloads]


def _sample(holder: Holder) -> Iterator[Entry]:
    size = 0
    for entry in islice(chain(holder.entries, _exchange(holder)), _SAMPLE):
        yield entry
        if (size := size + entry.size) > _SAMPLE_SIZE:
            return


def _prompt(holder: Holder, usual: str) -> list[Event]:
    for key, format in _PROMPTS.items():
        if (prompt := holder.fields.get(key)) is not None:
            format = "openai" if (format, usual) == ("anthropic", "openai") else format
            request = {key.removesuffix("_prompt"): prompt, _LISTS.get(format, "messages"): []}
            try:
                if events := formats.parse(request, format):
                    return events
            except InvalidInput as error:
                reason = f"the system prompt is unreadable: {cause(error)}"
                holder.findings.lose(holder.line, reason)
    return []


def _respelled(entries: Iterable[Entry]) -> Iterator[Entry]:
    """An entry for each message as a provider has it, with the time and the own keys set apart."""
    for entry in entries:
        value, time = split_time(entry.value)
        found, aside = [value], None
        if not langchain.is_message(value):
            value, aside = shapes.split_extras(value)
            try:
                found = shapes.respelled(value)
            except InvalidInput as error:
                entry.lose(str(error))
                continue
            if time is None:
                aside, time = split_time(aside)
            for key in shapes.unread_keys(value, aside, found):
                entry.lose_unknown(key)
        entry = entry.timed(time)
        yield from (entry._replace(value=message) for message in found[:-1])
        yield from (entry._replace(value=message, aside=aside) for message in found[-1:])


def _groups(entries: Iterable[Entry], usual: str) -> Iterator[list[Entry]]:
    """Each entry alone, except that the items or chunks of one response stay together."""
    group: list[Entry] = []
    kind, size = None, 0
    for entry in entries:
        previous, kind = kind, _piece_of(entry.value, usual)
        continues = kind is not None and kind == previous and size <= _LARGEST_REPLY
        if group and not (continues and entry.live == group[0].live):
            yield group
            group, size = [], 0
        group.append(entry)
        size += entry.size
    if group:
        yield group


def _piece_of(message: Json, usual: str) -> str | None:
    """The format of the response that this may be one piece of."""
    if "candidates" in message:
        return "gemini"
    if shapes.is_item(message) or (usual == _RESPONSES and shapes.is_typed(message)):
        stands_alone = kind_of(message).endswith("_output") or langchain.is_message(message)
        return None if stands_alone else _RESPONSES
    is_reply = message.get("role") == "assistant" and kind_of(message) != "chat"
    return _RESPONSES if is_reply and (certain_format(message) or usual) == _RESPONSES else None


def _events(group: list[Entry], usual: str) -> list[Event]:
    """If the group cannot be read as a whole, the entries that spoil it are left out."""
    try:
        return _parse(group, usual)
    except (InvalidInput, LimitExceeded) as error:
        if len(group) == 1:
            group[0].lose(cause(error))
            return []
    readable = [entry for entry in group if _events([entry], usual)]
    if len(readable) == len(group):
        return [event for entry in group for event in _parse([entry], usual)]
    return _events(readable, usual) if readable else []


def _parse(group: list[Entry], usual: str) -> list[Event]:
    first = group[0].value
    if langchain.is_message(first):
        events = langchain.message_events(first)
        for kind in langchain.unread(first):
            group[0].lose_unknown(kind)
        return events
    if len(group) == 1 and shapes.is_payload(first):
        return formats.parse(first)
    if usual != _RESPONSES and not shapes.is_entry(first):
        raise InvalidInput("the entry is not a message: it has no known role")
    values = [entry.value for entry in group]
    format = next(filter(None, map(certain_format, values)), None)
    if format is None and usual != "openai":
        # A plain message among Gemini's contents, say, is not theirs.
        with suppress(InvalidInput):
            return formats.parse(values, usual)
    return formats.parse(values, format)
