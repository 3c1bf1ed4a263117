"""Which calls are open, whether each may run, and what a reply's stop reason means for them."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from .. import events as e
from ..errors import OpenCalls, UncertainCall
from ..events import Doubt, PendingCall, Record
from ..values import copied

Verdict: TypeAlias = Literal["run", "refuse", "wait", "doubt"]

HOW_TO_REPORT = 'run_tools(uncertain="report")'
_WHY: dict[Doubt | None, str] = {
    "started": "started and has no result",
    "imported": "came from a file or a recovery without a result",
    "forked": "was open where the session was forked",
    "damaged": "is open next to a damaged event",
    "erased": "was erased",
    "equal": "repeats an earlier call whose outcome is unknown",
    "unguarded": "has no result and was made where no guard was in use",
}


class Stop(NamedTuple):
    """What it means that a reply stopped in some way. `calls` says which of its calls may run.

    With `goes_on` the model is to be called again although no result is due. `failed` ends the
    run as failed. `fault` is how `kernel failures` words it, if it is listed there.
    """

    calls: Literal["all", "all but the last", "none"] = "all"
    goes_on: bool = False
    failed: bool = False
    fault: str | None = None


class OpenCall(Struct, frozen=True):
    """A call with no result. If there is a `doubt`, it may have run.

    `made` is its event, or None once that is erased. `key` is the idempotency key of its attempts.
    A `cut_off` call may be incomplete or unmeant, because of the way that its reply stopped.
    A call that is `aside` does not keep its run from being done. `equals` is the earlier call
    that it has had to wait for.
    """

    session: str
    seq: int
    parent: int | None
    made: e.ToolCall | None
    attempts: int = 0
    doubt: Doubt | None = None
    held: bool = False
    allowed: bool = False
    key: str | None = None
    cut_off: bool = False
    aside: bool = False
    equals: e.CallRef | None = None

    @property
    def awaited(self) -> e.CallRef | None:
        """The equal call, of unknown outcome, that it is still waiting for."""
        return self.equals if self.doubt == "equal" else None


class Calls(Struct):
    """The `open` calls among the records that were added, by seq.

    `early` calls got their result before they came. `after_damage` says that the last record was
    damaged. If it was a reply or one of its calls, `stop` is what that reply's stop means.
    """

    open: dict[int, OpenCall] = {}
    early: frozenset[int] = frozenset()
    after_damage: bool = False
    stop: Stop | None = None

    def copy(self) -> "Calls":
        return replace(self, open=self.open.copy())

    def add(self, record: Record) -> None:
        event, calls = record.event, self.open
        stop, self.stop = self.stop, None
        match event:
            case e.Reply():
                self.stop = meaning(event.stop)
            case e.ToolCall() | e.Erased("tool_call") if record.seq not in self.early:
                self._open(record, stop)
                return
            case e.ToolResult(call=int(seq), late=False) | e.Erased("tool_result", int(seq)):
                if calls.pop(seq, None) is None and seq > record.seq:
                    self.early |= {seq}
            case e.ToolStarted(seq, _, str(name), dict(arguments), masked) if seq in calls:
                # An edit follows the claim, and is no further attempt.
                made = calls[seq].made
                edited = made and replace(made, name=name, arguments=arguments, masked=masked)
                calls[seq] = replace(calls[seq], made=edited)
            case e.ToolStarted(seq) | e.Erased("tool_started", int(seq)) if seq in calls:
                call = _doubted(calls[seq], "started")
                key = getattr(event, "idempotency_key", None) or call.key
                calls[seq] = replace(call, attempts=call.attempts + 1, key=key, equals=None)
            case e.Decision(seq, None, None, equals=e.CallRef() as other) if seq in calls:
                key = calls[seq].key if calls[seq].attempts else other.key
                calls[seq] = replace(_doubted(calls[seq], "equal"), equals=other, key=key)
            case e.Decision(seq, None, None) if seq in calls:
                doubt = None if calls[seq].doubt == "equal" else calls[seq].doubt
                calls[seq] = replace(calls[seq], held=True, doubt=doubt)
            case e.Decision(seq, True, None) if seq in calls:
                aside = _is_aside(made, None) if (made := calls[seq].made) else calls[seq].aside
                calls[seq] = replace(
                    calls[seq], held=False, allowed=True, doubt=None, cut_off=False, aside=aside
                )
            case e.Import() | e.Erased("import"):
                self._doubt_all("imported")
            case e.Fork():
                self._doubt_all("forked")
            case e.Damaged():
                self._doubt_all("damaged")
        self.after_damage = type(event) is e.Damaged

    def _open(self, record: Record, stop: Stop | None) -> None:
        made = record.event if isinstance(record.event, e.ToolCall) else None
        self.stop = stop = None if made and made.direct else stop
        cut_off = stop is not None and stop.calls != "all"
        if stop and stop.calls == "all but the last" and (before := self.open.get(record.seq - 1)):
            self.open[before.seq] = replace(before, cut_off=False)
        doubt: Doubt | None = "unguarded" if made and _is_unguarded(made) else None
        doubt = "damaged" if self.after_damage else doubt
        parent = e.call_of(record.event)
        aside = _is_aside(record.event, stop)
        self.open[record.seq] = OpenCall(
            record.session, record.seq, parent, made, doubt=doubt, cut_off=cut_off, aside=aside
        )

    def _doubt_all(self, doubt: Doubt) -> None:
        self.open = {seq: _doubted(call, doubt) for seq, call in self.open.items()}


def _is_aside(call: e.Event, stop: Stop | None) -> bool:
    """Whether a call, which follows a reply with this stop, has no bearing on its run's status."""
    inside_a_tool, never_runs = e.call_of(call) is not None, stop and stop.calls == "none"
    return bool(inside_a_tool or never_runs or getattr(call, "afterwards", False))


