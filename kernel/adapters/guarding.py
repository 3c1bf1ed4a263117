"""The at-most-once rule for one call whose tool a framework runs."""

from contextlib import ExitStack

from ..errors import InvalidInput, NotFound
from ..events import Record, Reply, ToolCall, ToolResult
from ..folds.calls import open_calls, require_none_open, uncertain_error
from ..session import Session
from ..tools import claims
from ..tools.answering import _CUT_OFF, _MASKED, OnUncertain
from ..tools.attempts import Attempt
from ..view import standing, tag_of


def check_policy(uncertain: object) -> None:
    if uncertain not in ("raise", "report"):
        raise InvalidInput(f'uncertain must be "raise" or "report", not {uncertain!r}.')


def admit(
    chat: Session,
    seq: int,
    arguments: object,
    marks: ExitStack,
    *,
    repeatable: bool,
    uncertain: OnUncertain,
) -> Attempt | Record:
    """Claim the call at `seq` durably, or give the result that stands in for running it.

    `arguments` are those that the tool would get. `marks` must stay open while it runs.
    """
    repeatable = repeatable and marks.enter_context(chat.log._store.mark(chat.id, seq))
    while True:
        since = standing(chat, seq - 1, nested=True)
        made = since[0].event if since and since[0].seq == seq else None
        if not isinstance(made, ToolCall):
            raise NotFound(f'Event {seq} of session "{chat.id}" is not a call in its history.')
        for record in since:
            if tag_of(record.event) == "tool_result" and getattr(record.event, "call", 0) == seq:
                return record
        call = open_calls(since)[0]
        if call.held:
            require_none_open(chat, since)
        refusal = None
        if made.masked and arguments == made.arguments:
            refusal = "MaskedArguments", _MASKED
        elif not call.allowed and _cut_off(chat, since):
            refusal = "CutOff", _CUT_OFF
        if call.uncertain and (refusal or not repeatable or call.reason == "forked"):
            if uncertain == "raise":
                raise uncertain_error(chat, [call])
            refusal = "UncertainCall", claims.OUTCOME_UNKNOWN
        if refusal:
            kind, text = refusal
            answer = ToolResult(error=text, call=seq, id=call.id, name=call.name, error_type=kind)
            claims.if_unchanged(chat, call, answer)
        elif key := claims.claim(chat, call):
            return Attempt(chat, seq, call.name, key)


def _cut_off(chat: Session, since: list[Record]) -> bool:
    """Whether the call that `since` begins with was being written when its reply was cut off."""
    if any(isinstance(record.event, ToolCall) for record in since[1:2]):
        return False
    before = (record.event for record in chat._read(upto=since[0].seq, backward=True))
    reply = next((event for event in before if not isinstance(event, ToolCall)), None)
    return isinstance(reply, Reply) and reply.stop in ("length", "interrupted")
