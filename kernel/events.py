"""The vocabulary: every kind of event that a log holds."""

import json
from datetime import datetime
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from .error_rule import plainly_an_error

Scope: TypeAlias = Literal["project", "user"]
Doubt: TypeAlias = Literal[
    "started", "imported", "forked", "damaged", "erased", "unguarded", "equal"
]

# Raise it whenever the same receipt would give another request. See `receipts_v1`.
RECEIPT_VERSION = 2


class Usage(Struct, frozen=True, omit_defaults=True):
    """Tokens. `input` includes `cached` and `cache_write`; `output` includes `reasoning`.

    `cache_write_1h` is the part of `cache_write` that is kept for an hour. `inner` holds the
    requests that the server made by itself, each with its model; the other counts include them.

    `tier` is the service tier if it was not the standard one: `batch`, `flex`, `priority` and so
    on. `units` are what else has a price, by genai-prices' names, such as `output_image_tokens` or
    `web_searches`. A `partial` usage lacks a count, so its cost is unknown.
    """

    input: int = 0
    output: int = 0
    cached: int = 0
    reasoning: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    inner: "tuple[tuple[str | None, Usage], ...]" = ()
    tier: str | None = None
    units: dict[str, int] | None = None
    partial: bool = False


class Spent(Struct, frozen=True, omit_defaults=True, gc=False):
    """What the model call at `seq` used, with none of its content.

    Copies of one response have the same `response`, a digest of its id or, from Codex, its counts.
    """

    seq: int
    model: str | None = None
    usage: Usage | None = None
    duration: float | None = None
    response: int | None = None
    source: Literal["capture", "codex"] | None = None


class Media(Struct, frozen=True, omit_defaults=True):
    """An attachment, held as base64 `data` or named by `url`; with neither, a provider's file."""

    kind: Literal["image", "audio", "video", "document"]
    mime: str | None = None
    data: str | None = None
    url: str | None = None
    name: str | None = None


class Wire(Struct, frozen=True):
    """What only one provider's format understands, kept so that it goes back exactly."""

    format: str
    data: Any


class Receipt(Struct, frozen=True, omit_defaults=True):
    """Enough to rebuild a context from the log, which had reached seq `seen`. It holds no text.

    The history after seq `cut` was sent, behind the user turn at seq `turn` if the cut fell
    inside a run. `summary` is the seq of the summary that stood for the rest, or 0 for the one
    stored with this reply. `shortened` pairs a seq with the estimated tokens left of its event,
    and `summary_length` says the same of the summary. `notes` are seqs by session, and `recalled`
    gives session, seq, and the start and end of an excerpt. `digest` is keyed with the salts of
    the events that were sent, so it gives nothing away once one of them is erased.

    `version` names the rules by which the request was written. In `shortened`, -1 says that only
    the event's pictures were left out. With `read_result`, the marks named that tool.
    With `dated`, each note had its date.
    """

    seen: int
    digest: str = ""
    tokens: int = 0
    budget: int | None = None
    turns: int | None = None
    past_tools: bool = True
    cut: int = 0
    turn: int | None = None
    summary: int | None = None
    summary_length: int | None = None
    shortened: tuple[tuple[int, int], ...] = ()
    notes: tuple[tuple[str, tuple[int, ...]], ...] = ()
    notes_left_out: int = 0
    recalled: tuple[tuple[str, int, int, int], ...] = ()
    read_result: bool = False
    version: int = 1
    dated: bool = False


class CallRef(Struct, frozen=True, omit_defaults=True):
    """The call at `seq` of `session`, which ran under the idempotency `key`."""

    session: str
    seq: int
    key: str | None = None


class Event(Struct, frozen=True, omit_defaults=True, tag_field="type", gc=False):
    """The base of all events."""


class Instructions(Event, frozen=True, tag="system"):
    """The system prompt. An `inline` one keeps its place in the conversation."""

    text: str
    inline: bool = False
    wire: Wire | None = None


class UserTurn(Event, frozen=True, tag="user"):
    """What the person sent, and the tags of the run that it begins.

    It came `again` if the run before it had the same turn, and was still going when it arrived.
    """

    text: str
    tags: dict[str, str] | None = None
    media: tuple[Media, ...] = ()
    wire: Wire | None = None
    again: bool = False


class Reply(Event, frozen=True, tag="reply"):
    """One model response. The calls that it made follow it as `ToolCall` events.

    `stop` is `end`, `tool_calls`, `length`, `refusal`, `paused`, `interrupted`, or the
    provider's own word when it is none of those. `id` is the provider's. `duration` is the seconds
    that the call took, and `first_token` those until a stream's first piece.

    A captured reply has the seq of its `request`, or 0 there if its receipt stands for that.
    """

    text: str
    reasoning: str | None = None
    model: str | None = None
    usage: Usage | None = None
    stop: str | None = None
    media: tuple[Media, ...] = ()
    receipt: Receipt | None = None
    wire: Wire | None = None
    id: str | None = None
    duration: float | None = None
    first_token: float | None = None
    request: int | None = None


