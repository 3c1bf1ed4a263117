"""Shorten a tool's output, keeping the lines that say how it went, and its labelled ids.

The lines of a test or build log that say how it went: its exit code, its errors and its end.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import TypeAlias

from msgspec.structs import replace

from kernel import receipts_v1 as first_release
from kernel.error_rule import COLOUR, EXIT_KEYS, EXIT_LINE, structured
from kernel.events import Receipt, ToolResult, UserTurn
from kernel.runs.notes import MEMORY_TOOLS

from .outline import DATE, Line, Piece, facts_in, outline, sentences, shape
from .summary import appraise_call, data_pieces
from .tokens import end_of, estimate, start_of, weight

Bulky: TypeAlias = ToolResult | UserTurn

SHORTEST = 50
# In place of a length: the pictures go, and all the text stays.
TEXT_ONLY = -1
_MOST_IDS = 30
_OUTCOME_SHARE = 0.8
_OLD_OUTCOME = 150


def shortened_as(receipt: Receipt, seq: int, event: Bulky, limit: int) -> Bulky:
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
        old = receipt.version == first_release.VERSION
        ending = "" if old else outcome_lines(text, room * _OUTCOME_SHARE)
        ending = ending and f"\n{ending}"
        room -= weight(ending)
        pieces = data_pieces(text, 400 + limit)
        text = (_fields(pieces, room) if pieces else _prose(text, room, not ending)) + ending
    return _with_only(event, (text + mark).lstrip())


def without_pictures(event: Bulky) -> Bulky:
    mark = f"[{len(event.media)} old picture(s) left out]"
    return _with_only(event, f"{event.text}\n{mark}" if event.text else mark)


def needed_length(result: ToolResult) -> int:
    """A length that holds the outcome, ids and dates of `result`; 0 if it only lists too many."""
    text = result.text
    length = estimate(outcome_lines(text, _OLD_OUTCOME))
    # Doubled, since `outcome_lines` gives each kind of line only a share of the room.
    length = length and SHORTEST + min(2 * length, _OLD_OUTCOME)
    if len(text) > 20_000:
        return length
    ids = [fact for fact, worth in facts_in(text).items() if worth >= DATE]
    if len(ids) > _MOST_IDS:
        return length
    return max(length, SHORTEST) + estimate("".join(ids)) + 6 * len(ids)


def _with_only(event: Bulky, text: str) -> Bulky:
    if isinstance(event, UserTurn):
        return replace(event, text=text, media=(), wire=None)
    if event.error is not None:
        return replace(event, error=text, output=None, media=(), wire=None)
    return replace(event, output=text, media=(), wire=None)


def _fields(pieces: list[Piece], room: float) -> str:
    line = Line("", pieces, [])
    appraise_call(line)
    return outline([line], room)


def _prose(text: str, room: float, with_end: bool) -> str:
    """Its start and its end, around those sentences between them that name an id."""
    start, end = start_of(text, room * 0.4), end_of(text, room * 0.15) if with_end else ""
    between = text[len(start) : len(text) - len(end)][:200_000]
    pieces = [
        Piece(sentence, ids)
        for sentence in sentences(between)
        if (ids := {fact: worth for fact, worth in facts_in(sentence).items() if worth >= DATE})
    ]
    middle = outline([Line("", pieces)], room * 0.4)
    rest = f" … {middle} … {end}" if middle else f" … {end}"
    return start_of(text, room - weight(rest)) + rest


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


def outcome_lines(text: str, room: float) -> str:
    """Those lines in their order, within `room` estimated tokens. Nothing if `text` has none."""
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
    if not (exits or (len(lines) >= _SHORTEST_LOG and (errors or doubtful or _wraps(text, ends)))):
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


def _wraps(text: str, ends: list[range]) -> bool:
    """Whether it is JSON around a log, whose end the shortening of fields would never reach."""
    return bool(ends) and "\\n" in text and text.lstrip().startswith(("{", "["))


def _blocks(value: object, label: str) -> Iterator[list[str]]:
    """The lines of each text, and one line for the short fields of each object."""
    if isinstance(value, str):
        if (inner := structured(value)) is not None:
            yield from _blocks(inner, label)
        elif lines := [line.rstrip() for line in _plain(value).splitlines() if line.strip()]:
            yield [label + lines[0], *lines[1:]] if len(lines) == 1 else lines
    elif isinstance(value, list):
        if all(isinstance(item, str) and "\n" not in item for item in value):
            yield [*map(_plain, value)]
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


def _plain(text: str) -> str:
    """A colour's code ends in a letter, which would hide the word "error" behind it."""
    return COLOUR.sub("", text)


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
