"""Figures in replies that no user turn, instruction or tool result backs.

Numbers are read as people write them: 200,000, 20만, $1.2k.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from msgspec.structs import replace

from kernel import events as e
from kernel.folds import restated_run
from kernel.journal import Stream
from kernel.redaction import mask

from .patterns import excerpt
from .tables import Fault, fault, place_of

_PATTERN = "a reply states a figure that nothing before it supports"
_SMALL = {"십": 10, "백": 100, "천": 1000}
_LARGE = {"만": 10**4, "억": 10**8, "조": 10**12}
_SUFFIXES = {
    "k": 10**3,
    "thousand": 10**3,
    "m": 10**6,
    "million": 10**6,
    "b": 10**9,
    "bn": 10**9,
    "billion": 10**9,
    "trillion": 10**12,
}
_DIGITS = r"(?:\d{1,3}(?:,\d{3}){1,6}(?!\d)|\d{1,24})(?:\.\d{1,24})?"
_UNITS = r"(?:[십백천][만억조]?|[만억조])"
_FIGURE = re.compile(
    rf"""(?<!\d)(?P<currency>[$€£₩¥]\ ?)?
    (?: (?P<korean>{_DIGITS}{_UNITS}(?:\ ?{_DIGITS}{_UNITS}){{0,6}}
                  (?:{_DIGITS}|\ (?:\d,)?\d{{1,4}}(?=\ ?원))?)
      | (?P<digits>{_DIGITS})
        (?P<suffix>(?:[kKMB]|bn|(?(currency)[mb]|(?!))|\ (?:thousand|[mb]illion|trillion))
                   (?![A-Za-z]))?
      | (?<![가-힣])(?P<bare>{_UNITS})(?=\ ?원) )""",
    re.VERBOSE,
)
_TERM = re.compile(rf"({_DIGITS})|([십백천만억조])")
_DATE_OR_TIME = re.compile(
    r"""\d{1,4}([-/.])\d{1,2}\1\d{1,4} | \d{1,2}:\d\d(?::\d\d)?
    | (?<![\d.,])\d{1,4}[년월일시분]
    | \b(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*\.?\ \d{1,4}(?:st|nd|rd|th)?
      (?:,?\ \d{4})?
    | ^[\s*#>-]{0,12}\d{1,3}[.)](?=[\s*])""",
    re.VERBOSE | re.MULTILINE,
)
_IN_A_NAME = re.compile(r"(?<=[A-Za-z_#])|(?<=[A-Za-z]-)")


class Figure(NamedTuple):
    """A number as `written`. Its last digit is worth `step`: 100 for 1.2k."""

    written: str
    value: Decimal
    step: Decimal


def unbacked_numbers(stream: Stream, shared_too: bool) -> list[Fault]:
    """None in a session that uses no tools, where the model has nothing to check a figure with."""
    known = _Known()
    suspects: list[Fault] = []
    uses_tools, last_reply = False, 0
    for record in stream.read():
        is_counted = shared_too or record.session == stream.id
        match event := record.event:
            case e.UserTurn() | e.Instructions() | e.Note() | e.ToolResult():
                known.add(event.text)
                last_reply = last_reply if isinstance(event, e.Note) else 0
            case e.Reply() if is_counted and not restated_run(event):
                last_reply = record.seq
                if loose := [f.written for f in stated(mask(event.text)) if not known.supports(f)]:
                    place = replace(place_of(record), session=stream.id)
                    line = excerpt(f"states {', '.join(dict.fromkeys(loose))}")
                    suspects.append(fault(place, "unbacked_number", None, _PATTERN, line))
            case e.ToolCall():
                uses_tools = True
                if suspects and suspects[-1].seq == last_reply and not event.direct:
                    suspects.pop()
            case e.Erased(tag="user" | "system" | "note" | "tool_result"):
                break  # it may have held any figure
    return suspects if uses_tools else []


class _Known:
    def __init__(self) -> None:
        self._seen: set[Decimal] = set()
        self._sorted: list[Decimal] = []

    def add(self, text: str) -> None:
        new = mentioned(text) - self._seen
        self._seen |= new
        self._sorted += new

    def supports(self, figure: Figure) -> bool:
        """Whether a known number is the figure, exactly or rounded: 1,234 supports $1.2k."""
        if figure.value in self._seen:
            return True
        self._sorted.sort()
        # "2만" is too coarse a way to say 15,000, though it rounds so.
        slack = min(figure.step, figure.value / 10)
        nearest = bisect_left(self._sorted, figure.value - slack / 2)
        return nearest < len(self._sorted) and self._sorted[nearest] < figure.value + slack


def mentioned(text: str) -> set[Decimal]:
    """Every number that `text` could be said to hold."""
    values = {_figure(found).value for found in _FIGURE.finditer(text)}
    # In compact JSON and CSV, 100,200 is two numbers.
    return values | {Decimal(digits) for digits in re.findall(r"\d{1,24}(?:\.\d{1,24})?", text)}


def stated(text: str) -> Iterator[Figure]:
    """The quantities that `text` states: no dates, times, list marks, codes or counts to ten."""
    text = _DATE_OR_TIME.sub(" ", text)
    for found in _FIGURE.finditer(text):
        figure = _figure(found)
        is_name = _IN_A_NAME.match(text, found.start()) and not found["currency"]
        is_count = figure.value <= 10 and figure.step == 1 and not found["currency"]
        if figure.value and not is_name and not is_count:
            yield figure


def _figure(found: re.Match[str]) -> Figure:
    if found["digits"] is None:
        return Figure(found[0], *_korean(found["korean"] or found["bare"]))
    number, step = _number(found["digits"])
    scale = _SUFFIXES[found["suffix"].strip().lower()] if found["suffix"] else 1
    return Figure(found[0], number * scale, step * scale)


def _number(digits: str) -> tuple[Decimal, Decimal]:
    return Decimal(digits.replace(",", "")), Decimal(10) ** -len(digits.partition(".")[2])


def _korean(text: str) -> tuple[Decimal, Decimal]:
    total = section = number = Decimal(0)
    step = Decimal(1)
    for digits, unit in _TERM.findall(text):
        if digits:
            number, step = _number(digits)
        elif unit in _SMALL:
            section += (number or 1) * _SMALL[unit]
            number, step = Decimal(0), step * _SMALL[unit]
        else:
            total += (section + number or 1) * _LARGE[unit]
            section, number, step = Decimal(0), Decimal(0), step * _LARGE[unit]
    return total + section + number, step