class ToolCall(Event, frozen=True, tag="tool_call"):
    """A request to run a tool. `arguments` is the raw text when that is not a JSON object.

    A `direct` call was made by `Session.call`, inside the call at seq `parent` if that is set.
    It came `afterwards` if the run was done by then. `masked` says that redaction changed the
    arguments. `guarded` is a framework's word on whether the call is claimed before it runs.
    """

    name: str
    arguments: dict[str, Any] | str
    id: str | None = None
    direct: bool = False
    parent: int | None = None
    masked: bool = False
    wire: Wire | None = None
    afterwards: bool = False
    guarded: bool | None = None


class ToolStarted(Event, frozen=True, tag="tool_started"):
    """The claim on the call at seq `call`, written before its tool runs.

    `name` and `arguments` are what really runs, if the call was edited on its way to the tool.
    `masked` says that redaction changed them. Every call through seq `settled` had a known
    outcome by then, so a search for equal calls need read no further back.
    """

    call: int
    idempotency_key: str | None = None
    name: str | None = None
    arguments: dict[str, Any] | None = None
    masked: bool = False
    settled: int | None = None


class ToolResult(Event, frozen=True, tag="tool_result"):
    """The `output` or `error` of the call at seq `call`, with its `duration` in seconds.

    Appended without `call`, it answers the latest unanswered call with its `id` (or `name`).
    `flagged_ok` is a format's own word that this is no error. A `late` result came after
    another had answered the call. `origin` is the file and line that it was imported from.
    If the tool did not run because an equal call had, this `repeats` that call's result.
    """

    output: Any = None
    error: str | None = None
    call: int | None = None
    id: str | None = None
    name: str | None = None
    duration: float | None = None
    error_type: str | None = None
    traceback: str | None = None
    media: tuple[Media, ...] = ()
    flagged_ok: bool = False
    clipped: bool = False
    late: bool = False
    origin: str | None = None
    wire: Wire | None = None
    repeats: CallRef | None = None

    @property
    def text(self) -> str:
        """The result as a model reads it."""
        if self.error is not None:
            return self.error
        if isinstance(self.output, str):
            return self.output
        return json.dumps(self.output, ensure_ascii=False)

    @property
    def failed(self) -> bool:
        """Whether it is an error: by its flag or, when it has none, because it plainly is."""
        return self.error is not None or (not self.flagged_ok and plainly_an_error(self.output))


class Note(Event, frozen=True, tag="note"):
    """A long-term fact. A `held` one is not in force until a `Decision` allows it.

    Once it is in force, the note that it `replaces`, named by session and seq, is withdrawn.
    """

    text: str
    scope: Scope
    held: bool = False
    by: str | None = None
    replaces: tuple[str, int] | None = None


class Failure(Event, frozen=True, tag="failure"):
    """The exception or interrupt that ended a run.

    After a final reply it changes nothing, unless it `overrules` that, as a framework's may.
    For a captured model call, `request` is the seq of what was sent. If the provider refused that
    with an HTTP `status`, `traceback` holds the body of its response.
    """

    error: str
    error_type: str | None = None
    traceback: str | None = None
    overrules: bool = False
    request: int | None = None
    status: int | None = None


class Done(Event, frozen=True, tag="done"):
    """A framework took a tool's result as the run's answer, so no reply follows."""


class Late(Event, frozen=True, tag="late"):
    """What a worker brought after its `run` had been replaced. It is no part of the history.

    A `reply` with no text or stop is a model call that only has to be counted.
    """

    run: int
    reply: Reply | None = None
    calls: tuple[ToolCall, ...] = ()
    failure: Failure | None = None


class Settings(Event, frozen=True, tag="settings"):
    """The requests from here on, less their messages: model, tool schemas and sampling."""

    data: dict[str, Any]


class Resent(Struct, frozen=True, omit_defaults=True):
    """The content of the event at `seq`, as a program sent it back: in another form."""

    seq: int
    wire: Wire | None = None
    id: str | None = None
    name: str | None = None


Item: TypeAlias = int | Resent


class Request(Event, frozen=True, tag="request"):
    """What a captured model call was sent. It holds no text.

    An item is the seq of an event, or a `Resent`. A negative seq adds that event's text to the
    message before. A pair is a slice of the items of the session's last request. `follows` is
    the id of the response that the provider was asked to continue. `settings` are those in which
    it differs from the session's, such as `max_tokens`.
    """

    format: str
    items: tuple[Item | tuple[int, int], ...]
    follows: str | None = None
    settings: dict[str, Any] | None = None


class Extra(Event, frozen=True, tag="extra"):
    """Something in a `Request` that is no part of the history, such as an edited message."""

    event: Instructions | UserTurn | Reply | ToolCall | ToolResult


