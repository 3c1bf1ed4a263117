"""Recording what a provider returned, with the receipt of the context that it answered."""

import time
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from msgspec import Struct, field
from msgspec.structs import replace

from .. import events as e
from ..errors import Conflict, InvalidInput
from ..events import Event, Instructions, Late, Record, Reply, ToolCall, tag_of
from ..folds.alignment import fingerprint
from ..folds.history import outdates
from ..journal import blocks
from ..journal.stream import Stream, last_erasure
from ..journal.view import View
from ..polling import seconds_since
from ..store.codec import unshared


class Basis(Struct, frozen=True):
    """What a context was built from, the new summary that it holds, and when it was `built`."""

    session: str
    receipt: e.Receipt
    summary: e.Summary | None = None
    built: float = field(default_factory=time.perf_counter)


class HasBasis(Protocol):
    @property
    def _basis(self) -> Basis: ...


def basis_of(context: object) -> Basis | None:
    basis = getattr(context, "_basis", None)
    return basis if isinstance(basis, Basis) else None


_offered: ContextVar[weakref.ref[Any] | None] = ContextVar("kernel_context", default=None)


def offer(context: HasBasis) -> None:
    """Let a capture know which context the next request may be, so that it keeps the receipt."""
    _offered.set(weakref.ref(context))


def offered() -> Any:
    return (held := _offered.get()) and held()


def instruct(stream: Stream, text: str) -> Record:
    """Set the opening instructions, unless they are the same already."""
    ((event, _),) = stream.encode([Instructions(text)])

    def repeated(view: View) -> Record | None:
        found = view.latest("instructions")
        same = found and getattr(found.event, "text", None) == getattr(event, "text", None)
        return found if same else None

    while not (known := repeated(stream.now())):
        if written := stream.transact(lambda view: [] if repeated(view) else [event]):
            return written[0]
    return unshared(known)


def record(
    stream: Stream, payload: object, format: str | None, context: HasBasis | None, request: object
) -> list[Record]:
    # The formats are slow to import, and a program that only appends does without them.
    from ..formats import payloads, providers, settings

    events, view = providers.parse(payload, format), None
    match events:
        case [Reply(), *_] if stored := _captured(view := _as_asked(stream, context), events):
            return stored
        case [Instructions() as first, *_] if not providers.is_request(payloads.as_data(payload)):
            events[0] = replace(first, inline=_is_inline(stream.now(), first))
    stated = None if request is None else settings.settings_of(request)
    try:
        return answer(stream, events, context, stated, view)
    except Conflict:
        # What came meanwhile may be this very response, from a capture in another process.
        if view and (stored := _captured(stream.now(), events)):
            return stored
        raise


def _as_asked(stream: Stream, context: HasBasis | None) -> View:
    """The session, unread if it was last seen as the context saw it. See `Stream.last_seen`."""
    if (basis := basis_of(context)) and (view := stream.last_seen()).seq == basis.receipt.seen:
        return view
    return stream.now()


def _captured(view: View, events: Sequence[Event]) -> list[Record]:
    """The records of this response, if a capture has just stored it."""
    spoken = view.state.spoken
    found = list(view.visible(spoken - 1)[: len(events)]) if spoken else []
    if not found or getattr(found[0].event, "request", None) is None:
        return []
    given = [event for event, _ in view.journal.policy.encode(events)]
    same_id = getattr(given[0], "id", None) in (None, getattr(found[0].event, "id", None))
    same = same_id and [*map(fingerprint, given)] == [fingerprint(record.event) for record in found]
    return list(map(unshared, found)) if same else []


def _is_inline(view: View, message: Instructions) -> bool:
    """Whether a system message keeps its place, rather than becoming the opening instructions."""
    # The parser sets `inline` on a system message that came without others around it.
    prompt = view.instructions()
    if any(tag_of(record.event) in ("user", "reply") for record in view.backward()):
        repeats = prompt and getattr(prompt.event, "text", None) == message.text
        return message.inline or not repeats
    return message.inline and prompt is not None


def answer(
    stream: Stream,
    events: Sequence[Event],
    context: HasBasis | None = None,
    settings: dict[str, Any] | None = None,
    view: View | None = None,
) -> list[Record]:
    """Append a model's response, after the settings if they are new and the context's summary.

    Raises `Conflict` if the session has moved on. If that is because the caller's run was
    replaced, the response is first stored as `Late`, since it has been paid for. `view` is the
    session, if the caller has just read it.
    """
    replies = bool(events) and type(events[0]) is Reply
    in_a_run = replies and blocks.around(stream.journal, stream.id)
    if context is None and settings is None and not in_a_run:
        return stream.append(*events)
    basis = basis_of(context)
    if context is not None and (basis is None or basis.session != stream.id):
        raise InvalidInput(f'context must come from projections.context for session "{stream.id}".')
    events = _with_receipt(events, basis) if basis else events
    stated = None if settings is None else stream.encode([e.Settings(settings)])[0][0]

    def decide(view: View) -> list[Event]:
        seen = basis.receipt.seen if basis else view.seq
        since = [record.event for record in view.read(seen)] if seen != view.seq else []
        if in_a_run and (block := blocks.replaced(view)):
            # A reply may repeat what was erased while the model wrote it.
            erased = last_erasure(view) > (seen if basis else block.began)
            return [_late(block.current, events, with_content=not erased)]
        if any(map(outdates, since)):
            raise view.conflict(
                f'Session "{stream.id}" has moved on from event {seen} to {view.seq} since the '
                "context was built. Build it again, then call the model again.",
                seen,
            )
        summary = [basis.summary] if basis and basis.summary else []
        return [*new_settings(view, stated), *summary, *events]

    records = stream.transact(decide, view=view)
    if in_a_run and type(records[0].event) is Late:
        raise in_a_run[-1].conflict(stream.now(), "its reply was kept outside the history")
    return records[len(records) - len(events) :]


def settings_at(view: View) -> dict[str, Any]:
    """The settings in force, as the caller's own copy."""
    latest = view.latest("settings")
    return getattr(unshared(latest).event, "data", {}) if latest else {}


def new_settings(view: View, stated: Event | None) -> list[Event]:
    """The settings, as they would be stored, if they are not the latest already."""
    latest = stated and view.latest("settings")
    return [] if stated is None or (latest and latest.event == stated) else [stated]


def _with_receipt(events: Sequence[Event], basis: Basis) -> list[Event]:
    for at, event in enumerate(events):
        if isinstance(event, Reply):
            duration = event.duration or seconds_since(basis.built)
            reply = replace(event, receipt=basis.receipt, duration=duration)
            return [*events[:at], reply, *events[at + 1 :]]
    raise InvalidInput("A context goes with the model's response, and this payload has none.")


def _late(run: int, events: Sequence[Event], with_content: bool) -> Late:
    reply = next(event for event in events if isinstance(event, Reply))
    if with_content:
        calls = tuple(event for event in events if isinstance(event, ToolCall))
        return Late(run, replace(reply, receipt=None), calls)
    facts = Reply("", model=reply.model, usage=reply.usage, id=reply.id, duration=reply.duration)
    return Late(run, facts)
