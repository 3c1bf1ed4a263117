"""The products whose own files are read, and those that are refused by name.

A reader is two functions. One says whether a JSON object is surely its product's, and the other
gives the conversations. To add a product, write these and list them here.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ...errors import InvalidInput
from ...formats.payloads import Json, kind_of, objs
from ..transcripts import Entry, Holder, Transcript
from . import chat_apps, claude_code, codex, frameworks


class Product(NamedTuple):
    recognises: Callable[[Any], bool]
    read: Callable[[Iterable[Entry]], Iterator[Transcript]]


# These are given a whole file's values.
_OF_FILES = (
    Product(claude_code.recognises, claude_code.read),
    Product(codex.recognises, codex.read),
    Product(chat_apps.is_chatgpt, chat_apps.read_chatgpt),
    Product(chat_apps.is_claude_ai, chat_apps.read_claude_ai),
)
# These are given one list of messages, wherever in a file it lies.
_OF_MESSAGES = (
    (frameworks.is_pydantic_ai, frameworks.read_pydantic_ai),
    (frameworks.is_bedrock, frameworks.read_bedrock),
)
# Keys near the start of a file that make it worth reading a long first value to its end.
CLUE = re.compile(
    r'"(?:mapping|chat_messages|parentUuid|resourceSpans|schema_version|invocation_?[iI]d)"\s*:'
)


def is_record(value: Any) -> bool:
    return isinstance(value, dict) and any(product.recognises(value) for product in _OF_FILES)


def of_file(first: Iterable[Any]) -> Product | None:
    """The product that wrote a file which begins with these values."""
    for value in (value for value in first if isinstance(value, dict)):
        _refuse_unread(value)
        if product := next((one for one in _OF_FILES if one.recognises(value)), None):
            return product
    return None


def of_messages(fields: Json, first: list[Json]) -> Callable[[Holder], Transcript] | None:
    """The reader for a list that begins with these messages, in an object with these fields."""
    for value in (fields, *first):
        _refuse_unread(value)
    return next((read for value in first for fits, read in _OF_MESSAGES if fits(value)), None)


def _refuse_unread(value: Json) -> None:
    """Refuse the known formats that have no reader. The general one would get them half right."""
    if "kernel_export" in value:
        raise InvalidInput(
            "it is an export of a log that has been reformatted. Import the original"
        )
    if name := _unread_format(value):
        raise InvalidInput(
            f"it is {name}, which is not read. Load it in Python, take "
            "`chat = kernel.open().session(id)`, and for each message call "
            '`chat.record({"role": role, "content": text})`'
        )


def _unread_format(value: Json) -> str | None:
    keys, events = value.keys(), [value, *objs(value.get("events"))[:1]]
    parts = map(kind_of, objs(value.get("parts") or value.get("content")))
    vercel_parts = any(kind.startswith(("tool-", "dynamic-tool", "step-start")) for kind in parts)
    signs = {
        "a Gemini CLI session": keys >= {"sessionId", "projectHash"},
        "a session of Google's ADK": any(
            "author" in event and event.keys() & {"invocation_id", "invocationId"}
            for event in events
        ),
        "a LibreChat export": keys >= {"isCreatedByUser", "messageId"}
        or keys >= {"conversationId", "endpoint", "exportAt"},
        "a list of Vercel AI SDK messages": vercel_parts or value.get("toolInvocations"),
        "an ATIF trajectory": str(value.get("schema_version")).startswith("ATIF"),
        "an OTLP trace": keys & {"resourceSpans", "resource_spans"},
        "the output of `llm logs`": keys >= {"datetime_utc", "conversation_id", "prompt"},
    }
    return next((name for name, found in signs.items() if found), None)
