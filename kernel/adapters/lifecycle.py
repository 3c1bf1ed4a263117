"""Steps that the adapters share: beginning a run, recording a model call, and ending the run.

Records as a framework wants them: a reply with its calls, each under an id of its own.
"""

import re
from collections.abc import Awaitable, Callable, Container, Iterable, Mapping, Sequence
from importlib.metadata import version
from typing import Any, TypeAlias

from msgspec.structs import replace

from ..errors import InvalidInput, MissingExtra, UncertainCall
from ..events import (
    Decision,
    Done,
    Event,
    PendingCall,
    Record,
    Reply,
    Retraction,
    ToolCall,
    ToolResult,
    UserTurn,
    call_of,
    tag_of,
)
from ..folds.calls import OpenCall, pending, require_none_open, uncertain_error, verdict
from ..journal.stream import Stream
from ..journal.view import View
from ..log import Session, stream_of
from ..polling import to_its_end
from ..runs import limits, outcomes, replies
from ..runs.equal_calls import is_current_turn
from ..runs.guard import Attempt, running_in
from ..runs.outcomes import is_running
from ..runs.terms import FRAMEWORK_REPORTS, MASKED, OnUncertain, Refusal, Terms

# A function of the session that gives a `projections.Conversation`, which the kernel cannot name.
Projection: TypeAlias = Callable[[Session], Any]
# Gives what holds the marks of each of an agent's tools, by name.
Tools: TypeAlias = Callable[[], Awaitable[Mapping[str, object]]]

NOT_RUN = Refusal("NotRun", "The run was interrupted before this call started, so it was not run.")
_ALLOWED = Refusal("NotRun", "A person allowed another try at this call. Ask for it again.")
_REPEATABLE = Refusal("Interrupted", "This call was interrupted. It is safe to ask for it again.")


def check_projection(context: object) -> None:
    if not callable(context):
        raise InvalidInput(
            "context is a function of the session, such as "
            "functools.partial(projections.context, budget=8000)."
        )


def unsupported(extra: str, package: str, tested: str, name: str) -> MissingExtra:
    """The error for a version of a framework that lacks a private `name` which we rely on."""
    return MissingExtra(
        f"The adapter needs {name}, which {package} {version(package)} lacks. "
        f'Install a version that has it: pip install "{package}=={tested}.*"',
        extra=extra,
    )


async def session_for_run(chat: Session) -> Session:
    """A run inside one of the session's own tools is a sub-agent's, and goes in a child."""
    inside = running_in(stream_of(chat))
    return await to_its_end(chat.child, inside.name[:40]) if inside else chat


def repeats(stream: Stream, turn: UserTurn) -> bool:
    """Whether this turn is a retry: the same as that of the current run, which did not complete."""
    return stream.now().state.status != "completed" and is_current_turn(stream, turn)


async def require_within_limits(stream: Stream, model: str | None) -> None:
    if limits.are_set(stream.journal):
        await to_its_end(lambda: limits.require_within(stream.now(), model))


def framework_terms(tool: object, uncertain: OnUncertain, refusal: Refusal | None = None) -> Terms:
    return Terms(tool, uncertain, refusal, with_id=True, how_to_report=FRAMEWORK_REPORTS)


def timed_out(attempt: Attempt, result: ToolResult) -> ToolResult:
    """A tool that was cut short may have taken effect, so an equal call must not simply run."""
    return result if attempt.terms.repeatable else replace(result, error_type="UncertainCall")


def if_masked(stream: Stream, seq: int, arguments: object) -> Refusal | None:
    """A refusal, if the framework would hand the tool these `arguments` with their masks."""
    made = (call := stream.now().call(seq)) and call.made
    return MASKED if made and made.masked and arguments == made.arguments else None


async def abandon_open_calls(
    stream: Stream, uncertain: OnUncertain, tools: Tools, spared: Container[object] = ()
) -> list[int]:
    """Answer the calls that an interrupted run left open, without running them. Give their seqs.

    A call that is still running is waited for. Those whose ids are `spared` get their results
    from elsewhere. `tools` is asked for only if a call may have run.
    """

    def left_open() -> list[OpenCall]:
        calls = stream.now().state.unanswered
        return [call for call in calls if call.doubt or (call.made and call.made.id not in spared)]

    answered = []
    while calls := await to_its_end(left_open):
        by_name = await tools() if any(call.doubt for call in calls) else {}
        blocked: list[OpenCall] = []
        for call in sorted(calls, key=lambda call: not (call.doubt or call.held)):
            if blocked and not (call.doubt or call.held):
                break  # The others are left as they are, for whoever resumes the run.
            tool = by_name.get(call.made.name) if call.made else None
            attempt = _Abandoned(stream, framework_terms(tool, uncertain), call.seq)
            try:
                outcome = await attempt.abegin()
            finally:
                await to_its_end(attempt.release)
            if not (outcome and outcome.record):
                blocked.append(call)
            else:
                answered.append(call.seq)
        if doubted := pending(call for call in blocked if call.doubt):
            raise uncertain_error(stream.id, doubted, FRAMEWORK_REPORTS)
        if any(call.held for call in blocked):
            require_none_open(stream.id, pending(calls))
    return answered


