"""The rules by which a request was written under a receipt of version 1.

Stored logs hold such receipts, and `projections.explain` rebuilds their requests exactly, so
nothing here may change. Code that shapes a request is handed the receipt's version, and uses what
is here when that is `VERSION`. The shortener and the summariser of version 1 are the present ones
with these weights, and without the steps that keep a log's outcome and the user's standing rules.
"""

import json
import re
import string

from msgspec.structs import replace

from .events import Done, Event, Record, Reply, ToolCall

VERSION = 1

# Logs of version 1 hold this in place of `Done`. No model wrote it.
_DONE = Reply("", stop="end")

NEVER_RAN = "This call never ran, so it has no result."
MAY_HAVE_RUN = (
    "This call may have run, but no result was recorded. Check its effect before repeating it."
)
WEIGHTS: list[tuple[bytes | range, int]] = [
    (range(0x80), 100),
    (string.ascii_letters.encode(), 31),
    (string.digits.encode(), 122),
    (string.punctuation.encode(), 53),
    (b" ", 10),
    (b"\n\r\t", 40),
    (range(0xC0, 0xF0), 120),
    (range(0xF0, 0x100), 250),
]
_ERROR_OPENING = re.compile(
    r"\s*(?:(?:Error|ERROR)(?![\w-])|error\s*:|Traceback\b|[\w.]*[a-zA-Z](?:Error|Exception):)"
)


def plainly_an_error(text: str) -> bool:
    if _ERROR_OPENING.match(text):
        return True
    if '"error"' not in text or not text.lstrip().startswith("{"):
        return False
    try:
        return bool(json.loads(text).get("error"))
    except (ValueError, RecursionError):
        return False


def as_meant(event: Event) -> Event:
    """The event, or `Done` for the reply that stands in for it."""
    return Done() if event == _DONE else event


def as_read(record: Record) -> Record:
    """The record without the fields that a digest of version 1 leaves out."""
    if isinstance(event := record.event, ToolCall):
        return replace(record, event=replace(event, afterwards=False, guarded=None))
    if not isinstance(event, Reply):
        return record
    receipt = event.receipt and replace(event.receipt, version=VERSION, read_result=False)
    usage = event.usage and replace(event.usage, cache_write_1h=0, inner=())
    known = event.text, event.reasoning, event.model, usage, event.stop, event.media, receipt
    return replace(record, event=Reply(*known, event.wire))