class Child(Event, frozen=True, tag="child"):
    """A sub-agent's `session`, begun in `run`, and inside the call at seq `call` if that is set."""

    session: str
    name: str
    run: int = 0
    call: int | None = None


class Parent(Event, frozen=True, tag="parent"):
    """A child session's first event: it was begun by the `Child` at `seq` of `session`."""

    session: str
    seq: int


class Score(Event, frozen=True, tag="score"):
    """A rating of the run numbered `run`. It is no part of the history."""

    name: str
    value: int | float | str
    run: int
    comment: str | None = None


class Summary(Event, frozen=True, tag="summary"):
    """A stand-in, made `by` a summariser, for the history from the start through seq `upto`.

    When that ends inside a run, `turn` is the seq of the run's user turn. `reply` has the model,
    tokens and time of all the summariser's model calls, and no text.
    """

    text: str
    upto: int
    by: str = "builtin"
    turn: int | None = None
    reply: Reply | None = None


class Decision(Event, frozen=True, tag="decision"):
    """The call at seq `target`, or with `scope` the note, is allowed, denied, or (None) held.

    A call that is `due` is run by the next `run_tools`, whichever run is current by then.
    A call that `equals` one that may have run waits for that one's outcome, not for approval.
    """

    target: int
    allow: bool | None
    scope: Scope | None = None
    due: bool = False
    equals: CallRef | None = None


class Retraction(Event, frozen=True, tag="retraction"):
    """Takes seq `first` through `last` out of the history or, with `scope`, withdraws a note.

    `run` is the run that is current afterwards, when that changes. In a `rewrite` a framework
    shortens or edits its history: what happened still stands, and no run is undone.
    """

    first: int
    last: int
    scope: Scope | None = None
    run: int | None = None
    rewrite: bool = False


class Fork(Event, frozen=True, tag="fork"):
    """A session's first own event: it shares the events of `parent` through seq `upto`."""

    parent: str
    upto: int


class Erasure(Event, frozen=True, tag="erasure"):
    """Proof that the content of these inclusive ranges of seq was removed on purpose.

    `keys` has a digest of each `key` that went with them, so that a retry is still stopped.
    `spent` keeps what their model calls used, so that totals stay right.
    """

    ranges: tuple[tuple[int, int], ...]
    keys: tuple[str, ...] = ()
    spent: tuple[Spent, ...] = ()


class Job(Event, frozen=True, tag="job"):
    """A scheduled job's claim on the time it was `due`, or its outcome."""

    name: str
    status: Literal["started", "ok", "failed"]
    due: datetime
    duration: float | None = None
    detail: str | None = None


class Import(Event, frozen=True, tag="import"):
    """Follows events that came from `source`, so that nobody knows if their open calls ran."""

    source: str
    format: str
    entries: int = 0


class State(Event, frozen=True, tag="state"):
    """A framework's own state."""

    framework: str
    kind: str
    data: Any = None


class Custom(Event, frozen=True, tag="custom"):
    """The application's own event."""

    name: str
    data: Any = None


class Erased(Event, frozen=True, tag="erased"):
    """Read in place of an erased event: its `tag`, and the seq of its `call` if it had one."""

    tag: str
    call: int | None = None


class Unknown(Event, frozen=True, tag="unknown"):
    """Read in place of an event of a type that this version does not know."""

    tag: str
    version: int
    data: Any = None


class Damaged(Event, frozen=True, tag="damaged"):
    """Marks, inside the kernel, where events are unreadable or missing. Never handed to users."""


class Record(Struct, frozen=True, gc=False):
    """An event in its place. `run` is the number of its run, 0 before the first user turn."""

    position: int
    session: str
    seq: int
    at: datetime
    event: Event
    run: int = 0


class PendingCall(Struct, frozen=True):
    """A call with no result.

    A live worker has a `running` one. An `uncertain` one may have run, for the `reason` given, or
    waits for the call that it `equals`, which may have. A `held` one waits for approval.
    `parent` is the seq of the call inside which it was made.
    """

    session: str
    seq: int
    name: str
    arguments: dict[str, Any] | str
    id: str | None = None
    parent: int | None = None
    started: bool = False
    attempts: int = 0
    uncertain: bool = False
    reason: Doubt | None = None
    held: bool = False
    allowed: bool = False
    idempotency_key: str | None = None
    running: bool = False
    equals: CallRef | None = None


def tag_of(event: Event) -> str:
    """An event's tag; for an erased one, the tag that it had."""
    return event.tag if type(event) is Erased else _TAGS[type(event)]


def call_of(event: Event) -> int | None:
    """The seq of the call that an event belongs to, or was made inside."""
    if type(event) is Decision:
        return None if event.scope else event.target
    return event.parent if type(event) is ToolCall else getattr(event, "call", None)


_TAGS = {kind: str(kind.__struct_config__.tag) for kind in Event.__subclasses__()}
