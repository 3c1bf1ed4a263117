"""Steps that the adapters share: beginning a run, recording a model call, and ending the run."""

from collections.abc import Callable, Container, Sequence
from importlib.metadata import version
from typing import Any, TypeAlias

from ..errors import InvalidInput, MissingExtra, UncertainCall
from ..events import (
    Done,
    Event,
    PendingCall,
    Record,
    Reply,
    Retraction,
    ToolCall,
    UserTurn,
    call_of,
    tag_of,
)
from ..folds.calls import OpenCall, pending, require_none_open, uncertain_error
from ..journal.policy import masked
from ..journal.stream import Stream
from ..journal.view import View
from ..log import Session
from ..runs import replies
from ..runs.arguments import Refusal
from ..runs.guard import Attempt
from ..runs.terms import FRAMEWORK_REPORTS, MASKED, OnUncertain, Terms

# A function of the session that gives a `projections.Conversation`, which the kernel cannot name.
Projection: TypeAlias = Callable[[Session], Any]

NOT_RUN = Refusal("NotRun", "The run was interrupted before this call started, so it was not run.")
_ALLOWED = Refusal("NotRun", "A person allowed another try at this call. Ask for it again.")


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


def repeats(stream: Stream, turn: UserTurn) -> bool:
    """Whether this turn is a retry: the same as that of the current run, which did not complete."""
    state = stream.now().state
    record = None if state.status == "completed" else stream.record(state.turn)
    if not (record and isinstance(first := record.event, UserTurn)):
        return False
    stored = masked(turn) if stream.journal.policy.redact else turn
    return isinstance(stored, UserTurn) and (first.text, first.media) == (stored.text, turn.media)


def framework_terms(tool: object, uncertain: OnUncertain, refusal: Refusal | None = None) -> Terms:
    return Terms(tool, uncertain, refusal, with_id=True, how_to_report=FRAMEWORK_REPORTS)


def if_masked(stream: Stream, seq: int, arguments: object) -> Refusal | None:
    """A refusal, if the framework would hand the tool these `arguments` with their masks."""
    made = (call := stream.now().call(seq)) and call.made
    return MASKED if made and made.masked and arguments == made.arguments else None


def abandon_open_calls(
    stream: Stream, uncertain: OnUncertain, spared: Container[object] = ()
) -> list[int]:
    """Answer the calls that an interrupted run left open, without running them. Give their seqs.

    The calls whose ids are `spared` get their results from elsewhere.
    """
    answered = []
    while calls := [
        call
        for call in stream.now().state.unanswered
        if call.doubt or (call.made and call.made.id not in spared)
    ]:
        blocked: list[OpenCall] = []
        for call in sorted(calls, key=lambda call: not (call.doubt or call.held)):
            if blocked and not (call.doubt or call.held):
                break  # The others are left as they are, for whoever resumes the run.
            refusal = _ALLOWED if call.allowed and call.attempts else NOT_RUN
            attempt = Attempt(stream, framework_terms(None, uncertain, refusal), call.seq)
            if (outcome := attempt.begin()) and outcome.record is None:
                blocked.append(call)
            elif attempt.answered:
                answered.append(call.seq)
        if doubted := pending(call for call in blocked if call.doubt):
            raise uncertain_error(stream.id, doubted, FRAMEWORK_REPORTS)
        if any(call.held for call in blocked):
            require_none_open(stream.id, pending(calls))
    return answered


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
