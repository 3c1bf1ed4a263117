"""What a recording knows of each request, and so what a rerun can hold the new one to."""

from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from kernel.actions.recording import settings_at
from kernel.errors import NotFound
from kernel.events import Record, ToolCall, ToolResult, UserTurn
from kernel.formats import parse
from kernel.log import stream_of

from ..compaction.explaining import explain
from ..conversation import Conversation, history
from .comparing import ANY_ERROR, Comparer, Difference, Sent
from .recording import Step


def is_captured(step: Step) -> bool:
    """Whether the whole of its request is known."""
    return bool(step.event.request)


def differences(
    step: Step,
    sent: Sent,
    format: str,
    comparer: Comparer,
    live_tools: Collection[str],
    *,
    framework: bool,
) -> list[Difference]:
    """A `framework` records its settings in its own terms, which are not those of the request."""
    chat, seq = step.chat, step.record.seq
    if is_captured(step):
        context = explain(chat, seq)
        old = Sent((record.event for record in context), context.settings)
        settings, prompt, was, now = sent.settings, sent.prompt, old.messages, sent.messages
    else:
        records = None
        with suppress(NotFound):
            records = list(explain(chat, seq))
        known = records is not None
        records = _less_errors(records or list(history(chat, upto=seq - 1)), live_tools)
        stated = {} if framework else settings_at(stream_of(chat).at(seq))
        stated = {name: value for name, value in stated.items() if name in sent.settings}
        old = Sent(parse(Conversation(records).to(format), format), stated)
        # The program may have added a prompt, or settings, that it did not record.
        settings = {name: sent.settings[name] for name in stated}
        prompt = sent.prompt if old.prompt else None
        was, now = (m if known else _last_run(m) for m in (old.messages, sent.messages))
    found = [
        *comparer.settings(old.settings, settings),
        comparer.message(old.prompt, prompt),
        comparer.messages(was, now, exact=is_captured(step)),
    ]
    return list(filter(None, found))


def _less_errors(records: list[Record], live_tools: Collection[str]) -> list[Record]:
    """Each program has its own words for an exception. Only a live tool's can have changed."""
    live = {r.seq for r in records if isinstance(r.event, ToolCall) and r.event.name in live_tools}
    return [
        replace(record, event=replace(result, error=ANY_ERROR, wire=None))
        if isinstance(result := record.event, ToolResult)
        and result.error is not None
        and result.call not in live
        else record
        for record in records
    ]


def _last_run(messages: list[object]) -> list[object]:
    """Nobody knows how much of the past went with it."""
    turns = [at for at, event in enumerate(messages) if isinstance(event, UserTurn)]
    return messages[turns[-1] :] if turns else messages
