"""The viewer's pages about one session. Each reads only the stretch of it that it shows."""

import json
import re
from base64 import b64decode
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from os.path import commonprefix
from typing import Any, NamedTuple

from msgspec import Struct, to_builtins

from kernel import events as e
from kernel.errors import NotFound
from kernel.events import Record, tag_of
from kernel.formats import FORMATS, reply_continued
from kernel.journal import View, runs_begun
from kernel.log import Session, stream_of
from kernel.redaction import redact_data

from ..contexts.assembly import Context, Part
from ..contexts.explain import Captured, explain
from ..timeline import Step, laid_out
from .links import Asked

# A page holds this many runs, unless they have more events than this.
_RUNS, _EVENTS = 12, 500
# While it is open, it grows to this many.
_GROWN = 2 * _EVENTS
# How many events back the request before is looked for.
_SEARCHED = 2000
# Settings that name the reply before, and so differ in every request.
_POINTERS = ("previous_response_id", "thread")
# Characters shown ahead of the first one that differs, and from that one on.
_LEAD, _SHOWN = 60, 220
# Never SVG, which can hold a script or name another file.
_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]{1000,}={0,2}")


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


def conversation(asked: Asked) -> dict[str, Any]:
    """The end of a session, or the part `before` a seq, or that from a `run` or an `event` on."""
    chat = asked.session
    now = stream_of(chat).now()
    view = View.of_past(now, now.seq)
    target = _record_of(asked).seq if asked.text("event") else _turn_of(view, asked.number("run"))
    if first := asked.number("first"):
        records = _still_open(view, first, asked.number("last"), bool(asked.text("follow")))
    elif target:
        start = _back(view, target, runs=2, most=_EVENTS // 2)[0].seq
        records = list(_forward(view, start))
    else:
        before = min(asked.number("before") or view.seq + 1, view.seq + 1)
        records = _back(view, before - 1, runs=_RUNS, most=_EVENTS)
    if not records:
        raise NotFound(f'Session "{chat.id}" has no events there. Open it from Sessions.')
    first, last = records[0].seq, records[-1].seq
    return {
        "id": chat.id,
        "user": chat.user_id,
        "runs": list(laid_out(view, records)),
        "forks": view.journal.store.forks(chat.id),
        "first": first,
        "last": last,
        "end": view.seq,
        "target": target,
        "pinned": {"first": first, "last": last if last < view.seq else None},
    }


def _still_open(view: View, first: int, last: int | None, follows: bool) -> list[Record]:
    """What an open page has, and what is new. It loses its start only if its reader `follows`."""
    if follows and view.seq - first >= _GROWN:
        return _back(view, view.seq, runs=_EVENTS, most=_EVENTS)
    return list(view.read(first - 1, min(last or view.seq, view.seq, first + _GROWN - 1)))


def with_request(asked: Asked) -> dict[str, Any]:
    """The conversation, beside what the model saw for one of its replies."""
    record, page = _record_of(asked), conversation(asked)
    try:
        return {**page, "saw": _seen_for(asked.session, record, asked.text("to"))}
    except NotFound as error:
        return {**page, "saw": None, "unknown": str(error)}


def whole_event(asked: Asked) -> dict[str, Any]:
    step = Step.of(_record_of(asked))
    return {"id": asked.session.id, "step": step, "stored": _as_json(step.event)}


def picture(asked: Asked) -> tuple[bytes, str | None]:
    """The bytes and the type of an event's `n`th attachment."""
    event, at = _record_of(asked).event, asked.number("n") or 1
    for item in getattr(getattr(event, "event", event), "media", ())[at - 1 : at]:
        if is_picture(item):
            with suppress(ValueError):
                return b64decode(item.data), item.mime
    raise NotFound("That event holds no such picture.")


def _record_of(asked: Asked) -> Record:
    view, seq = stream_of(asked.session).now(), asked.number("event") or 0
    if (record := view.record(seq)) is None:
        raise NotFound(f'Session "{view.id}" has events 1 to {view.seq}. Ask for one of those.')
    return record


def _turn_of(view: View, run: int | None) -> int | None:
    if run is None:
        return None
    store = view.journal.store
    seq = bisect_left(range(view.seq + 1), run, key=lambda upto: runs_begun(store, view.id, upto))
    if seq > view.seq:
        raise NotFound(f'Session "{view.id}" has no run {run}. Leave it out to see the latest.')
    return seq


def _back(view: View, upto: int, runs: int, most: int) -> list[Record]:
    records = []
    for record in islice(view.read(upto=upto, backward=True, page=32), most):
        runs -= tag_of(record.event) == "user"
        records.append(record)
        if not runs:
            break
    # The instructions and the like before the first run belong on its page.
    if records and records[-1].run == 1 and records[-1].seq < 20 and not runs:
        records += view.read(upto=records[-1].seq - 1, backward=True)
    return records[::-1]


def _forward(view: View, start: int) -> Iterator[Record]:
    runs = 0
    for record in islice(view.read(start - 1, page=32), _EVENTS):
        runs += tag_of(record.event) == "user"
        if runs > _RUNS:
            return
        yield record


def is_picture(item: e.Media) -> bool:
    return bool(item.data) and item.mime in _PICTURES


def _as_json(value: object, indent: int | None = 2) -> str:
    text = json.dumps(to_builtins(value), ensure_ascii=False, indent=indent)
    return _BASE64.sub(lambda found: f"[{len(found[0]):,} characters of base64]", text)


def _seen_for(chat: Session, record: Record, format: str | None) -> dict[str, Any]:
    """With no `format`, the request is written in the one that the log points to."""
    context = explain(chat, record.seq)
    wire = getattr(record.event, "wire", None)
    own = getattr(context, "format", wire.format if wire and wire.format in FORMATS else "openai")
    return {
        "usage": getattr(record.event, "usage", None),
        "context": context,
        "format": format or own,
        "formats": list(FORMATS),
        "settings": _settings(context),
        "request": _as_json(redact_data(context.settings | context.to(format or own))),
        "parts": list(_parts(context)),
        "changes": _changes(chat, record.seq, context, own),
    }


def _settings(context: Context) -> dict[str, str]:
    return {name: _as_json(value, None) for name, value in redact_data(context.settings).items()}


def _parts(context: Context) -> Iterator[tuple[Part, Step | None]]:
    """Each part of a request, with the step that was sent for it, if any."""
    steps = [Step.of(record) for record in context]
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
            _as_json(redact_data(one[shared]), None) if one[shared:] else "" for one in (old, new)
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
