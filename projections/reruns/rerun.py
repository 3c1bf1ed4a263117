"""`rerun`: the user's own agent, run again with its model and tools answered from the log."""

import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from re import Pattern
from typing import Any, Self

from msgspec import Struct

from kernel.capture import ModelCall, is_interrupt, recognised
from kernel.errors import Diverged, InvalidInput, KernelError
from kernel.events import Event, Failure, Reply, ToolCall, ToolResult, tag_of
from kernel.formats import as_data, detect
from kernel.inputs import check_count
from kernel.log import Log, Session
from kernel.redaction import mask
from kernel.runs import Tool
from kernel.store import dump
from kernel.values import plain

from .compare import Comparer, described, diff
from .fence import Fence, in_charge
from .fixtures import Fixture, fixture_of
from .launches import last_sessions
from .player import Player
from .recording import Recording

_PATHS = {
    "openai": "/chat/completions",
    "openai-responses": "/responses",
    "anthropic": "/v1/messages",
    "gemini": "/-:generateContent",
}
_MOST_ANSWERS = 5


def rerun(
    source: Session | str | os.PathLike[str],
    *,
    run: int | None = None,
    live: bool = False,
    live_tools: Collection[str | Tool] = (),
    ignore: Iterable[str | Pattern[str]] = (),
    allow: Iterable[str] = (),
    update: bool = False,
) -> "Rerun":
    """For `with`: answer the model calls and tools inside from a session, or a fixture file.

    No tool runs unless it is in `live_tools`. Outside those, no request, connection or program gets
    out but to the hosts and programs in `allow`. The first difference from the recording raises
    `Diverged`, there and again on leaving. With `live`, the real model takes over at that point
    instead, and `changes` tells what came of it. `run` picks one run. `ignore` takes regular
    expressions for what may differ, such as times and ids. `update` rewrites a fixture in which
    only prompts and settings differ or, with `live`, stores the new run in it.
    """
    if update and not (isinstance(source, str | os.PathLike) and run is None):
        raise InvalidInput(
            "Only a whole fixture can be updated, not a session or one run. Write fixtures with "
            "`kernel export --to fixture -o FOLDER`."
        )
    if run is not None:
        check_count("run", run, least=1)
    given = live_tools if isinstance(live_tools, list | tuple | set | frozenset) else [live_tools]
    names: set[Any] = {getattr(tool, "__name__", tool) for tool in given}
    if not all(isinstance(name, str) for name in names):
        raise InvalidInput('live_tools is a list of names, such as ["find_order"].')
    comparer = Comparer(ignore)
    with ExitStack() as opened:
        if isinstance(source, str | os.PathLike):
            fixture = Fixture(source)
            opened.enter_context(fixture.chat.log)
            recording = fixture.recording(run, names)
        else:
            fixture, recording = None, Recording(source, run, names)
        player = Player(recording, comparer, names, live=bool(live), update=bool(update))
        return Rerun(player, allow, fixture if update else None, opened)


def rerun_of_program(
    log: Log,
    command: list[str],
    *,
    live: bool,
    live_tools: Collection[str],
    ignore: Iterable[str],
    allow: Iterable[str],
) -> "Rerun | None":
    """Of all the conversations of a command's last capture, if it has had one with no name."""
    if not (recording := Recording.of_sessions(log, last_sessions(log, command), live_tools)):
        return None
    return Rerun(
        Player(recording, Comparer(ignore), live_tools, live=live), allow, None, ExitStack()
    )


