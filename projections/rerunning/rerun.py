"""`rerun`: the user's own agent, run again with its model and tools answered from the log."""

import json
import os
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from re import Pattern
from typing import Any, Self

from kernel.capture import http as handling
from kernel.capture.http import MadeResponse, ModelCall
from kernel.errors import InvalidInput, KernelError
from kernel.events import Event, tag_of
from kernel.formats import detect
from kernel.formats.payloads import as_data
from kernel.inputs import check_count
from kernel.log import Session
from kernel.runs.terms import Tool
from kernel.store.codec import dump
from kernel.values import plain

from . import fixtures
from .changes import Changes, tally
from .comparing import Comparer, Mismatch, described, diff
from .progress import Progress
from .recording import Recording
from .scratch_chat import ScratchChat
from .stand_in import StandIn
from .taking_over import in_charge

_PATHS = {
    "openai": "/chat/completions",
    "openai-responses": "/responses",
    "anthropic": "/v1/messages",
    "gemini": "/-:generateContent",
}


class Rerun:
    """From `projections.rerun`, for `with`. `inputs` are the texts of the user's turns."""

    inputs: list[str]

    def __init__(self, progress: Progress, source: ExitStack) -> None:
        self.inputs = list(progress.recording.inputs)
        self._progress, self._open, self._entered = progress, source, False
        self._scratch = ScratchChat(progress)
        self._handler = StandIn(progress, self._scratch)

    @property
    def chat(self) -> Session:
        """A session in a scratch log, with the history before the run and the notes in force."""
        return self._scratch.chat

    @property
    def changes(self) -> Changes:
        """The calls, errors, final answer and tokens of the new run, beside the recorded ones."""
        recording = self._progress.recording
        old: list[Event] = [step.event for step in recording.steps]
        old += [event for call in recording.calls for event in (call.made, call.result) if event]
        ran = [result for _, result in self._handler.tools.ran()]
        return Changes(tally(old), tally([*self._progress.events, *ran]), self._progress.first)

    def model(self, **request: Any) -> dict[str, Any]:
        """The recorded response to a request, as a dict, for an agent that uses no SDK."""
        body = plain(as_data(request), lenient=True) | {"stream": False}
        call = handling.recognised(_PATHS[self._format(body)], dump(body))
        if call is None:
            raise InvalidInput('Give rerun.model a request, such as **context.to("openai").')
        answer = self._handler.answer(ModelCall(call.format, call.key, call.members, None, False))
        if not isinstance(answer, MadeResponse):
            assert self._progress.first is not None
            raise self._progress.first  # There is no real model to go on with.
        if answer.status >= 300:
            raise KernelError(
                f"The recorded call failed with {answer.status}: {answer.content.decode()}",
                status=answer.status,
            )
        response: dict[str, Any] = json.loads(answer.content)
        return response

    def __enter__(self) -> Self:
        if self._entered:
            raise InvalidInput("A rerun can be entered once. Call projections.rerun again.")
        self._entered = True
        with ExitStack() as held:
            held.push(self._open.pop_all())
            for record in self._progress.recording.lost[:1]:
                tag = tag_of(record.event)
                found = Mismatch("damaged" if tag == "damaged" else "erased", f"- {tag}")
                self._progress.differs(record.session, record.seq, found, stop=True)
            held.enter_context(in_charge(self._handler))
            self._open = held.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        progress = self._progress
        with self._open, progress.lock, ExitStack() as ending:
            ending.callback(progress.end_now)
            if error is not None and not isinstance(error, Exception):
                return
            if not progress.first:
                self._scratch.check_settings()
            if not (progress.first or error):
                self._require_all_used()
            if error is not progress.stopped:
                progress.require_going()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def _format(self, request: dict[str, Any]) -> str:
        """Plain messages are the same in two formats, so there the recording decides."""
        due = next((step.event for step in self._progress.recording.steps if not step.used), None)
        recorded = getattr(getattr(due, "wire", None), "format", None)
        plain_messages = "messages" in request and "system" not in request
        return "anthropic" if plain_messages and recorded == "anthropic" else detect(request)

    def _require_all_used(self) -> None:
        progress = self._progress
        # A live tool that is not guarded runs unseen.
        unseen = set(progress.live_tools) - handling.tool_names
        unused: list[tuple[str, int, list[Event]]] = [
            (call.session, call.seq, [call.made])
            for call in progress.recording.calls
            if call.claimed and not call.used and call.made.name not in unseen
        ]
        for step in [step for step in progress.recording.steps if not step.used][:1]:
            events: list[Event] = [step.event, *(call.made for call in step.calls)]
            unused.append((step.chat.id, step.record.seq, events))
        if unused:
            # Those of one session by seq, and the calls of a step that was not taken after it.
            last = unused[-1][0]
            session, seq, events = min(unused, key=lambda one: (one[0] != last, one[1]))
            progress.differs(session, seq, Mismatch("unused step", diff(described(events), "")))


def rerun(
    source: Session | str | os.PathLike[str],
    *,
    run: int | None = None,
    live: bool = False,
    live_tools: Collection[str | Tool] = (),
    ignore: Iterable[str | Pattern[str]] = (),
) -> Rerun:
    """For `with`: answer the model calls and tools inside from a session, or a fixture file.

    No model request is sent, and no tool runs unless it is in `live_tools`. The first difference
    from the recording raises `Diverged`, there and again on leaving. With `live`, the real model
    takes over at that point instead, and `changes` tells what came of it. `run` picks one run.
    `ignore` takes regular expressions for what may differ, such as times and ids.
    """
    if run is not None:
        check_count("run", run, least=1)
    given = live_tools if isinstance(live_tools, list | tuple | set | frozenset) else [live_tools]
    names = {getattr(tool, "__name__", tool) for tool in given}
    if not all(isinstance(name, str) for name in names):
        raise InvalidInput('live_tools is a list of names, such as ["find_order"].')
    comparer = Comparer(ignore)
    with ExitStack() as opened:
        if isinstance(source, str | os.PathLike):
            source = fixtures.opened(source)
            opened.enter_context(source.log)
        tools = {str(name) for name in names}
        progress = Progress(Recording(source, run, tools), comparer, bool(live), tools)
        return Rerun(progress, opened.pop_all())
