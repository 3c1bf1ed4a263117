"""Giving a program what was recorded: its responses, its tools' results, and its session."""

import ast
import json
import re
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NoReturn, cast

from msgspec.structs import replace

from kernel.capture import Ending, MadeResponse, ModelCall, Recorder, last_place
from kernel.errors import KernelError, ToolFailed
from kernel.events import Failure, Note, Record, Reply, Retraction, ToolResult
from kernel.formats import EVENT_STREAM, JSON, Json, body, obj, response, value_of
from kernel.journal import blocks_around
from kernel.log import Session, journal_of, stream_of
from kernel.runs import (
    Outcome,
    Tool,
    as_returned,
    basis_of,
    note_of,
    notebook,
    offered,
    settings_at,
)
from kernel.values import copied

from .compare import Comparer, RequestReader, SentRequest, request_of
from .fixtures import by_age, log_of, without_notes
from .recording import RecordedCall, RecordedStep, Recording

NOT_RUN = ToolResult(error="This call was never recorded, so it was not run.", error_type="NotRun")
_NO_RETRY, _RETRY_AT_ONCE = {"x-should-retry": "false"}, {"retry-after-ms": "1"}


class Playback:
    """A recording, and the steps of it that the program has `taken` again.

    Once it has `stopped`, that error refuses every further step. Hold `lock` to change it.
    """

    def __init__(
        self, recording: Recording, comparer: Comparer, live_tools: Collection[str]
    ) -> None:
        self.recording, self.comparer, self.live_tools = recording, comparer, live_tools
        self.lock, self.reader = threading.RLock(), RequestReader()
        self.taken: list[RecordedStep] = []
        self.stopped: KernelError | None = None
        self._outlines: dict[Comparer, dict[int, list[RecordedStep]]] = {}

    def unused(self) -> Iterator[RecordedStep]:
        return (step for step in self.recording.steps if not step.used)

    def unused_like(self, sent: SentRequest, comparer: Comparer) -> Iterator[RecordedStep]:
        """The captured steps whose requests may match this one, found without trying each."""
        if (outlines := self._outlines.get(comparer)) is None:
            outlines = self._outlines[comparer] = {}
            for step in (step for step in self.unused() if step.asked):
                outlines.setdefault(comparer.outline(request_of(step)), []).append(step)
        return (step for step in outlines.get(comparer.outline(sent), ()) if not step.used)

    def hand_over(self, step: RecordedStep, call: ModelCall) -> MadeResponse:
        """Raises the HTTP client's error if the recorded call brought no response."""
        if not step.used:
            step.used = True
            self.taken.append(step)
        last_place.get([]).append(step.place)
        if isinstance(step.event, Reply):
            return as_response(step, step.event, call)
        return _as_error(step.event, retried=self._was_retried(step))

    def require_going(self) -> None:
        if self.stopped:
            raise self.stopped

    def stop(self, error: KernelError) -> NoReturn:
        self.stopped = self.stopped or error
        raise self.stopped

    def _was_retried(self, step: RecordedStep) -> bool:
        """Whether the same request was sent again. The headers that decided that are not stored."""
        if not step.asked:
            return False
        sent = request_of(step)
        compared = (self.comparer.request(s, sent) for s in self.unused_like(sent, self.comparer))
        return any(each.only_setup and each.stored.settings == sent.settings for each in compared)


def as_response(step: RecordedStep, reply: Reply, call: ModelCall) -> MadeResponse:
    whole = response(call.format, step.record.seq, reply, [(c.seq, c.made) for c in step.calls])
    error = _lost_connection(step.broke) if step.broke else None
    if error and not call.streamed:
        raise error
    request = call.body if call.streamed else None
    content, kind = body(call.format, call.path, whole, request, ends=not error)
    return MadeResponse(content, content_type=kind, error=error)


