"""What a recording knows of each request, and so what a rerun can hold the new one to."""

from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from kernel.errors import NotFound
from kernel.events import Record, ToolResult, UserTurn
from kernel.formats import parse
from kernel.log import stream_of
from kernel.runs.replies import settings_at

from ..compaction.captured import requested
from ..compaction.explaining import explain
from ..conversation import Conversation, history
from .comparing import ANY_ERROR, Comparer, Mismatch, SentRequest
from .recording import RecordedStep


def differences(
    step: RecordedStep,
    sent: SentRequest,
    format: str,
    comparer: Comparer,
    live: Collection[int],
    *,
    own_loop: bool,
) -> list[Mismatch]:
    """How a request differs from the one that the step answered.

    Settings that were not captured are compared only for the kernel's `own_loop`, since a
    framework records them in its own terms. `live` has the calls whose results may be new, by seq.
    """
    chat, seq = step.chat, step.record.seq
    if asked := step.asked:
        held, _ = requested(asked.request, asked.items, asked.stored)
        old = SentRequest((record.event for record in held), asked.settings)
        settings, prompt, was, now = sent.settings, sent.prompt, old.messages, sent.messages
    else:
        records = None
        with suppress(NotFound):
            records = list(explain(chat, seq))
        known = records is not None
        records = _less_errors(records or list(history(chat, upto=seq - 1)), live)
        stated = settings_at(stream_of(chat).at(seq)) if own_loop else {}
        stated = {name: value for name, value in stated.items() if name in sent.settings}
        old = SentRequest(parse(Conversation(records).to(format), format), stated)
        # The program may have added a prompt, or settings, that it did not record.
        settings = {name: sent.settings[name] for name in stated}
        prompt = sent.prompt if old.prompt else None
        was, now = (m if known else _last_run(m) for m in (old.messages, sent.messages))
    found = [
        *comparer.settings(old.settings, settings),
        comparer.message(old.prompt, prompt),
        comparer.messages(was, now, exact=bool(asked)),
    ]
    return list(filter(None, found))


def _less_errors(records: list[Record], live: Collection[int]) -> list[Record]:
    """Lets any wording of a recorded exception match, unless a live tool may have changed it."""
    return [
        replace(record, event=replace(result, error=ANY_ERROR, wire=None))
        if isinstance(result := record.event, ToolResult)
        and result.error is not None
        and result.call not in live
        else record
        for record in records
    ]


def _last_run(messages: list[object]) -> list[object]:
    """From the last user turn on. With no receipt, how much else was sent is not known."""
    turns = [at for at, event in enumerate(messages) if isinstance(event, UserTurn)]
    return messages[turns[-1] :] if turns else messages
