"""A position in JSON text that arrives in pieces, with the means to get past a broken value.

Streaming parsers stop at the first fault and refuse NaN and lone surrogates, so this drives the
standard library's decoder over a moving window.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

_WINDOW = 1 << 18
# Decoded, each `{},` takes twenty times its size.
_MOST_VALUES = 1_000_000
_MOST_FALSE_STARTS = 50

_BLANK = re.compile(r"(?:[\s\ufeff\x1a]++|//[^\n]*+|#[^\n]*+|```\w*+|/\*.*?\*/)*+", re.DOTALL)
_STRUCTURE = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|[\[\]{}]')
_OPENING = re.compile(r'\{\s*"')
_LINE_OPENING = re.compile(r'\n([ \t]*)(?=\{\s*"|\[\s*\{)')
_NEXT_LINE = re.compile(r"\n()(?=[^\s\]}])")
_ALONE_ON_ITS_LINE = re.compile(r"\A[\[{] *\n")
_DECODER = json.JSONDecoder(strict=False)


class Broken(Exception):
    """The text is no JSON value. `at` is where that showed, counted from the file's start."""

    def __init__(self, reason: str, at: int) -> None:
        super().__init__(reason)
        self.at = at


class Cursor:
    """Holds the text from the last `release` on. Positions count from the file's start."""

    def __init__(self, pieces: Iterator[str], limit: int) -> None:
        self.at = 0
        self.limit = limit
        self._pieces = pieces
        self._text = ""
        self._base = 0
        self._kept = 0
        self._ended = False
        self._values = self._false_starts = 0
        self.line, self._line_start = 1, 0
        self.column: int | None = None

    def release(self) -> int:
        """Let go of all before the position, and give its line. `column` is set if it helps."""
        span = self._kept - self._base, self.at - self._base
        if ends := self._text.count("\n", *span):
            self.line += ends
            self._line_start = self._base + self._text.rfind("\n", *span) + 1
        offset = self.at - self._line_start
        self.column = offset + 1 if offset and self.indent() != offset else None
        self._kept = self.at
        self._values = 0
        return self.line

    def peek(self) -> str:
        """The next character that is not blank or a comment; "" at the end."""
        while True:
            self._fill(_WINDOW)
            blank = _BLANK.match(self._text, self.at - self._base)
            end = blank.end() if blank else 0
            self.at = self._base + end
            if end < len(self._text) or self._ended:
                return self._text[end : end + 1]
            if self.at - self._kept > self.limit:
                self.release()

    def take(self, char: str) -> bool:
        found = self.peek() == char
        self.at += found
        return found

    def sees(self, pattern: re.Pattern[str]) -> bool:
        start = self.at - self._base
        return pattern.search(self._text[start : start + 4096]) is not None

    def indent(self) -> int | None:
        """The column of the position, if only blanks come before it on its line."""
        start = self.at - self._base
        before = self._text[max(start - 200, 0) : start].rpartition("\n")[2]
        return None if before.strip(" \t") else len(before)

    def glance(self) -> tuple[Any, int] | None:
        """The object or list here and where it ends, if it is whole and fits in the window."""
        return self._small(self.at)

    def value(self) -> Any:
        """Decode the value here, reading on as far as the limit, and move past it."""
        self.peek()
        reach = 256
        while True:
            self._fill(reach + 1)
            start = self.at - self._base
            text = self._text[start : start + reach]
            if self._values + _values_in(text) > _MOST_VALUES:
                raise Broken(f"the entry holds over {_MOST_VALUES:,} values", self.at + len(text))
            try:
                value, end = _DECODER.raw_decode(text)
            except json.JSONDecodeError as error:
                ran_out = _ran_out(error)
                if not ran_out or len(text) < reach:
                    at = self.at + (len(text) if ran_out else error.pos)
                    raise Broken(self._fault(ran_out), at) from None
            except RecursionError:
                raise Broken("the entry is nested too deep", self.at) from None
            except ValueError:
                raise Broken("the entry holds a number that is too long", self.at) from None
            else:
                if end < reach:
                    self.at += end
                    self._values += _values_in(text, end)
                    return value
            if reach > self.limit:
                raise self.too_large(self.at + reach)
            reach = min(reach * 4, self.limit + 1)

    def too_large(self, at: int) -> Broken:
        return Broken(f"the entry is over the limit of {self.limit:,} characters", at)

    def fault(self) -> Broken:
        return Broken(self._fault(not self.peek()), self.at)

    def recover(self, fault: Broken, wanted: Callable[[Any], bool], in_list: bool) -> None:
        """Move from the broken value, which begins at the last `release`, to what follows it.

        That is the earliest of: its closing bracket, a line that opens a value no deeper than it
        began, and a wanted object after the fault. Whole objects before the fault are its own.
        """
        self.at = self._kept
        indent = self.indent() or 0
        self._false_starts, first = 0, True
        spread = self.sees(_ALONE_ON_ITS_LINE)
        lines = _LINE_OPENING if in_list or spread else _NEXT_LINE
        while True:
            self._fill(max(fault.at - self.at, 0) + _WINDOW)
            start = self.at - self._base
            stop = len(self._text) if self._ended else len(self._text) - 256
            found = self._sibling(lines, start, indent, fault.at - self._base if spread else 0)
            end = self._wanted(start, fault.at - self._base, found or stop, wanted) or found
            if first:
                end = self._closing(start, end or stop, in_list) or end
            self.at = self._base + (end or stop)
            if end or self._ended:
                return
            self.release()
            first = False

    @staticmethod
    def _fault(ran_out: bool) -> str:
        return "the file is cut off inside this entry" if ran_out else "the entry is not valid JSON"

    def _sibling(self, lines: re.Pattern[str], start: int, indent: int, fault: int) -> int | None:
        for line in lines.finditer(self._text, start):
            # Without indentation, the parts of a value look like its siblings.
            inner = line.end() < fault and self._text[line.start() - 1] in "[,"
            if len(line[1]) <= indent and not inner:
                return line.end()
        return None

    def _wanted(
        self, start: int, fault: int, stop: int, wanted: Callable[[Any], bool]
    ) -> int | None:
        # A string that was cut off runs on through the next object's brace, to its first quote.
        brace = self._text.rfind("{", start + 1, max(fault, 0))
        swallowed = brace > 0 and (hit := _OPENING.match(self._text, brace)) and hit.end() == fault
        at = brace if swallowed else max(fault, start + 1)
        while self._false_starts < _MOST_FALSE_STARTS:
            opening = _OPENING.search(self._text, at, stop)
            if opening is None:
                break
            found = self._small(self._base + opening.start())
            if found and wanted(found[0]):
                return opening.start()
            self._false_starts += not found
            at = found[1] - self._base if found else opening.end()
        return None

    def _closing(self, start: int, stop: int, in_list: bool) -> int | None:
        brackets = []
        for token in _STRUCTURE.finditer(self._text, start, min(stop, start + 4 * _WINDOW)):
            char = token[0]
            if char in ("[", "{"):
                brackets.append("]" if char == "[" else "}")
            elif char == "]" and in_list and "]" not in brackets and token.start() > start:
                return token.start()
            elif brackets and char == brackets[-1]:
                brackets.pop()
                if not brackets and in_list:
                    return token.end()
        return None

    def _small(self, at: int) -> tuple[Any, int] | None:
        # A failed decode counts the lines before its fault, so it gets a slice, not the window.
        start = at - self._base
        for reach in (2048, 1 << 15, _WINDOW):
            try:
                value, end = _DECODER.raw_decode(self._text[start : start + reach])
            except json.JSONDecodeError as error:
                if not _ran_out(error):
                    break
            except (ValueError, RecursionError):
                break
            else:
                return value, at + end
        return None

    def _fill(self, ahead: int) -> None:
        missing = self.at + ahead - self._base - len(self._text)
        if missing <= 0 or self._ended:
            return
        # `indent` looks a little way back.
        drop = max(self._kept - self._base - 200, 0)
        parts = [self._text[drop:]]
        self._base += drop
        while missing > 0 and not self._ended:
            parts.append(next(self._pieces, ""))
            missing -= len(parts[-1])
            self._ended = not parts[-1]
        self._text = "".join(parts)


def _values_in(text: str, end: int | None = None) -> int:
    return 0 if text.startswith('"') else text.count(",", 0, end)


def _ran_out(error: json.JSONDecodeError) -> bool:
    """Whether more text could have made it whole: it stopped in a string or the last token."""
    rest = error.doc[error.pos : error.pos + 12]
    last_token = len(rest) < 12 and not re.search(r'[\]}",]', rest)
    return last_token or error.msg.startswith("Unterminated string")
