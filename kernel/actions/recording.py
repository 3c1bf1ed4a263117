"""Recording what a provider returned, with the receipt of the context that it answered."""

from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from ..errors import Conflict, InvalidInput
from ..events import Event, Instructions, Receipt, Record, Reply, Summary, tag_of
from ..folds.history import outdates
from ..journal.stream import Stream
from ..journal.view import View
from ..store.codec import unshared


class Basis(Struct, frozen=True):
    """What a context was built from, and the new summary that it holds, if any."""

    session: str
    receipt: Receipt
    summary: Summary | None = None


class HasBasis(Protocol):
    @property
    def _basis(self) -> Basis: ...


def basis_of(context: object) -> Basis | None:
    basis = getattr(context, "_basis", None)
    return basis if isinstance(basis, Basis) else None


def instruct(stream: Stream, text: str) -> Record:
    """Set the opening instructions, unless they are the same already."""
    ((event, _),) = stream.encode([Instructions(text)])

    def repeated(view: View) -> Record | None:
        found = view.latest_instructions()
        same = found and getattr(found.event, "text", None) == getattr(event, "text", None)
        return found if same else None

    while not (known := repeated(stream.now())):
        if written := stream.transact(lambda view: [] if repeated(view) else [event]):
            return written[0]
    return unshared(known)


def record(
    stream: Stream, payload: object, format: str | None, context: HasBasis | None
) -> list[Record]:
    from ..formats import parse
    from ..formats.detection import is_request
    from ..formats.payloads import as_data

    events = parse(payload, format)
    if events and isinstance(first := events[0], Instructions) and not is_request(as_data(payload)):
        events[0] = replace(first, inline=_is_inline(stream.now(), first))
    return stream.append(*events) if context is None else answer(stream, events, context)


def _is_inline(view: View, message: Instructions) -> bool:
    """Whether a system message keeps its place, rather than becoming the opening instructions."""
    # The parser sets `inline` on a system message that came without others around it.
    prompt = view.instructions()
    if any(tag_of(record.event) in ("user", "reply") for record in view.backward()):
        repeats = prompt and getattr(prompt.event, "text", None) == message.text
        return message.inline or not repeats
    return message.inline and prompt is not None


def answer(stream: Stream, events: list[Event], context: HasBasis) -> list[Record]:
    basis = basis_of(context)
    if basis is None or basis.session != stream.id:
        raise InvalidInput(f'context must come from projections.context for session "{stream.id}".')
    first = next((i for i, event in enumerate(events) if isinstance(event, Reply)), None)
    if first is None:
        raise InvalidInput("A context goes with the model's response, and this payload has none.")
    events = [*events[:first], replace(events[first], receipt=basis.receipt), *events[first + 1 :]]
    seen = basis.receipt.seen

    def decide(view: View) -> list[Event]:
        last = view.seq
        if last != seen and any(outdates(record.event) for record in view.read(seen)):
            raise Conflict(
                f'Session "{stream.id}" has moved on from event {seen} to {last} since the context '
                "was built. Build it again, then call the model again.",
                session=stream.id,
                expected=seen,
                actual=last,
            )
        return [basis.summary, *events] if basis.summary else events

    return stream.transact(decide)[bool(basis.summary) :]