class _Abandoned(Attempt):
    """A call that is answered and never run. If it may be tried again, the model is told to ask."""

    def __init__(self, stream: Stream, terms: Terms, seq: int) -> None:
        super().__init__(stream, terms)
        self._seq = seq

    def find(self) -> None:
        self.seq = self._seq
        call = self.stream.now().call(self.seq)
        refusal = _ALLOWED if call and call.allowed and call.attempts else NOT_RUN
        if call and call.doubt and verdict(call, repeatable=self.terms.repeatable) == "run":
            if is_running(self.stream, call):
                self.seq = 0
                return
            outcomes.if_unchanged(self.stream, call, lambda _: Decision(call.seq, True))
            refusal = _REPEATABLE
        self.terms = replace(self.terms, refusal=refusal)


def require_never_started(stream: Stream, id: str | None) -> None:
    """A framework's saved state has a call that the history lacks. It may have run before that."""
    for claim in stream.read():
        if tag_of(claim.event) == "tool_started" and (seq := call_of(claim.event)):
            made = stream.record(seq)
            if not (made and isinstance(made.event, ToolCall)) or made.event.id == id:
                raise gone_error(stream, seq)


def gone_error(stream: Stream, seq: int) -> UncertainCall:
    return UncertainCall(
        f'The call to be resumed may be the one at event {seq} of session "{stream.id}", which was '
        "undone, erased or damaged. Find out whether it ran, then send a new message instead.",
        session=stream.id,
        calls=[PendingCall(stream.id, seq, "", {}, uncertain=True)],
    )


def append(
    stream: Stream,
    events: Sequence[Event],
    context: Any = None,
    settings: dict[str, Any] | None = None,
) -> list[Record]:
    """Append events. A reply among them gets the `settings` and the receipt of its `context`."""
    if not any(isinstance(event, Reply) for event in events):
        return stream.append(*events)
    sent = context if replies.basis_of(context) else None
    return replies.answer(stream, events, sent, settings)


def cost_only(stream: Stream, reply: Reply, settings: dict[str, Any] | None = None) -> None:
    """Count a model call that the framework did not keep: an empty reply, retracted at once."""
    if settings is not None:
        replies.answer(stream, [], None, settings)
    facts = Reply("", model=reply.model, usage=reply.usage, id=reply.id, duration=reply.duration)
    stream.transact(lambda view: [facts, Retraction(view.seq + 1, view.seq + 1)])


def instruct(stream: Stream, prompt: str | None) -> None:
    """Make the opening instructions those that the agent sends, even if it sends none."""
    opening = stream.now().instructions()
    # Instructions with a wire came as a message, which the agent's lack of a prompt does not undo.
    if prompt or (opening and getattr(opening.event, "wire", None) is None):
        replies.instruct(stream, prompt or "")


def complete(stream: Stream) -> None:
    """Complete a run whose answer is a tool's result, as with structured output."""

    def decide(view: View) -> list[Event]:
        state = view.state
        over = state.unanswered or state.status == "completed" or not view.current_run()
        return [] if over else [Done()]

    stream.transact(decide)


_SAFE = re.compile(r"[A-Za-z0-9_-]{1,40}")


def messages_of(records: Iterable[Record]) -> list[list[Record]]:
    """Each record alone, except that calls go with the reply that made them."""
    groups: list[list[Record]] = []
    for record in records:
        opener = groups[-1][0].event if groups else None
        if isinstance(record.event, ToolCall) and isinstance(opener, Reply | ToolCall):
            groups[-1].append(record)
        else:
            groups.append([record])
    return groups


def call_ids(records: Iterable[Record], format: str) -> dict[int, str | None]:
    """Each call's id by seq. A call from another format gets a new one if unsafe or taken."""
    ids: dict[int, str | None] = {}
    taken: set[str | None] = set()
    for record in records:
        if isinstance(call := record.event, ToolCall):
            own = call.wire is not None and call.wire.format == format
            fits = call.id and _SAFE.fullmatch(call.id) and call.id not in taken
            ids[record.seq] = call.id if own or fits else f"call_seq{record.seq}"
            taken.add(ids[record.seq])
    return ids
