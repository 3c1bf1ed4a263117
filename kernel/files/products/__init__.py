"""The registry of the products whose own files are read.

A reader is a module with two functions. `recognises(value)` says whether one JSON object is surely
its product's, and `read(entries, fields, findings)` yields the conversations. To add a product,
write such a module and list it here.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from ...formats.payloads import Json
from ..findings import Findings
from ..transcripts import Entry, Transcript
from . import bedrock, chatgpt, claude_ai, claude_code, codex, pydantic_ai
from .unread import refuse_known


class Product(Protocol):
    def recognises(self, value: Json) -> bool: ...

    def read(
        self, entries: Iterable[Entry], fields: Json, findings: Findings
    ) -> Iterator[Transcript]: ...


# These are given a whole file's values.
_OF_FILES: tuple[Product, ...] = (claude_code, codex, chatgpt, claude_ai)
# These are given one list of messages, wherever it lies, and the fields of the object around it.
_OF_MESSAGES: tuple[Product, ...] = (pydantic_ai, bedrock)
# Keys near the start of a file that make it worth reading a long first value to its end.
CLUE = re.compile(
    r'"(?:mapping|chat_messages|parentUuid|resourceSpans|schema_version|invocation_?[iI]d)"\s*:'
)


def is_record(value: Any) -> bool:
    return _first_to_recognise(_OF_FILES, value) is not None


def of_file(first: Iterable[Any]) -> Product | None:
    """The product that wrote a file which begins with these values."""
    for value in first:
        refuse_known(value)
        if product := _first_to_recognise(_OF_FILES, value):
            return product
    return None


def of_messages(fields: Json, first: list[Json]) -> Product | None:
    for value in (fields, *first):
        refuse_known(value)
    return next(filter(None, (_first_to_recognise(_OF_MESSAGES, value) for value in first)), None)


def _first_to_recognise(products: Iterable[Product], value: Any) -> Product | None:
    return next((p for p in products if isinstance(value, dict) and p.recognises(value)), None)
