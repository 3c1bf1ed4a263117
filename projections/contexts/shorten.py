"""Shortened results: what is kept of a tool's output, and the tool that reads the rest.

The lines that say how a test or a build went are kept first, and then labelled ids.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from msgspec.structs import replace

from kernel import receipts_v1
from kernel.error_rule import COLOUR, EXIT_KEYS, EXIT_LINE, structured
from kernel.events import Receipt, ToolResult, UserTurn
from kernel.log import Session, stream_of
from kernel.redaction import mask, redact
from kernel.runs import MEMORY_TOOLS, repeatable

from .outline import Fields, Line, appraise_call, ids_in, outline, sentence, sentences, shape
from .tokens import end_of, estimate, start_of, weight

SHORTEST = 50
# In place of a length: the pictures go, and all the text stays.
TEXT_ONLY = -1
_MOST_IDS = 30
# What the lines that say how it went may take: a share of the room, and tokens in an old result.
_OUTCOME_SHARE, _OLD_OUTCOME = 0.8, 150
# The tokens in one answer of `read_result`, and the characters in one of its lines.
_MOST_READ, _WIDTH = 1500, 400
_ESCAPE = re.compile(r"\\.")
_SHORTEST_LOG = 5
_LAST_LINES = 8
_LONGEST_LINE = 240
_FLAGS = {"isError": True, "is_error": True, "success": False}
# One of these is in every text worth taking apart. The first is a line break inside JSON.
_HINTS = ("\\n", "exit", "return", "err", "fail", "fatal", "panic", "exception", "not ok", "fault")
_FOREIGN = ("오류", "에러", "실패", "错误", "錯誤", "失败", "失敗", "エラー", *"✗✕✘✖❌")
_ERROR = re.compile(
    r"\b(?:FAIL(?:ED|URE)?|ERROR|FATAL|CRITICAL|Traceback|Segmentation fault)\b|ERR!|^E  |^not ok "
    r"|^\s*[●×] |undefined reference to "
    rf"|(?:Error|Exception)\b|\b(?:error|fatal|panic)(?::|\[| [A-Z]+\d)|{'|'.join(_FOREIGN)}"
)
_MAYBE_ERROR = re.compile(
    r"(?<!\b0 )(?<!\bno )\b(?:errors?|fail(?:ed|ures?|ing)|panicked|exception)\b(?![:=] ?0\b)",
    re.IGNORECASE,
)
_PASSED = re.compile(r"\bPASS(?:ED)?\b|^\s*(?:ok |[✓✔])|\.\.\. ok$")


def shortened_as(
    receipt: Receipt, seq: int, event: ToolResult | UserTurn, limit: int
) -> ToolResult | UserTurn:
    """The event at `seq` in at most `limit` estimated tokens, marked, and with no attachments."""
    if limit == TEXT_ONLY or isinstance(event, UserTurn):
        return without_pictures(event)
    text = event.text
    attached = f" and {len(event.media)} attachment(s)" if event.media else ""
    readable = receipt.read_result and event.name not in MEMORY_TOOLS
    how = f"; read_result(seq={seq}) has the text" if readable else ""
    mark = f"\n[shortened from {len(text)} characters{attached}{how}]"
    room = limit - weight(mark)
    if weight(text) > room:
        old = receipt.version == receipts_v1.VERSION
        ending = "" if old else _outcome_lines(text, room * _OUTCOME_SHARE)
        ending = ending and f"\n{ending}"
        room -= weight(ending)
        if pieces := Fields().of(text, 400 + limit):
            appraise_call(line := Line("", pieces, []))
            text = outline([line], room) + ending
        else:
            text = _prose(text, room, not ending) + ending
    return _with_only(event, (text + mark).lstrip())


def without_pictures(event: ToolResult | UserTurn) -> ToolResult | UserTurn:
    mark = f"[{len(event.media)} old picture(s) left out]"
    return _with_only(event, f"{event.text}\n{mark}" if event.text else mark)


def needed_length(text: str) -> int:
    """A length that holds the outcome, ids and dates of a result; 0 if it only lists too many."""
    length = estimate(_outcome_lines(text, _OLD_OUTCOME))
    # Doubled, since `_outcome_lines` gives each kind of line only a share of the room.
    length = length and SHORTEST + min(2 * length, _OLD_OUTCOME)
    if len(text) > 20_000 or len(ids := ids_in(text)) > _MOST_IDS:
        return length
    return max(length, SHORTEST) + estimate("".join(ids)) + 6 * len(ids)


def _with_only(event: ToolResult | UserTurn, text: str) -> ToolResult | UserTurn:
    if isinstance(event, UserTurn):
        return replace(event, text=text, media=(), wire=None)
    if event.error is not None:
        return replace(event, error=text, output=None, media=(), wire=None)
    return replace(event, output=text, media=(), wire=None)


def _prose(text: str, room: float, with_end: bool) -> str:
    """Its start and its end, around those sentences between them that name an id."""
    start, end = start_of(text, room * 0.4), end_of(text, room * 0.15) if with_end else ""
    between = text[len(start) : len(text) - len(end)][:200_000]
    pieces = [replace(sentence(s, ""), facts=ids) for s in sentences(between) if (ids := ids_in(s))]
    middle = outline([Line("", pieces)], room * 0.4)
    rest = f" … {middle} … {end}" if middle else f" … {end}"
    return start_of(text, room - weight(rest)) + rest


def _outcome_lines(text: str, room: float) -> str:
    """A log's exit code, errors and last lines, in order and within `room` estimated tokens."""
    lowered = text.lower()
    if not any(hint in lowered for hint in chain(_HINTS, _FOREIGN)):
        return ""
    lines: list[str] = []
    ends = []
    with suppress(RecursionError):
        for block in _blocks(text, ""):
            lines += block
            if len(block) >= _SHORTEST_LOG:
                ends.append(range(len(lines))[::-1][: min(len(block), _LAST_LINES)])
    exits, errors, doubtful = _sorted_out(lines)
    # The shortening of fields would never reach the end of a log that is inside JSON.
    inside_json = ends and "\\n" in text and text.lstrip().startswith(("{", "["))
    if not (exits or (len(lines) >= _SHORTEST_LOG and (errors or doubtful or inside_json))):
        return ""
    details = [at + 1 for at in errors if "".join(lines[at + 1 : at + 2]).startswith((" ", "\t"))]
    chosen: dict[int, str] = {}
    # In order of need, each with the share of what is left that it may take.
    for places, share in (
        (exits[::-1], 0.4),
        ([end[0] for end in ends[::-1]], 0.4),
        (_varied(errors, lines), 0.9),
        (_varied(doubtful, lines), 0.4),
        (details, 0.5),
        ([at for end in ends[::-1] for at in end], 0.5),
    ):
        room -= _choose(lines, places, room * share, chosen)
    marked = ("… " * (at - 1 not in chosen) + chosen[at] for at in sorted(chosen))
    return "\n".join(marked).removeprefix("… ")