def calls_in(records: Iterable[Record]) -> dict[int, OpenCall]:
    calls = Calls()
    for record in records:
        calls.add(record)
    return calls.open


def open_calls(records: Iterable[Record]) -> list[PendingCall]:
    return pending(calls_in(records).values())


def pending(calls: Iterable[OpenCall]) -> list[PendingCall]:
    """The calls as users see them, less those that are erased."""
    return [
        PendingCall(
            *(call.session, call.seq, made.name, copied(made.arguments), made.id, call.parent),
            started=call.attempts > 0,
            attempts=call.attempts,
            uncertain=call.doubt is not None,
            reason=call.doubt,
            held=call.held,
            allowed=call.allowed,
            idempotency_key=call.key,
            equals=call.awaited,
        )
        for call in calls
        if (made := call.made)
    ]


def verdict(call: OpenCall, *, repeatable: bool, unfit: bool = False) -> Verdict:
    """Whether a call may run. It is `unfit` if its tool could not be run with it as it is."""
    unfit = unfit or call.cut_off
    # Past a branch point the parent may have run the call too, under another key. And a refusal
    # says "not run", which would be a lie about a call that may have run before.
    if call.doubt and (not repeatable or call.doubt == "forked" or unfit):
        return "doubt"
    return "wait" if call.held else "refuse" if unfit else "run"


def require_none_open(session: str, calls: list[PendingCall]) -> None:
    if calls:
        raise open_calls_error(session, calls)


def open_calls_error(session: str, calls: list[PendingCall]) -> OpenCalls:
    step = (
        "Allow or deny with chat.settle(seq, allow=...) or `kernel settle`."
        if all(call.held for call in calls)
        else "Answer them with chat.run_tools(tools), or see chat.pending()."
    )
    named = ", ".join(f"{call.name} (event {call.seq})" for call in calls)
    return OpenCalls(
        f'Session "{session}" has calls with no result yet: {named}. {step}',
        session=session,
        calls=calls,
    )


def uncertain_error(
    session: str, calls: list[PendingCall], how_to_report: str = HOW_TO_REPORT
) -> UncertainCall:
    named = "; ".join(f"{call.name} (event {call.seq}) {_WHY[call.reason]}" for call in calls)
    seq = calls[0].seq
    tell = f"Or tell the model with {how_to_report}. " if how_to_report else ""
    return UncertainCall(
        f'In session "{session}", {named}, so it may have run. Find out, then record it with '
        f"chat.settle({seq}, output=... or error=...), or allow one more try with "
        f"chat.settle({seq}, allow=True). {tell}"
        "From a terminal, begin with `kernel pending`.",
        session=session,
        calls=calls,
    )


def _is_unguarded(call: e.ToolCall) -> bool:
    """Whether a framework may run it with no claim. Old logs of LangGraph do not say."""
    if call.guarded is None:
        return call.wire is not None and call.wire.format == "langchain"
    return not call.guarded


def _doubted(call: OpenCall, doubt: Doubt) -> OpenCall:
    # A branch point forbids even a repeatable tool to run, so it outranks the other reasons.
    return call if call.doubt == "forked" else replace(call, doubt=doubt)


# Readers store the commonest reasons under our own words and the rest as they came. Imports and
# adapters translate fewer, so providers' words for the common ones are here too.
_WORDS = {
    Stop(): """
        end tool_calls
        stop end_turn stop_sequence tool_use tool_call function_call completed complete
        eos eos_token
    """,
    Stop("none", goes_on=True): "paused pause_turn compaction steered queued in_progress",
    Stop("all but the last", fault="the reply reached the token limit"): """
        length max_tokens max_output_tokens model_context_window_exceeded model_length continuation
    """,
    Stop("all but the last", fault="the reply was interrupted"): "interrupted",
    Stop("none", fault="the server ended the reply early"): """
        incomplete max_messages reasoning_deadline_exceeded
    """,
    Stop("none", fault="the model refused"): """
        refusal content_filter content_filtered guardrail_intervened
        safety recitation language blocklist prohibited_content spii escalation model_armor
        image_safety image_recitation image_prohibited_content
    """,
    Stop("none", failed=True, fault="the model's output was not valid"): """
        malformed_function_call malformed_response malformed_tool_use malformed_model_output
        unexpected_tool_call too_many_tool_calls schema_enforcement_failed no_image
    """,
    Stop("none", failed=True, fault="the provider did not finish the reply"): """
        failed error cancelled abort timeout server_timeout insufficient_system_resource
        other image_other missing_thought_signature pup_limited_disabled
    """,
    Stop("none", fault="the reply stopped for an unknown reason"): "finish_reason_unspecified",
}
STOPS = {word: stop for stop, words in _WORDS.items() for word in words.split()}


@lru_cache(256)
def meaning(stop: str | None) -> Stop:
    """A reason that is not known may have cut a call short, but does not fail the run."""
    return STOPS.get((stop or "end").lower(), STOPS["finish_reason_unspecified"])