class Rerun:
    """From `projections.rerun`, for `with`. `inputs` are the texts of the user's turns.

    Afterwards, `updated` says whether the fixture was rewritten.
    """

    inputs: list[str]
    updated: bool

    def __init__(
        self, player: Player, allow: Iterable[str], updates: Fixture | None, source: ExitStack
    ) -> None:
        self.inputs, self.updated = list(player.recording.inputs), False
        self._player, self._updates, self._entered = player, updates, False
        self._fence, self._open = Fence(player, allow), source.pop_all()

    @property
    def chat(self) -> Session:
        """A session in a scratch log, with the history before the run and the notes in force."""
        return self._player.scratch.chat

    @property
    def changes(self) -> "Changes":
        """The calls, errors, final answer and tokens of the new run, beside the recorded ones."""
        player, recording = self._player, self._player.recording
        old: list[Event] = [step.event for step in recording.steps]
        old += [event for call in recording.calls for event in (call.made, call.result) if event]
        new = [*player.events, *(result for _, result in player.live_results())]
        return Changes(_tally(old), _tally(new), player.first)

    def model(self, **request: Any) -> dict[str, Any]:
        """The recorded response to a request, as a dict, for an agent that uses no SDK."""
        body = plain(as_data(request), lenient=True) | {"stream": False}
        if not (call := recognised(_PATHS[self._format(body)], dump(body))):
            raise InvalidInput('Give rerun.model a request, such as **context.to("openai").')
        if not (answer := self._player.model(ModelCall(call.format, call.key, call.members))):
            assert self._player.first is not None
            raise self._player.first  # There is no real model to go on with.
        if answer.status >= 300:
            message = f"The recorded call failed with {answer.status}: {answer.content.decode()}"
            raise KernelError(message, status=answer.status)
        return dict(json.loads(answer.content))

    def __enter__(self) -> Self:
        if self._entered:
            raise InvalidInput("A rerun can be entered once. Call projections.rerun again.")
        self._entered = True
        with self._open:
            for record in self._player.recording.lost[:1]:
                tag = tag_of(record.event)
                field = "damaged" if tag == "damaged" else "erased"
                self._player.differs((record.session, record.seq), field, f"- {tag}", stop=True)
            self._open.enter_context(in_charge(self._fence))
            self._open = self._open.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        player = self._player
        with self._open, player.lock:
            try:
                if not is_interrupt(error):
                    self._judge(error)
            finally:
                session, seq = player.end
                message = (
                    f'The rerun of session "{session}" has ended, and a thread or task that began '
                    "in it took another step. Wait for it inside the block."
                )
                ended = Diverged(message, session=session, seq=seq, field="extra step", diff="")
                player.stopped = player.stopped or ended

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def _format(self, request: dict[str, Any]) -> str:
        """Plain messages are the same in two formats, so there the recording decides."""
        due = next((step.event for step in self._player.unused()), None)
        recorded = getattr(getattr(due, "wire", None), "format", None)
        plain_messages = "messages" in request and "system" not in request
        return "anthropic" if plain_messages and recorded == "anthropic" else detect(request)

    def _judge(self, error: BaseException | None) -> None:
        """Raise the first difference, even over the agent's own `error`. Or update the fixture."""
        player = self._player
        player.check_settings()
        left_out = player.left_out()
        if left_out and not (player.first or error):
            player.differs(left_out[0], "unused step", left_out[1])
        if error is not player.stopped:
            player.require_going()
        as_recorded = error is None or (not left_out and player.recording.raised_too(error))
        if self._updates and as_recorded and not player.stopped:
            self.updated = self._update(self._updates)

    def _update(self, fixture: Fixture) -> bool:
        player = self._player
        if not player.first:
            return fixture.update(player.setups)
        if player.scratch.recorder:
            player.scratch.recorder.finish(None)
        if not player.events:
            raise player.first  # An agent that did nothing at all must not cost the recording.
        fixture.write(fixture_of(self.chat))
        return True


def recording_of(rerun: Rerun) -> Recording:
    return rerun._player.recording  # noqa: SLF001


class Tally(Struct, frozen=True):
    """A run's tool `calls`, the `errors` of its tools and model, last `answer`, and `tokens`."""

    calls: list[str]
    errors: list[str]
    answer: str
    tokens: int


class Changes(Struct, frozen=True):
    """The `recorded` run beside the `new` one, and the `first` difference, if there was one.

    It is true if anything differs, and prints as a short report.
    """

    recorded: Tally
    new: Tally
    first: Diverged | None

    def __bool__(self) -> bool:
        return self.first is not None

    def __str__(self) -> str:
        return f"{self.first}\n{report([self.recorded], [self.new])}" if self else "No change."


def _tally(events: Iterable[Event]) -> Tally:
    calls, errors, answer, tokens = [], [], "", 0
    for event in events:
        match event:
            case ToolCall():
                calls.append(described([event]))
            case Failure(error=text) | ToolResult(failed=True, text=text):
                errors.append(mask(text))
            case Reply(text=answer, usage=usage):
                tokens += usage.input + usage.output if usage else 0
    return Tally(calls, errors, mask(answer), tokens)


def report(recorded: Sequence[Tally], new: Sequence[Tally]) -> str:
    """What changed, over all of these runs together."""
    lines = []
    for name in ("calls", "errors"):
        was, now = (Counter(x for t in side for x in getattr(t, name)) for side in (recorded, new))
        lines.append(f"{name}: {was.total():,} -> {now.total():,}")
        lines.append(diff("\n".join((was - now).elements()), "\n".join((now - was).elements())))
    pairs = zip(recorded, new, strict=True)
    changed = [found for was, now in pairs if (found := diff(was.answer, now.answer))]
    if len(new) == 1:
        lines.append("answer:" if changed else "answer: the same")
    else:
        lines.append(f"answers: {len(changed):,} of {len(new):,} differ")
    before, after = (sum(each.tokens for each in side) for side in (recorded, new))
    lines += [*changed[:_MOST_ANSWERS], f"tokens: {before:,} -> {after:,}"]
    return "\n".join(filter(None, lines))