def _blocks(value: object, label: str) -> Iterator[list[str]]:
    """The lines of each text, and one line for the short fields of each object."""
    if isinstance(value, str):
        if (inner := structured(value)) is not None:
            yield from _blocks(inner, label)
        # A colour's code ends in a letter, which would hide the word "error" behind it.
        elif lines := [*filter(None, map(str.rstrip, COLOUR.sub("", value).splitlines()))]:
            yield [label + lines[0], *lines[1:]] if len(lines) == 1 else lines
    elif isinstance(value, list):
        if all(isinstance(item, str) and "\n" not in item for item in value):
            yield [COLOUR.sub("", item) for item in value]
        else:
            yield from (block for item in value for block in _blocks(item, label))
    elif isinstance(value, dict):
        short = []
        for key, item in value.items():
            if key in EXIT_KEYS or _FLAGS.get(key, ...) is item:
                yield [f"{key}={item}"]
            elif isinstance(item, dict | list) or "\n" in (text := str(item)) or len(text) > 200:
                yield from _blocks(item, f"{key}=")
            elif item:
                short.append(f"{key}={item}")
        yield ["; ".join(short)] if short else []


def _sorted_out(lines: list[str]) -> tuple[list[int], list[int], list[int]]:
    """Where the exit codes are, the lines that are errors, and those that may be."""
    exits, errors, doubtful = [], [], []
    flags = {f"{key}={value}" for key, value in _FLAGS.items()}
    for at, line in enumerate(lines):
        if line in flags or EXIT_LINE.match(line[:_LONGEST_LINE]):
            exits.append(at)
        elif _PASSED.search(line) and "FAIL" not in line:
            continue
        elif _ERROR.search(line):
            errors.append(at)
        elif _MAYBE_ERROR.search(line):
            doubtful.append(at)
    return exits, errors, doubtful