def _as_error(failure: Failure, *, retried: bool) -> MadeResponse:
    """The `traceback` of a refused call is the body of its response, where that is known."""
    if (status := failure.status) is None:
        raise _lost_connection(failure)
    if (content := failure.traceback) is None:
        error = {"type": "error", "error": {"code": status, "message": failure.error}}
        return MadeResponse(json.dumps(error).encode(), status, headers=_NO_RETRY)
    kind = EVENT_STREAM if content.lstrip().startswith(("data:", "event:")) else JSON
    headers = _RETRY_AT_ONCE if retried else _NO_RETRY
    if found := re.search(r'"request_id": ?"([\w-]+)"', content, re.ASCII):
        headers = {**headers, "request-id": found[1]}
    return MadeResponse(content.encode(), status, kind, headers)


def _lost_connection(failure: Failure) -> Exception:
    """An error of both httpx2 and httpx, since an SDK catches only those of the one it knows."""
    name, bases = failure.error_type or "", list[type[Exception]]()
    for client in filter(None, map(sys.modules.get, ("httpx2", "httpx"))):
        named = getattr(client, name, None)
        if not (isinstance(named, type) and issubclass(named, client.TransportError)):
            named = client.ReadTimeout if "Timeout" in name else client.ConnectError
        bases += [] if named in bases else [named]
    kinds = tuple(bases) or (ConnectionError,)
    error: Exception = type(kinds[0].__name__, kinds, {})(_message_of(failure))
    return error


def outcome_of(call: RecordedCall, tool: Tool | None) -> Outcome:
    result = call.result or NOT_RUN
    if result.error is None:
        return Outcome(None, _value(result, tool))
    return Outcome(None, error=_exception(call, result))


def _value(result: ToolResult, tool: Tool | None) -> Any:
    """What the tool returned, as the type that it says it returns."""
    given = copied(value_of(result))
    if tool is None:
        return given
    with suppress(ValueError):
        return as_returned(tool, given)
    # A result that was recorded from a message is the text that the program made of it.
    for read in (json.loads, ast.literal_eval) if isinstance(given, str) else ():
        with suppress(ValueError, SyntaxError):
            return as_returned(tool, read(given))
    if obj(given).keys() == {"result"}:
        with suppress(ValueError):
            return as_returned(tool, given["result"])
    return given


def _exception(call: RecordedCall, result: ToolResult) -> Exception:
    """Of the recorded class, if that is imported, and with the recorded message."""
    message = _message_of(result)
    named = [kind for kind in _kinds(Exception) if kind.__name__ == result.error_type]
    # Of classes with one name, the traceback ends with the right one's module.
    named.sort(key=lambda k: f"\n{k.__module__}.{k.__qualname__}" not in (result.traceback or ""))
    for kind in named[:1]:
        # Its own constructor may want arguments that were not recorded.
        with suppress(Exception):
            error = kind.__new__(kind)
            error.args = (ast.literal_eval(message),) if issubclass(kind, KeyError) else (message,)
            if str(error) == message:
                return error
        with suppress(Exception):
            worded: Any = type(kind.__name__, (kind,), {"__str__": lambda _: message})
            return cast(Exception, worded.__new__(worded))
    return ToolFailed(message, session=call.session, seq=call.seq)


def _message_of(ended: Failure | ToolResult) -> str:
    text = ended.error or ""
    return "" if text == ended.error_type else text.removeprefix(f"{ended.error_type}: ")


def _kinds(base: type[Exception]) -> Iterator[type[Exception]]:
    yield base
    for kind in type.__subclasses__(base):
        yield from _kinds(kind)


