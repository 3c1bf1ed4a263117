"""What the model saw for a reply, and how that differs from the request before."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from os.path import commonprefix
from typing import Any, NamedTuple

from msgspec import Struct

from kernel.errors import NotFound
from kernel.events import Record
from kernel.formats import FORMATS
from kernel.formats.settings import reply_continued
from kernel.log import Session, stream_of
from kernel.redaction.masking import redact_data

from ..contexts.assembly import Context, Part
from ..contexts.explain import Captured, explain
from .steps import Step, as_json, step_of

_SEARCHED = 2000
# Settings that name the reply before, and so differ in every request.
_POINTERS = ("previous_response_id", "thread")
# Characters shown ahead of the first one that differs, and from that one on.
_LEAD, _SHOWN = 60, 220


class Change(NamedTuple):
    """Two texts from a little ahead of where they part. `same` is the start that they share."""

    name: str
    same: str
    before: str
    now: str


class SinceBefore(Struct):
    """How a request differs from the one before, which was made for the event at `seq`.

    Their first `shared` messages are equal, and `broken` is the first of the old ones that changed.
    `causes` are the parts that are newly cut or added. A request that `follows` a response which
    the provider keeps repeats no message, and so breaks nothing.
    """

    seq: int
    exact: bool
    settings: list[Change]
    shared: int
    added: int
    broken: Change | None
    causes: list[Part]
    follows: bool


class Seen(Struct):
    """`request` is masked JSON. Each of the `parts` has the step that was sent for it, if any."""

    reply: Step
    context: Context
    format: str
    settings: dict[str, str]
    request: str
    parts: list[tuple[Part, Step | None]]
    changes: SinceBefore | None


def seen_for(chat: Session, record: Record, format: str | None) -> Seen:
    """With no `format`, the request is written in the one that the log points to."""
    context = explain(chat, record.seq)
    wire = getattr(record.event, "wire", None)
    own = getattr(context, "format", wire.format if wire and wire.format in FORMATS else "openai")
    format = format or own
    return Seen(
        step_of(record),
        context,
        format,
        _settings(context),
        as_json(redact_data(context.settings | context.to(format))),
        list(_parts(context)),
        _changes(chat, record.seq, context, own),
    )


def _settings(context: Context) -> dict[str, str]:
    return {name: as_json(value, None) for name, value in redact_data(context.settings).items()}


def _parts(context: Context) -> Iterator[tuple[Part, Step | None]]:
    steps = [step_of(record) for record in context]
    if isinstance(context, Captured):
        yield from zip(context.parts, steps, strict=True)
        return
    by_seq = {step.record.seq: step for step in steps}
    # Notes, the summary and what was recalled are no events, and come in this order.
    inserted = (step for step in steps if not step.record.seq)
    for part in context.parts:
        if part.fate == "dropped":
            yield part, None
        elif part.fate in ("added", "summarised"):
            yield part, next(inserted, None)
        else:
            yield part, by_seq.get(part.first or 0)


def _changes(chat: Session, seq: int, now: Context, format: str) -> SinceBefore | None:
    for record in islice(stream_of(chat).read(upto=seq - 1, backward=True), _SEARCHED):
        if getattr(record.event, "receipt", None) or getattr(record.event, "request", None):
            with suppress(NotFound):
                return _compared(record.seq, explain(chat, record.seq), now, format)
    return None


def _compared(seq: int, before: Context, now: Context, format: str) -> SinceBefore:
    was, has = _settings(before), _settings(now)
    settings = [
        _change(name, was.get(name, "(not set)"), has.get(name, "(not set)"))
        for name in was | has
        if name not in _POINTERS and before.settings.get(name) != now.settings.get(name)
    ]
    old, new = _messages(before, format), _messages(now, format)
    written = [[json.dumps(each, sort_keys=True) for each in one] for one in (old, new)]
    shared, broken = len(commonprefix(written)), None  # noqa: RUF071
    if shared < len(old):
        texts = [
            as_json(redact_data(one[shared]), None) if one[shared:] else "" for one in (old, new)
        ]
        broken = _change(f"message {shared + 1}", *texts)
    causes = [part for part in now.parts if part.fate != "kept" and part not in before.parts]
    exact, follows = before.exact and now.exact, bool(reply_continued(now.settings))
    return SinceBefore(seq, exact, settings, shared, len(new) - shared, broken, causes, follows)


def _messages(context: Context, format: str) -> list[Any]:
    """In the order in which a provider reads them: the system prompt first."""
    request = _without_cache_marks(context.to(format))
    listed = next((key for key in ("messages", "input", "contents") if key in request), "")
    messages = request.pop(listed, [])
    return [*([request] if request else []), *(messages if type(messages) is list else [messages])]


def _without_cache_marks(value: Any) -> Any:
    """Programs move Anthropic's mark to the last message each time, which breaks nothing."""
    if isinstance(value, dict):
        return {k: _without_cache_marks(v) for k, v in value.items() if k != "cache_control"}
    return [_without_cache_marks(item) for item in value] if isinstance(value, list) else value


def _change(name: str, before: str, now: str) -> Change:
    # Short values read best whole.
    short = max(len(before), len(now)) <= _LEAD
    at = 0 if short else len(commonprefix([before, now]))  # noqa: RUF071
    rests = (text[at : at + _SHOWN] + "…" * (len(text) > at + _SHOWN) for text in (before, now))
    return Change(name, "…" * (at > _LEAD) + now[max(0, at - _LEAD) : at], *rests)