def _varied(places: list[int], lines: list[str]) -> list[int]:
    """The first, the last, the second and so on, with those that only repeat another after them."""
    firsts = sorted({shape(lines[at]): at for at in reversed(places)}.values())
    return [*chain(*zip(firsts, reversed(firsts), strict=True)), *places]


def _choose(lines: list[str], places: list[int], room: float, chosen: dict[int, str]) -> float:
    """Add lines until one does not fit, and give their cost. The first is cut to fit."""
    spent, joint = 0.0, weight("\n… ")
    for at in places:
        if at in chosen:
            continue
        line = _clipped(lines[at])
        if spent + weight(line) + joint > room:
            if spent or room < 3 * joint:
                break
            line = start_of(line, room - joint - weight("…")) + "…"
        chosen[at] = line
        spent += weight(line) + joint
    return spent


def _clipped(line: str) -> str:
    """A long line's part around its error."""
    line = " ".join(line.split())
    if len(line) <= _LONGEST_LINE:
        return line
    found = _ERROR.search(line) or _MAYBE_ERROR.search(line)
    start = max(0, found.start() - _LONGEST_LINE // 3) if found else 0
    return f"{line[start : start + _LONGEST_LINE]}…"


def result_tools(chat: Session) -> "ResultTools":
    """`read_result` for a session: it reads the whole text of a result in that session's history.

    Pass `read_result=True` to `context`, so that the mark on a shortened result names the tool.
    """
    return ResultTools(chat)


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
        from ..memory.tools import schemas  # Slow to import, and a context does without it.

        return schemas(format, list(self))

    @repeatable
    def read_result(self, seq: int, start: int = 1, match: str = "") -> str:
        """Read a tool result that was shortened: a stretch of its lines, or those that match."""
        if (result := self._visible(seq)) is None:
            return f"Error: no tool result can be read at seq {seq}. Use the seq in its mark."
        wanted = [text for text in match.casefold().split("|") if text]
        lines = list(_lines(_safe_to_cut(result), max(map(len, wanted), default=0)))
        first = max(len(lines) + start + 1 if start < 0 else start, 1)
        shown, room, footer = [], _MOST_READ, "[no more lines]"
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


def _safe_to_cut(result: ToolResult) -> str:
    """Its text; masked, if a secret would lose its label or its start and so be stored unsealed."""
    masked = redact(result).text
    if masked == result.text:
        return masked
    by_line = "".join(mask(line) for line, _ in _lines(result.text, 0))
    return result.text if by_line == "".join(line for line, _ in _lines(masked, 0)) else masked


def _lines(text: str, overlap: int) -> Iterator[tuple[str, str]]:
    """Each line, or part of a long one, alone and with `overlap` characters of the next part."""
    if (value := structured(text)) is not None and not text.startswith("{'"):
        text = json.dumps(value, ensure_ascii=False, indent=1)
    if value is not None:
        text = _ESCAPE.sub(lambda found: "\n" if found[0] == "\\n" else found[0], text)
    for line in text.splitlines():
        for at in range(0, len(line) or 1, _WIDTH):
            yield line[at : at + _WIDTH], line[at : at + _WIDTH + overlap]
