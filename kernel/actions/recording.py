"""Recording what a provider returned, with the receipt of the context that it answered."""

from typing import TYPE_CHECKING, Protocol

from msgspec import Struct
from msgspec.structs import replace

from .. import view
from ..errors import Conflict, InvalidInput
from ..events import Event, Instructions, Receipt, Record, Reply, Retraction, Summary
from ..view import tag_of

if TYPE_CHECKING:
    from ..session import Session


class Basis(Struct, frozen=True):
    """What a context was built from, and the new summary that it holds, if any."""

    session: str
    receipt: Receipt
    summary: Summary | None = None


class HasBasis(Protocol):
    @property
    def _basis(self) -> Basis: ...


def record(
    chat: "Session", payload: object, format: str | None, context: HasBasis | None
) -> list[Record]:
    from ..formats import parse
    from ..formats.detection import is_request
    from ..formats.payloads import as_data

    events = parse(payload, format)
    if events and isinstance(first := events[0], Instructions) and not is_request(as_data(payload)):
        events[0] = replace(first, inline=_is_inline(chat, first))
    return chat.append(*events) if context is None else answer(chat, events, context)


def _is_inline(chat: "Session", message: Instructions) -> bool:
    """Whether a system message keeps its place. `inline` so far means that it came alone."""
    prompt = view.instructions(chat)
    if any(tag_of(record.event) in ("user", "reply") for record in view.backward(chat)):
        repeats = prompt and getattr(prompt.event, "text", None) == message.text
        return message.inline or not repeats
    return message.inline and prompt is not None


def answer(chat: "Session", events: list[Event], context: HasBasis) -> list[Record]:
    basis = getattr(context, "_basis", None)
    if not isinstance(basis, Basis) or basis.session != chat.id:
        raise InvalidInput(f'context must come from projections.context for session "{chat.id}".')
    first = next((i for i, event in enumerate(events) if isinstance(event, Reply)), None)
    if first is None:
        raise InvalidInput("A context goes with the model's response, and this payload has none.")
    events = [*events[:first], replace(events[first], receipt=basis.receipt), *events[first + 1 :]]
    seen = basis.receipt.seen

    def decide(last: int) -> list[Event]:
        if last != seen and any(_outdates(r.event) for r in chat._read(seen, last)):
            raise Conflict(
                f'Session "{chat.id}" has moved on from event {seen} to {last} since the context '
                "was built. Build it again, then call the model again.",
                session=chat.id,
                expected=seen,
                actual=last,
            )
        return [basis.summary, *events] if basis.summary else events

    return chat._transact(decide)[bool(basis.summary) :]


def _outdates(event: Event) -> bool:
    if isinstance(event, Retraction):
        return event.scope is None
    return tag_of(event) in ("user", "reply", "erasure")