class Scratch:
    """`rerun.chat`, the session that a rerun writes to. It is made only if someone needs it.

    An agent on the kernel's loop or an adapter writes to it. For any other, a `recorder` does.
    If the new run is to be `kept`, it is written from its first step on.
    """

    def __init__(self, playback: Playback, *, kept: bool) -> None:
        self._playback, self._recording, self._kept = playback, playback.recording, kept
        # Read now, since a fixture's log is closed when the block ends.
        self._user = self._recording.chat.user_id
        self._chat: Session | None = None
        self.recorder: Recorder | None = None
        self._captured = any(step.event.request is not None for step in self._recording.steps)
        # The notes that the next step needs, those that were last given, and their copies here.
        self._notes = self._next_notes()
        self._given: list[Record] = []
        self._copies: list[Record] = []
        # The replies that the agent has yet to record, and the last seq that was looked at.
        self._awaited: list[RecordedStep] = []
        self._seen = len(self._recording.before)

    @property
    def chat(self) -> Session:
        with self._playback.lock:
            return self._chat or self._open()

    def begin_step(self) -> None:
        """Before a model call or a marked tool."""
        with self._playback.lock:
            if self._kept and not self._chat:
                self._captured = True  # An agent that has not asked for it does not write to it.
                self._open()

    def took(self, step: RecordedStep, call: ModelCall, answer: MadeResponse) -> None:
        """For a request that the recording has answered."""
        if self.recorder:
            self.recorder.model(call)
            call.response.tell(Ending(answer.status, answer.content, 0.0, error=answer.error))
        if step.chat is self._recording.chat and isinstance(step.event, Reply):
            self._awaited += [] if self._captured else [step]
            self._notes = self._next_notes()
            self._give_notes()

    def sent(self, call: ModelCall) -> None:
        """For a request that goes to the real model."""
        if self._captured and self.chat and self.recorder:
            self.recorder.model(call)

    def has_own_loop(self) -> bool:
        """Whether the agent is in a run of the session, or has just built its context."""
        if self._chat is None:
            return False
        stream, basis = stream_of(self._chat), basis_of(offered())
        built = basis and basis.session == stream.id and basis.receipt.seen == stream.now().seq
        return bool(built or blocks_around(stream.journal, stream.id))

    def stored_settings(self) -> Iterator[tuple[RecordedStep, Json, Json]]:
        """For each reply that the agent has stored since, the recorded settings and its own."""
        if not (self._chat and self._awaited):
            return
        for record in (stream := stream_of(self._chat)).read(self._seen):
            self._seen = record.seq
            if isinstance(record.event, Reply) and self._awaited:
                step = self._awaited.pop(0)
                stored = settings_at(stream_of(step.chat).at(step.record.seq))
                old = step.setup.settings if step.setup else stored
                if new := old and settings_at(stream.at(record.seq)):
                    yield step, old, new

    def _open(self) -> Session:
        recording, user, id = self._recording, self._user, self._recording.chat.id
        # Captured steps that were taken already are as the recording has them.
        ends = [
            s.record.seq + len(s.calls) for s in self._playback.taken if s.chat is recording.chat
        ]
        ends += [call.ended for call in recording.calls if call.used and call.session == id]
        past = recording.records[: max([len(recording.before), *(ends if self._captured else ())])]
        log = log_of((replace(record, event=without_notes(record.event)) for record in past), user)
        self._chat = chat = log.session(id, user=user)
        if self._captured:
            self.recorder = Recorder(journal_of(log), stream_of(chat))
        self._give_notes()
        return chat

    def _next_notes(self) -> list[Record]:
        recording = self._recording
        step = next((s for s in self._playback.unused() if s.chat is recording.chat), None)
        return recording.notes_for(step) if step or not self._playback.taken else self._notes

    def _give_notes(self) -> None:
        """The notes change as they did in the recording."""
        if self._chat and self._notes != self._given:
            gone = [Retraction(r.seq, r.seq, note_of(r).scope) for r in self._copies]
            new = [Note(n.text, n.scope) for n in map(note_of, sorted(self._notes, key=by_age))]
            book = notebook(journal_of(self._chat.log), self._chat.user_id)
            self._given, self._copies = self._notes, book.append(*gone, *new)[len(gone) :]
