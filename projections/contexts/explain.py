"""What the model was sent for a past reply, rebuilt from its receipt or its captured request."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from kernel import receipts_v1
from kernel.errors import NotFound
from kernel.events import (
    Erased,
    Extra,
    Item,
    Note,
    Receipt,
    Record,
    Reply,
    Request,
    Resent,
    Summary,
    ToolResult,
    UserTurn,
    tag_of,
)
from kernel.folds import CLIPPED, SENT, as_sent, items_of, renumbered, seq_of
from kernel.formats import ERASED
from kernel.inputs import check_count
from kernel.journal import Stream
from kernel.log import Session, stream_of
from kernel.redaction import lacks_key
from kernel.runs import settings_at

from ..conversation import Conversation
from ..memory.terms import searchable_text
from ..wording import command_line
from .assembly import Contents, Context, Fate, Part, assemble, notes_of
from .shorten import shortened_as
from .summary import SentSummary, summarise
from .tokens import Meter, estimate, weights_of
from .window import leading, opening, salts_of, summary_of, turn_at, without_leading


def explain(chat: Session, seq: int) -> Context:
    """What the model was sent for the reply at `seq`, whatever has happened to the session since.

    The reply must have been captured, or recorded with its context. The failure of a captured
    call will do too. `exact` says whether the result is what was sent, which after an erasure
    or damage it may not be; it is false too for a receipt that a later release stored. `tokens`
    is the figure of that time; the tokens of the `parts` are by the default count of that time.
    """
    stream = stream_of(chat)
    check_count("seq", seq)
    record = stream.record(seq)
    if record and (request := getattr(record.event, "request", None)):
        sent = Captured(stream, request)
        sent.exact &= not any(map(lacks_key, salts_of(stream.at(seq), sent).values()))
        return sent
    if not (record and isinstance(record.event, Reply) and (receipt := record.event.receipt)):
        raise _no_receipt(stream.id, seq, record)
    view, meter = stream.at(receipt.seen), Meter(weights_of(receipt.version)(estimate))
    first = leading(view)
    history = without_leading(view.history(receipt.cut), first)
    if old := receipt.version == receipts_v1.VERSION:
        history = [receipts_v1.as_read(record) for record in history]
    summary = _summary(stream, receipt, seq)
    text = summary.text if summary else ""
    lengths = dict(receipt.shortened)
    with weights_of(receipt.version):
        if receipt.summary_length is not None:
            text = summarise(text, (), receipt.summary_length, rules=not old)
        shortened = {
            record.seq: shortened_as(receipt, record.seq, record.event, lengths[record.seq])
            for record in history
            if record.seq in lengths and isinstance(record.event, ToolResult | UserTurn)
        }
    log = stream.journal
    named = [Stream(log, session).record(note) for session, seqs in receipt.notes for note in seqs]
    found = [record for record in named if record and isinstance(record.event, Note)]
    notes = notes_of(view, found, receipt.notes_left_out, meter, dated=receipt.dated)
    recalled = [
        (record, (start, end))
        for session, at, start, end in receipt.recalled
        if (record := Stream(log, session).record(at)) and searchable_text(record.event)
    ]
    pin, summed = turn_at(view, receipt.turn), SentSummary(summary, receipt.summary_length, text)
    contents = Contents(opening(view, first), notes, summed, pin, history, shortened, recalled)
    context, _ = assemble(view, receipt, contents, meter)
    context.settings = settings_at(stream.at(seq))
    return context


def last_reply(chat: Session) -> int:
    """The seq of the last reply that the model gave."""
    for record in stream_of(chat).read(backward=True):
        if isinstance(receipts_v1.as_meant(record.event), Reply):
            return record.seq
    raise NotFound(
        f'Session "{chat.id}" has no reply yet. `kernel context` shows the next request.'
    )


def _no_receipt(session: str, seq: int, record: Record | None) -> NotFound:
    listing = f"`{command_line('replay', session, log=None)}` shows the seq of each reply."
    if record is None:
        why = f"does not exist. {listing}"
    elif isinstance(record.event, Erased):
        why = "was erased, with any receipt that it had. Pick another reply."
    elif not isinstance(record.event, Reply):
        why = f'is not a reply, but an event of type "{tag_of(record.event)}". {listing}'
    else:
        before = command_line("replay", session, "--upto", seq - 1, log=None)
        why = (
            "has no receipt, because it was not recorded with "
            f"chat.record(response, context=context). `{before}` shows the history before it."
        )
    return NotFound(f'Event {seq} of session "{session}" {why}')


def _summary(stream: Stream, receipt: Receipt, reply: int) -> Summary | None:
    if receipt.summary is None:
        return None
    if receipt.summary:
        return summary_of(stream.record(receipt.summary))
    since = stream.read(receipt.seen, reply, backward=True)
    return summary_of(next((r for r in since if tag_of(r.event) == "summary"), None))


class Captured(Context):
    """In its own `format`, `to` gives the request as it was sent, with nothing mended."""

    def __init__(self, stream: Stream, seq: int) -> None:
        requests = list(stream.read(upto=seq, topic="request"))
        sent = requests[-1].event if requests and requests[-1].seq == seq else None
        if type(sent) is not Request:
            raise NotFound(
                f'The request at event {seq} of session "{stream.id}" is erased or damaged. '
                "Pick another reply."
            )
        items, meter = items_of(requests), Meter()
        stored = {record.seq: record for record in _read(stream, {*map(seq_of, items)} - {0})}
        records, parts = requested(requests[-1], items, stored)
        costs = [meter.cost(record.event) for record in records]
        parts = [replace(part, tokens=cost) for part, cost in zip(parts, costs, strict=True)]
        self._records, self._parts, self.format = tuple(records), tuple(parts), sent.format
        self.tokens, self.budget = sum(costs), None
        whole = not any(_is_clipped(record.event) for record in records)
        self.exact = whole and all(part.fate != "dropped" for part in parts)
        self.settings = settings_at(stream.at(seq)) | (sent.settings or {})
        if sent.follows:
            self.settings["previous_response_id"] = sent.follows

    def to(self, format: str, *, repair: bool = True) -> dict[str, Any]:
        return self._in_order().to(format, repair=repair and format != self.format)

    def repairs(self, format: str = "openai") -> list[Any]:
        return [] if format == self.format else self._in_order().repairs(format)

    def transcript(self) -> str:
        return self._in_order().transcript()

    def _in_order(self) -> Conversation:
        """Numbered afresh, since a request may hold an event twice, or out of its order."""
        return Conversation(renumbered(self._records))


def requested(
    request: Record, items: list[Item], stored: Mapping[int, Record]
) -> tuple[list[Record], list[Part]]:
    """The messages that a request's items stand for, given the records that they name."""
    records: list[Record] = []
    parts: list[Part] = []
    for item in items:
        record = stored.get(seq_of(item)) or replace(request, event=Erased("user"), seq=0)
        event: Any = record.event.event if isinstance(record.event, Extra) else record.event
        fate: Fate = "added" if isinstance(record.event, Extra) else "kept"
        why = "by the program" if fate == "added" else "sent"
        if isinstance(event, Erased) or tag_of(event) not in SENT:
            fate, why = "dropped", "erased" if isinstance(event, Erased) else "damaged"
            event = Erased("user") if tag_of(event) not in SENT else event
        else:
            event = as_sent(event, item if isinstance(item, Resent) else None)
        part = Part(record.seq, record.seq, tag_of(event), fate, why, 0)
        if isinstance(item, int) and item < 0 and records:  # Its text joins the message before.
            record, whole = records.pop(), parts.pop()
            first = record.event if isinstance(record.event, UserTurn) else UserTurn("")
            event = replace(first, text=first.text + getattr(event, "text", ERASED))
            joined = Part(None, None, "user", "kept", "one text, made of several events", 0)
            part = next((one for one in (whole, part) if one.fate == "dropped"), joined)
        records.append(replace(record, event=event))
        parts.append(part)
    return records, parts


def _is_clipped(event: Any) -> bool:
    said = getattr(event, "text", None) or str(getattr(event, "arguments", ""))
    return getattr(event, "clipped", False) or said.endswith(CLIPPED)


def _read(stream: Stream, seqs: set[int]) -> Iterator[Record]:
    """The records at these seqs and near them, without the long stretches between."""
    ordered = sorted(seqs)
    gaps = [(a, b) for a, b in pairwise(ordered) if b - a > 32]
    starts, ends = [*ordered[:1], *(b for _, b in gaps)], [*(a for a, _ in gaps), *ordered[-1:]]
    for first, last in zip(starts, ends, strict=True):
        yield from stream.read(first - 1, last)
