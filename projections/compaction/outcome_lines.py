"""The lines of a test or build log that say how it went: its exit code, its errors and its end."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from kernel.error_rule import COLOUR, EXIT_KEYS, EXIT_LINE, structured

from .pieces import shape
from .tokens import start_of, weight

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
