"""The tool through which a model reads what was shortened."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from kernel.error_rule import structured
from kernel.events import ToolResult
from kernel.log import Session, stream_of
from kernel.redaction.masking import mask, redact
from kernel.runs.notes import MEMORY_TOOLS
from kernel.runs.terms import repeatable

from ..memory.tools import schemas
from .tokens import estimate

_MOST_TOKENS = 1500
_WIDTH = 400
_ESCAPE = re.compile(r"\\.")


class ResultTools:
    """Iterate over it for `read_result`: `chat.run_tools([run_tests, *results])`.

    `schemas(format)` belongs in the request's tools.
    """

    def __init__(self, chat: Session) -> None:
        self._stream = stream_of(chat)

    def __iter__(self) -> Iterator[Callable[..., str]]:
        return iter((self.read_result,))

    def schemas(self, format: str) -> list[dict[str, Any]]:
        """The tool's declaration, as entries for the `tools` of a request in this format."""
        return schemas(format, list(self))

    @repeatable
    def read_result(self, seq: int, start: int = 1, match: str = "") -> str:
        """Read a tool result that was shortened: a stretch of its lines, or those that match."""
        if (result := self._visible(seq)) is None:
            return f"Error: no tool result can be read at seq {seq}. Use the seq in its mark."
        wanted = [text for text in match.casefold().split("|") if text]
        lines = list(_lines(_safe_to_cut(result), max(map(len, wanted), default=0)))
        first = max(len(lines) + start + 1 if start < 0 else start, 1)
        shown, room, footer = [], _MOST_TOKENS, "[no more lines]"
        for number, (line, searched) in enumerate(lines[first - 1 :], first):
            if not wanted or any(text in searched.casefold() for text in wanted):
                entry = f"{number}: {line}\n"
                if (room := room - estimate(entry)) < 0:
                    footer = f"[more from start={number}]"
                    break
                shown.append(entry)
        if wanted and not shown:
            footer = "[no line matches; match is plain text, not a pattern]"
        return f"Result {seq} has {len(lines)} lines.\n{''.join(shown)}{footer}"

    def _visible(self, seq: int) -> ToolResult | None:
        view = self._stream.now()
        record = view.record(seq) if 0 < seq <= view.seq else None
        if not (record and isinstance(result := record.event, ToolResult)):
            return None
        # A copy of what memory returned would outlive the withdrawal of a note.
        if result.name in MEMORY_TOOLS:
            return None
        history = view.history(max(min(result.call or seq, seq) - 1, 0))
        return result if any(other.seq == seq for other in history) else None


def result_tools(chat: Session) -> ResultTools:
    """`read_result` for a session: it reads the whole text of a result in that session's history.

    Pass `read_result=True` to `context`, so that the mark on a shortened result names the tool.
    """
    return ResultTools(chat)


def _safe_to_cut(result: ToolResult) -> str:
    """Its text; masked, if a secret would lose its label or its start and so be stored unsealed."""
    masked = redact(result).text
    if masked == result.text:
        return masked
    by_line = "".join(mask(line) for line, _ in _lines(result.text, 0))
    return result.text if by_line == "".join(line for line, _ in _lines(masked, 0)) else masked


def _lines(text: str, overlap: int) -> Iterator[tuple[str, str]]:
    """Each line, long ones in parts, and it with enough of the next part to find a match in."""
    if (value := structured(text)) is not None and not text.startswith("{'"):
        text = json.dumps(value, ensure_ascii=False, indent=1)
    if value is not None:
        text = _ESCAPE.sub(lambda found: "\n" if found[0] == "\\n" else found[0], text)
    for line in text.splitlines():
        for at in range(0, len(line) or 1, _WIDTH):
            yield line[at : at + _WIDTH], line[at : at + _WIDTH + overlap]
