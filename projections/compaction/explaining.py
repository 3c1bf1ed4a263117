"""Rebuild a past context from the receipt on its reply."""

from kernel import view
from kernel.errors import NotFound
from kernel.events import Erased, Note, Receipt, Record, Reply, Summary, ToolResult
from kernel.inputs import check_count
from kernel.session import Session

from ..memory.excerpts import searchable_text
from . import tail
from .assembly import Contents, Context, assemble
from .builtin import summarise
from .costs import counter
from .shortening import shorten


def explain(chat: Session, seq: int) -> Context:
    """What the model was sent for the reply at `seq`, whatever has happened to the session since.

    The reply must have been recorded with its context. `exact` says whether the result matches
    the receipt's digest, which after an erasure or damage it may not. `tokens` is the figure of
    that time; the tokens of the `parts` are by the default count.
    """
    tail.check_session(chat)
    check_count("seq", seq)
    receipt = _receipt(chat, seq)
    opening = tail.opening(chat, receipt.seen)
    history = [r for r in view.standing(chat, receipt.cut, receipt.seen) if r not in opening]
    summary = _summary(chat, receipt, seq)
    text = summary.text if summary else ""
    lengths = dict(receipt.shortened)
    contents = Contents(
        opening=opening,
        notes=[
            record
            for session, seqs in receipt.notes
            for note in seqs
            if (record := _elsewhere(chat, session, note)) and isinstance(record.event, Note)
        ],
        summary=summary,
        summary_text=(
            text if receipt.summary_length is None else summarise(text, (), receipt.summary_length)
        ),
        pin=tail.turn_at(chat, receipt.turn),
        history=history,
        shortened={
            record.seq: shorten(record.event, lengths[record.seq])
            for record in history
            if record.seq in lengths and isinstance(record.event, ToolResult)
        },
        recalled=[
            (record, (start, end))
            for session, at, start, end in receipt.recalled
            if (record := _elsewhere(chat, session, at)) and searchable_text(record.event)
        ],
    )
    return assemble(chat, receipt, contents, counter(None))


def _receipt(chat: Session, seq: int) -> Receipt:
    where = f'Event {seq} of session "{chat.id}"'
    record = tail.record_at(chat, seq) if seq <= tail.last_seq(chat) else None
    if record is None:
        raise NotFound(f"{where} does not exist. `kernel replay` shows the seq of each reply.")
    event = record.event
    if isinstance(event, Erased):
        raise NotFound(f"{where} was erased, with any receipt that it had. Pick another reply.")
    if not isinstance(event, Reply):
        raise NotFound(
            f"{where} is not a reply but {view.tag_of(event)!r}. "
            "`kernel replay` shows the seq of each reply."
        )
    if event.receipt is None:
        raise NotFound(
            f"{where} has no receipt, because it was not recorded with "
            f"chat.record(response, context=context). `kernel replay --upto {seq - 1}` shows "
            "the history before it."
        )
    return event.receipt


def _summary(chat: Session, receipt: Receipt, reply: int) -> Summary | None:
    if receipt.summary is None:
        return None
    if receipt.summary:
        return tail.summary_of(tail.record_at(chat, receipt.summary))
    since = chat._read(receipt.seen, reply, backward=True)
    return tail.summary_of(next((r for r in since if view.tag_of(r.event) == "summary"), None))


def _elsewhere(chat: Session, session: str, seq: int) -> Record | None:
    return tail.record_at(chat.log._session(session), seq)
