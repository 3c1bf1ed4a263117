"""Rebuild a past context from the receipt on its reply."""

from kernel import first_release
from kernel.errors import NotFound
from kernel.events import (
    Erased,
    Note,
    Receipt,
    Record,
    Reply,
    Summary,
    ToolResult,
    UserTurn,
    tag_of,
)
from kernel.inputs import check_count
from kernel.journal.stream import Stream
from kernel.log import Session, stream_of
from kernel.redaction.sealing import lacks_key
from kernel.runs.replies import settings_at

from ..memory.terms import searchable_text
from ..wording import command_line
from . import earlier
from .assembly import Contents, Context, assemble
from .builtin import summarise
from .captured import Captured
from .costs import counter
from .digest import salts_of
from .inserts import notes_of
from .shortening import shortened_as
from .tokens import estimate, weights_of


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
        sent.exact &= not any(map(lacks_key, salts_of(stream.journal, sent).values()))
        return sent
    if not (record and isinstance(record.event, Reply) and (receipt := record.event.receipt)):
        raise _no_receipt(stream.id, seq, record)
    view, count = stream.at(receipt.seen), counter(weights_of(receipt.version)(estimate))
    history = earlier.history_after(view, receipt.cut)
    if old := receipt.version == first_release.VERSION:
        history = [first_release.as_read(record) for record in history]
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
    notes = [
        record
        for session, seqs in receipt.notes
        for note in seqs
        if (record := _elsewhere(stream, session, note)) and isinstance(record.event, Note)
    ]
    contents = Contents(
        opening=earlier.opening(view),
        notes=notes_of(stream.journal, notes, receipt.notes_left_out, count, dated=receipt.dated),
        summary=summary,
        summary_text=text,
        pin=earlier.turn_at(view, receipt.turn),
        history=history,
        shortened=shortened,
        recalled=[
            (record, (start, end))
            for session, at, start, end in receipt.recalled
            if (record := _elsewhere(stream, session, at)) and searchable_text(record.event)
        ],
    )
    context = assemble(view, receipt, contents, count)
    context.settings = settings_at(stream.at(seq))
    return context


def last_reply(chat: Session) -> int:
    """The seq of the last reply that the model gave."""
    for record in stream_of(chat).read(backward=True):
        if isinstance(first_release.as_meant(record.event), Reply):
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
        return earlier.summary_of(stream.record(receipt.summary))
    since = stream.read(receipt.seen, reply, backward=True)
    return earlier.summary_of(next((r for r in since if tag_of(r.event) == "summary"), None))


def _elsewhere(stream: Stream, session: str, seq: int) -> Record | None:
    return Stream(stream.journal, session).record(seq)
