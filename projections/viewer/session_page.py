"""The pages about one session. Each reads only the stretch of it that it shows."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice
from typing import Any

from kernel.errors import NotFound
from kernel.events import Record, tag_of
from kernel.formats import FORMATS
from kernel.journal.pages import runs_begun
from kernel.journal.view import View
from kernel.log import stream_of

from . import requests, steps
from .links import Asked

# A page holds this many runs, unless they have more events than this.
_RUNS, _EVENTS = 12, 500
# While it is open, it grows to this many.
_GROWN = 2 * _EVENTS


def conversation(asked: Asked) -> dict[str, Any]:
    """The end of a session, or the part `before` a seq, or that from a `run` or an `event` on."""
    chat = asked.session()
    now = stream_of(chat).now()
    view = View.of_past(now, now.seq)
    target = record_of(asked).seq if asked.text("event") else _turn_of(view, asked.number("run"))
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
        "runs": list(steps.runs_of(view, records)),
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
    record, page = record_of(asked), conversation(asked)
    try:
        saw = requests.seen_for(asked.session(), record, asked.text("to"))
        return {**page, "saw": saw, "formats": list(FORMATS)}
    except NotFound as error:
        return {**page, "saw": None, "unknown": str(error)}


def whole_event(asked: Asked) -> dict[str, Any]:
    record = record_of(asked)
    step = steps.step_of(record)
    return {"id": asked.session().id, "step": step, "stored": steps.as_json(step.event)}


def record_of(asked: Asked) -> Record:
    view, seq = stream_of(asked.session()).now(), asked.number("event") or 0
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
