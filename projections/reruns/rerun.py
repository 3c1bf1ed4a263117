"""`rerun`: the user's own agent, run again with its model and tools answered from the log."""

import json
import os
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from re import Pattern
from typing import Any, Self

from kernel.capture import http
from kernel.capture.http import MadeResponse, ModelCall
from kernel.errors import InvalidInput, KernelError
from kernel.events import Event, tag_of
from kernel.formats import detect
from kernel.formats.payloads import as_data
from kernel.inputs import check_count
from kernel.log import Log, Session, journal_of
from kernel.runs.terms import Tool
from kernel.store.codec import dump
from kernel.values import plain

from .compare import Comparer, Mismatch
from .fence import Fence, in_charge
from .fixtures import Fixture, fixture_of
from .launches import Launches
from .player import Player
from .progress import Changes, Progress, tally
from .recording import Recording
from .scratch import Scratch

_PATHS = {
    "openai": "/chat/completions",
    "openai-responses": "/responses",
    "anthropic": "/v1/messages",
    "gemini": "/-:generateContent",
}


class Rerun:
    """From `projections.rerun`, for `with`. `inputs` are the texts of the user's turns.

    Afterwards, `updated` says whether the fixture was rewritten.
    """

    inputs: list[str]
    updated: bool

    def __init__(
        self, progress: Progress, allow: Iterable[str], updates: Fixture | None, source: ExitStack
    ) -> None:
        self.inputs, self.updated = list(progress.recording.inputs), False
        self._progress, self._updates, self._entered = progress, updates, False
        self._scratch = Scratch(progress, kept=bool(updates and progress.live))
        self._player = Player(progress, self._scratch)
        self._fence, self._open = Fence(self._player, allow), source.pop_all()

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
        ran = [result for _, result in self._player.tools.ran()]
        return Changes(tally(old), tally([*self._progress.events, *ran]), self._progress.first)

    def model(self, **request: Any) -> dict[str, Any]:
        """The recorded response to a request, as a dict, for an agent that uses no SDK."""
        body = plain(as_data(request), lenient=True) | {"stream": False}
        call = http.recognised(_PATHS[self._format(body)], dump(body))
        if call is None:
            raise InvalidInput('Give rerun.model a request, such as **context.to("openai").')
        answer = self._player.model(ModelCall(call.format, call.key, call.members, None, False))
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
            held.enter_context(in_charge(self._fence))
            self._open = held.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        progress = self._progress
        with self._open, progress.lock, ExitStack() as ending:
            ending.callback(progress.end_now)
            # A program that has diverged may well exit, which must not hide the difference.
            if not isinstance(error, Exception | SystemExit | None):
                return
            if not progress.first:
                self._scratch.check_settings()
            # A live tool that is not guarded runs unseen.
            left_out = progress.left_out({*progress.live_tools} - http.tool_names)
            if left_out and not (progress.first or error):
                progress.differs(*left_out)
            if error is not progress.stopped:
                progress.require_going()
            as_recorded = error is None or (not left_out and progress.recording.raised_too(error))
            if self._updates and as_recorded and not progress.stopped:
                self._update(self._updates)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def _format(self, request: dict[str, Any]) -> str:
        """Plain messages are the same in two formats, so there the recording decides."""
        due = next((step.event for step in self._progress.unused()), None)
        recorded = getattr(getattr(due, "wire", None), "format", None)
        plain_messages = "messages" in request and "system" not in request
        return "anthropic" if plain_messages and recorded == "anthropic" else detect(request)

    def _update(self, fixture: Fixture) -> None:
        if self._progress.first:
            self._store_new_run(fixture)
        elif self._progress.outdated:
            fixture.update(self._progress.setups)
        self.updated = bool(self._progress.first or self._progress.outdated)

    def _store_new_run(self, fixture: Fixture) -> None:
        if self._scratch.recorder:
            self._scratch.recorder.finish(None)
        # An agent that did nothing at all must not cost the recording.
        if not self._progress.events:
            assert self._progress.first is not None
            raise self._progress.first
        fixture.write(fixture_of(self.chat))


def rerun_of_program(
    log: Log,
    command: list[str],
    *,
    live: bool,
    live_tools: Collection[str],
    ignore: Iterable[str],
    allow: Iterable[str],
) -> Rerun | None:
    """Of all the conversations of a command's last capture, if it has had one with no name."""
    launch = Launches(journal_of(log), command).latest()
    if not (recording := launch and Recording.of_sessions(log, launch.sessions, live_tools)):
        return None
    progress = Progress(recording, Comparer(ignore), live_tools, live=live, renews=False)
    return Rerun(progress, allow, None, ExitStack())


def recording_of(rerun: Rerun) -> Recording:
    return rerun._progress.recording  # noqa: SLF001


def rerun(
    source: Session | str | os.PathLike[str],
    *,
    run: int | None = None,
    live: bool = False,
    live_tools: Collection[str | Tool] = (),
    ignore: Iterable[str | Pattern[str]] = (),
    allow: Iterable[str] = (),
    update: bool = False,
) -> Rerun:
    """For `with`: answer the model calls and tools inside from a session, or a fixture file.

    No tool runs unless it is in `live_tools`. Outside those, no request, connection or program gets
    out but to the hosts and programs in `allow`. The first difference from the recording raises
    `Diverged`, there and again on leaving. With `live`, the real model takes over at that point
    instead, and `changes` tells what came of it. `run` picks one run. `ignore` takes regular
    expressions for what may differ, such as times and ids. `update` rewrites a fixture in which
    only prompts and settings differ or, with `live`, stores the new run in it.
    """
    is_file = isinstance(source, str | os.PathLike)
    if update and not (is_file and run is None):
        raise InvalidInput(
            "Only a whole fixture can be updated, not a session or one run. Write fixtures with "
            "`kernel export --to fixture -o FOLDER`."
        )
    if run is not None:
        check_count("run", run, least=1)
    given = live_tools if isinstance(live_tools, list | tuple | set | frozenset) else [live_tools]
    names = {getattr(tool, "__name__", tool) for tool in given}
    if not all(isinstance(name, str) for name in names):
        raise InvalidInput('live_tools is a list of names, such as ["find_order"].')
    comparer = Comparer(ignore)
    with ExitStack() as opened:
        fixture, tools = None, {str(name) for name in names}
        if isinstance(source, str | os.PathLike):
            fixture = Fixture(source)
            source = fixture.chat
            opened.enter_context(source.log)
        recording = Recording(source, run, tools)
        if fixture:
            fixture.apply_updates(recording)
        renews = bool(update and not live)
        progress = Progress(recording, comparer, tools, live=bool(live), renews=renews)
        return Rerun(progress, allow, fixture if update else None, opened)
