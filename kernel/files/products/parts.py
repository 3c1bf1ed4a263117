"""What the readers share: making events of a message's parts, and telling what was left out."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import PureWindowsPath
from typing import Any

from ... import formats
from ...errors import InvalidInput, LimitExceeded
from ...events import Event, Media, Reply, ToolCall, ToolResult, UserTurn
from ...formats.payloads import as_text, read_arguments, string
from ...formats.wire import identifier
from ..findings import Findings
from ..messages import cause, unknown_part
from ..transcripts import Entry

_WORKTREE = re.compile(r"[/\\]\.claude[/\\]worktrees[/\\]")


def parsed(entry: Entry, payload: Any, format: str, findings: Findings) -> list[Event]:
    """The events of a provider's payload inside an entry. None, and a loss, if it is unreadable."""
    try:
        return formats.parse(payload, format)
    except (InvalidInput, LimitExceeded) as error:
        entry.lose(findings, cause(error))
        return []


class Parts:
    """Collects the content of one message. `user`, `reply` and `result` each take it out."""

    def __init__(self, entry: Entry, findings: Findings) -> None:
        self.entry, self.findings = entry, findings
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.media: list[Media] = []
        self.calls: list[ToolCall] = []

    def __bool__(self) -> bool:
        return bool(self.texts or self.thoughts or self.media or self.calls)

    def text(self, value: Any) -> None:
        self.texts += _words(value)

    def thought(self, value: Any) -> None:
        self.thoughts += _words(value)

    def call(self, name: Any, given: Any, id: Any) -> None:
        arguments = given if isinstance(given, dict) else read_arguments(as_text(given or {}))[0]
        self.calls.append(ToolCall(string(name) or "unnamed", arguments, identifier(id)))

    def lose(self, kind: object) -> None:
        self.entry.lose_part(self.findings, unknown_part(kind))

    def user(self) -> UserTurn:
        text, media = self._take()
        return UserTurn(text, media=media)

    def reply(self, **facts: Any) -> list[Event]:
        thoughts, calls = "\n\n".join(self.thoughts), self.calls
        self.thoughts, self.calls = [], []
        text, media = self._take()
        return [Reply(text, thoughts or None, media=media, **facts), *calls]

    def result(self, failed: bool | None, id: Any, name: Any) -> ToolResult:
        """`failed` is None if the format does not say."""
        text, media = self._take()
        output, error = (None, text) if failed else (text, None)
        names: dict[str, Any] = {"id": identifier(id), "name": string(name)}
        return ToolResult(output, error, media=media, flagged_ok=failed is False, **names)

    def _take(self) -> tuple[str, tuple[Media, ...]]:
        taken = "\n".join(self.texts), tuple(self.media)
        self.texts, self.media = [], []
        return taken


def recognised(
    entries: Iterable[Entry], fits: Callable[[Any], object], what: str, findings: Findings
) -> Iterator[Entry]:
    for entry in entries:
        if fits(entry.value):
            yield entry
        else:
            entry.lose(findings, f"the entry is not {what}")


def run_tags(folder: object, branch: object) -> dict[str, str] | None:
    """The tags of a run in this working folder. A worktree counts as its project."""
    # This kind of path takes both separators, so the file may come from any system.
    project = PureWindowsPath(_WORKTREE.split(string(folder) or "")[0]).name
    tags = {"project": project, "branch": string(branch)}
    return {name: value for name, value in tags.items() if value} or None


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _words(value: Any) -> list[str]:
    return [] if value in (None, "") else [as_text(value)]
