"""A position in JSON text that arrives in pieces, with the means to get past a broken value.

Streaming parsers stop at the first fault and refuse NaN and lone surrogates, so this drives the
standard library's decoder over a moving window.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

WINDOW = 1 << 20
_MOST_VALUES = 2_000_000

_BLANK = re.compile(r"(?:[\s\ufeff\x1a]++|//[^\n]*+|#[^\n]*+|```\w*+|/\*.*?\*/)*+", re.DOTALL)
_STRUCTURE = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|[\[\]{}]')
_OPENING = re.compile(r'\{\s*"')
_LINE_OPENING = re.compile(r'\n([ \t]*)(?=\{\s*"|\[\s*\{)')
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
        self.line, self._counted = 1, 0

    def release(self) -> int:
        """Let go of all before the position, and give its line."""
        self.line += self._text.count("\n", self._counted - self._base, self.at - self._base)
        self._counted = self._kept = self.at
        return self.line

    def peek(self) -> str:
        """The next character that is not blank or a comment; "" at the end."""
        while True:
            self._fill(WINDOW // 4)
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
        if found := self.peek() in "[{" and self._small(self.at):
            value, self.at = found
            return value
        reach = 4096
        while True:
            self._fill(reach + 1)
            start = self.at - self._base
            text = self._text[start : start + reach]
            if text[:1] != '"' and sum(map(text.count, ",[{")) > _MOST_VALUES:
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
                    return value
            if reach > self.limit:
                raise self.too_large(self.at + reach)
            reach = min(reach * 8, self.limit + 1)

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
        brackets: list[str] | None = []
        while True:
            self._fill(fault.at - self.at + WINDOW // 4)
            start = self.at - self._base
            stop = len(self._text) if self._ended else len(self._text) - 256
            found = self._sibling(start, indent, fault.at - self._base)
            end = self._wanted(start, fault.at - self._base, found or stop, wanted) or found
            if brackets is not None:
                end = self._closing(start, end or stop, brackets, in_list) or end
            self.at = self._base + (end or stop)
            if end or self._ended:
                return
            self.release()
            brackets = None

    @staticmethod
    def _fault(ran_out: bool) -> str:
        return "the file is cut off inside this entry" if ran_out else "the entry is not valid JSON"

    def _sibling(self, start: int, indent: int, fault: int) -> int | None:
        for line in _LINE_OPENING.finditer(self._text, start):
            # Without indentation, the parts of a value look like its siblings.
            inner = line.end() < fault and self._text[line.start() - 1] in "[,"
            if len(line[1]) <= indent and not (inner and self._text[start + 1] == "\n"):
                return line.end()
        return None

    def _wanted(
        self, start: int, fault: int, stop: int, wanted: Callable[[Any], bool]
    ) -> int | None:
        # A string that was cut off runs on through the next object's brace, to its first quote.
        brace = self._text.rfind("{", start + 1, max(fault, 0))
        swallowed = brace > 0 and (hit := _OPENING.match(self._text, brace)) and hit.end() == fault
        first = brace if swallowed else max(fault, start + 1)
        for opening in _OPENING.finditer(self._text, first, stop):
            found = self._small(self._base + opening.start())
            if found and wanted(found[0]):
                return opening.start()
        return None

    def _closing(self, start: int, stop: int, brackets: list[str], in_list: bool) -> int | None:
        for token in _STRUCTURE.finditer(self._text, start, min(stop, start + WINDOW)):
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
        for reach in (2048, 1 << 15, WINDOW // 4):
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


def _ran_out(error: json.JSONDecodeError) -> bool:
    """Whether more text could have made it whole: it stopped in a string or the last token."""
    rest = error.doc[error.pos : error.pos + 12]
    last_token = len(rest) < 12 and not re.search(r'[\]}",]', rest)
    return last_token or error.msg.startswith("Unterminated string")
