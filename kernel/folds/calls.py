"""Which calls are open, and whether each may have run."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from .. import events as e
from ..errors import OpenCalls, UncertainCall
from ..events import Doubt, PendingCall

if TYPE_CHECKING:
    from ..session import Session


_WHY: dict[Doubt | None, str] = {
    "started": "started and has no result",
    "imported": "came from a file or a recovery without a result",
    "forked": "was open where the session was forked",
    "damaged": "is open next to a damaged event",
}


def open_calls(records: Iterable[e.Record]) -> list[PendingCall]:
    calls: dict[int, PendingCall] = {}
    answered: set[int | None] = set()
    after_damage = False
    for record in records:
        match record.event:
            case e.ToolCall() as made if record.seq not in answered:
                call = PendingCall(
                    record.session, record.seq, made.name, made.arguments, made.id, made.parent
                )
                calls[record.seq] = _doubted(call, "damaged") if after_damage else call
                continue
            case e.ToolResult(call=int(seq)) | e.Erased("tool_result", int(seq)):
                answered.add(seq)
                calls.pop(seq, None)
            case e.ToolStarted(seq) | e.Erased("tool_started", int(seq)) if seq in calls:
                key = getattr(record.event, "idempotency_key", None)
                calls[seq] = replace(
                    _doubted(calls[seq], "started"),
                    started=True,
                    attempts=calls[seq].attempts + 1,
                    idempotency_key=key or calls[seq].idempotency_key,
                )
            case e.Decision(seq, None, None) if seq in calls:
                calls[seq] = replace(calls[seq], held=True)
            case e.Decision(seq, True, None) if seq in calls:
                calls[seq] = replace(
                    calls[seq], held=False, allowed=True, uncertain=False, reason=None
                )
            case e.Import() | e.Erased("import"):
                calls = {seq: _doubted(call, "imported") for seq, call in calls.items()}
            case e.Fork():
                calls = {seq: _doubted(call, "forked") for seq, call in calls.items()}
            case e.Damaged():
                calls = {seq: _doubted(call, "damaged") for seq, call in calls.items()}
        after_damage = isinstance(record.event, e.Damaged)
    return list(calls.values())


def may_run(call: PendingCall, repeatable: bool) -> bool:
    """Past a branch point the parent may have run the call too, under another key."""
    return not call.uncertain or (repeatable and call.reason != "forked")


def require_none_open(chat: "Session", records: Iterable[e.Record]) -> None:
    if calls := open_calls(records):
        step = (
            "Allow or deny with chat.settle(seq, allow=...) or `kernel settle`."
            if all(call.held for call in calls)
            else "Answer them with chat.run_tools(tools), or see chat.pending()."
        )
        named = ", ".join(f"{call.name} (event {call.seq})" for call in calls)
        raise OpenCalls(
            f'Session "{chat.id}" has calls with no result yet: {named}. {step}',
            session=chat.id,
            calls=calls,
        )


def uncertain_error(chat: "Session", calls: list[PendingCall]) -> UncertainCall:
    named = "; ".join(f"{call.name} (event {call.seq}) {_WHY[call.reason]}" for call in calls)
    seq = calls[0].seq
    return UncertainCall(
        f'In session "{chat.id}", {named}, so it may have run. Find out, then record it with '
        f"chat.settle({seq}, output=... or error=...), allow one more try with "
        f'chat.settle({seq}, allow=True), or tell the model with run_tools(uncertain="report").',
        session=chat.id,
        calls=calls,
    )


def _doubted(call: PendingCall, reason: Doubt) -> PendingCall:
    # A branch point forbids even a repeatable tool to run, so it outranks the other reasons.
    reason = "forked" if call.reason == "forked" else reason
    return replace(call, uncertain=True, reason=reason)
