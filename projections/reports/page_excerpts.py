"""The conversation around a failure, cut down to what a reader can take in."""

import json
from itertools import islice, takewhile

from msgspec import Struct
from msgspec.structs import replace

from kernel import events as e
from kernel.events import tag_of
from kernel.journal.journal import Journal
from kernel.journal.stream import Stream
from kernel.redaction.masking import mask, redact

from .failure_groups import Example, FailureGroup

_BEFORE, _AFTER = 6, 3
_SEARCHED = 200
_KEPT = 600
_READ = 8000  # far more than is kept, so that a secret is masked before it can be cut in two


class Line(Struct, frozen=True):
    """One event. `after_gap` says that steps before it were left out."""

    role: str
    text: str
    marked: bool
    after_gap: bool = False


def with_excerpts(
    journal: Journal, groups: list[FailureGroup]
) -> list[tuple[FailureGroup, list[Line]]]:
    return [(group, _around(journal, group.examples[0])) for group in groups]


def _around(journal: Journal, example: Example) -> list[Line]:
    """The run's user turn, the steps that led to the example, and those that came of it."""
    stream = Stream(journal, example.session)
    earlier: list[e.Record] = []
    for record in islice(stream.read(upto=example.seq, backward=True), _SEARCHED):
        if record.seq == example.seq or _is_step(record):
            earlier.append(record)
        if tag_of(record.event) == "user":
            break
    following = stream.read(example.seq, example.seq + _SEARCHED, page=16)
    same_run = takewhile(lambda record: tag_of(record.event) != "user", following)
    shown = [*reversed(earlier[: _BEFORE + 1]), *islice(filter(_is_step, same_run), _AFTER)]
    lines = [_line(record, example) for record in shown]
    left_out = earlier[_BEFORE + 1 :]
    if left_out:
        has_turn = tag_of(left_out[-1].event) == "user"
        lines[0] = replace(lines[0], after_gap=len(left_out) > has_turn)
        if has_turn:
            lines.insert(0, _line(left_out[-1], example))
    return lines


def _is_step(record: e.Record) -> bool:
    if isinstance(record.event, e.Reply):
        return bool(record.event.text or record.event.media)
    return tag_of(record.event) in ("user", "reply", "tool_call", "tool_result", "failure")


def _line(record: e.Record, example: Example) -> Line:
    role, text = _words(record.event)
    text = mask(text[:_READ]).strip()
    if len(text) > _KEPT:
        # The end of a traceback is what explains it.
        whole = role in ("error", "failure") and len(text) < _READ // 2
        text = f"{text[: _KEPT // 2]} … {text[-_KEPT // 2 :]}" if whole else f"{text[:_KEPT]} …"
    media = [f"[{item.kind}]" for item in getattr(record.event, "media", ())]
    text = " ".join(filter(None, [text, *media])) or "(empty)"
    return Line(role, text, record.seq == example.seq)


def _words(event: e.Event) -> tuple[str, str]:
    match event:
        case e.UserTurn():
            return "user", event.text
        case e.Reply():
            return "assistant", event.text
        case e.ToolCall():
            # Redacted as an event, since some secrets are known only by the name of their field.
            given = redact(replace(event, wire=None)).arguments
            text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            return "call", f"{event.name} {text}"
        case e.ToolResult():
            return "error" if event.failed else "result", redact(replace(event, wire=None)).text
        case e.Failure():
            return "failure", event.error or event.error_type or ""
    return "event", f"({event.__struct_config__.tag})"
