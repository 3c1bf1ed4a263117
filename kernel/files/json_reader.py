"""Finds the lists of messages in JSON or JSON Lines of any size, whole or damaged.

Streaming parsers stop at the first fault and refuse NaN and lone surrogates, so a `Cursor` drives
the standard library's decoder over a moving window.
"""

import json
import re
from collections.abc import Callable, Generator, Iterator
from typing import Any

from ..formats.payloads import Json
from . import shapes
from .transcripts import Entry, Findings, Holder

_Test = Callable[[Any], bool]

_CUT_OFF, _INVALID = "the file is cut off inside this entry", "the entry is not valid JSON"
_DEEPEST_WRAPPING = 8
_MOST_FIELDS = 10_000
_MESSAGE_KEY = re.compile(r'"(?:role|from|user|messages)"\s*:')
# Lists nested four deep, or a first list that is empty, are data and hold no conversations.
_NO_MESSAGES = re.compile(r"\A(?:(?:\[\s*){4}|\[\s*\]\s*,)")
_WINDOW = 1 << 18
# Bounds the memory of one entry, since a decoded `{},` takes twenty times its size.
_MOST_VALUES = 1_000_000
_MOST_FALSE_STARTS = 50

_BLANK = re.compile(r"(?:[\s\ufeff\x1a]++|//[^\n]*+|#[^\n]*+|```\w*+|/\*.*?\*/)*+", re.DOTALL)
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|[\[\]{}]')
_OPENING = re.compile(r'\{\s*"')
# Where to go on after damage: a line that opens a value, or in JSON Lines any new line.
_LINE_OPENING = re.compile(r'\n([ \t]*)(?=\{\s*"|\[\s*\{)')
_NEXT_LINE = re.compile(r"\n()(?=[^\s\]}])")
_ALONE_ON_ITS_LINE = re.compile(r"\A[\[{] *\n")
_DECODER = json.JSONDecoder(strict=False)


class JsonReader:
    """Reads a file once. After damage it goes on at the next object that is `wanted`."""

    def __init__(self, cursor: "Cursor", findings: Findings, wanted: _Test) -> None:
        self.cursor, self.findings, self.wanted = cursor, findings, wanted
        self._end_of_last_loss = -1

    def holders(self) -> Iterator[Holder]:
        """Each conversation as it ends; last, the entries that stood alone at the top."""
        loose = Holder(self.findings)
        while self.cursor.peek():
            if not self.cursor.take(","):
                yield from self._element(loose, depth=0)
        if loose.entries:
            yield loose

    def values(self) -> Iterator[Entry]:
        """Each value at the top or in a list there, whole. That is how a product's file is read."""
        cursor, wanted, in_list = self.cursor, self.wanted, False
        while char := cursor.peek():
            if char in "[,]":
                in_list = char == "[" or (in_list and char == ",")
                cursor.at += 1
                continue
            line, start = cursor.release(), cursor.at
            try:
                value, cursor.at = cursor.glance(start) or (cursor.value(), cursor.at)
            except Broken as fault:
                self._skip(fault, in_list)
                continue
            inner = shapes.listed_in(value)
            for one in inner if any(map(wanted, inner)) and not wanted(value) else [value]:
                self.findings.read += 1
                yield Entry(self.findings, line, cursor.at - start, one, column=cursor.column)
        if in_list:
            self._cut_off()

    def _element(self, into: Holder, depth: int) -> Iterator[Holder]:
        """Read one value of a list: an entry for `into`, or something that holds entries."""
        cursor = self.cursor
        char, line, start, column = cursor.peek(), cursor.release(), cursor.at, cursor.column
        own, may_wrap = Holder(self.findings, line), depth < _DEEPEST_WRAPPING

        def add(value: Any) -> None:
            into.add(Entry(self.findings, line, cursor.at - start, value, column=column))

        try:
            if char == "[" and may_wrap and not cursor.sees(_NO_MESSAGES):
                yield from self._list(into if into.entries else own, depth + 1)
            elif char == "{" and may_wrap:
                if (whole := cursor.glance(start)) and not shapes.holds_messages(whole[0]):
                    value, cursor.at = whole
                    add(value)
                elif not (yield from self._object(own, depth + 1)):
                    add(own.fields)
                    return
            elif depth or char in "[{":
                add(cursor.value())
            else:
                raise Broken("the line is no JSON object", cursor.at)
        except Broken as fault:
            self._skip(fault, in_list=depth > 0)
            if not own.entries:
                return
        if own.entries or shapes.is_exchange(own.fields):
            yield own

    def _list(self, into: Holder, depth: int) -> Iterator[Holder]:
        cursor = self.cursor
        cursor.at += 1
        cursor.peek()
        indented, separated = cursor.indent() != 0, True
        while not cursor.take("]"):
            char = cursor.peek()
            at_the_margin = not separated and char != "," and indented and cursor.indent() == 0
            next_json_line_begins = at_the_margin and (depth > 1 or char == "[")
            if not char or next_json_line_begins:
                self._cut_off()
                return
            if not (separated := cursor.take(",")):
                yield from self._element(into, depth)

    def _object(self, into: Holder, depth: int) -> Generator[Holder, None, bool]:
        """Read an object into `into`. True if it held messages, and so is no entry itself."""
        cursor = self.cursor
        held, size, separated = False, 0, True
        cursor.at += 1
        while not cursor.take("}"):
            if cursor.take(","):
                separated = True
                continue
            if cursor.at == self._end_of_last_loss and held:
                break  # Its list was cut off, so what follows is no longer part of it.
            if cursor.peek() != '"' or not separated:
                raise cursor.fault()
            start, key, separated = cursor.at, cursor.value(), False
            if not cursor.take(":"):
                raise cursor.fault()
            if depth < _DEEPEST_WRAPPING and self._leads_to_messages(key, into.fields):
                yield from self._descend(into, key, depth)
                held = True
                cursor.release()
                continue
            into.fields[key] = cursor.value()
            size += cursor.at - start
            if size > cursor.limit:
                raise cursor.too_large(cursor.at)
            if len(into.fields) > _MOST_FIELDS:
                raise Broken(f"the entry has over {_MOST_FIELDS:,} keys", cursor.at)
        return held

    def _descend(self, parent: Holder, key: str, depth: int) -> Iterator[Holder]:
        """Read the messages under `key`: the parent's own, or a conversation named by the key."""
        read = self._list if self.cursor.peek() == "[" else self._object
        into, is_own = parent, shapes.is_list_key(key) or shapes.name_of(parent.fields)
        if parent.entries or not is_own:
            into = Holder(self.findings, self.cursor.release(), key)
        into.list_key = key
        try:
            yield from read(into, depth + 1)
        except Broken as fault:
            self._skip(fault, in_list=False)
        if into is not parent and into.entries:
            yield into

    def _leads_to_messages(self, key: str, fields: Json) -> bool:
        char = self.cursor.peek()
        if not char or char not in "[{" or not shapes.may_hold(key, fields):
            return False
        if whole := self.cursor.glance(self.cursor.at):
            return shapes.holds_under(key, whole[0])
        return (char == "[" and shapes.is_list_key(key)) or self.cursor.sees(_MESSAGE_KEY)

    def _skip(self, fault: "Broken", in_list: bool) -> None:
        cursor = self.cursor
        line, column = cursor.line, cursor.column
        cursor.recover(fault, self.wanted, in_list)
        cursor.peek()
        last = cursor.release() - (cursor.indent() is not None)
        self._end_of_last_loss = cursor.at
        self.findings.lose(line, str(fault), last, column)

    def _cut_off(self) -> None:
        if self.cursor.at != self._end_of_last_loss:
            self.findings.lose(self.cursor.line, "the list of messages is cut off after this entry")
        self._end_of_last_loss = self.cursor.at


class Broken(Exception):
    """The text is no JSON value. `at` is where that showed, counted from the file's start."""

    def __init__(self, reason: str, at: int) -> None:
        super().__init__(reason)
        self.at = at


class Cursor:
    """Holds the text from the last `release` on. Positions count from the file's start."""

    def __init__(self, pieces: Iterator[str], limit: int) -> None:
        self.limit, self._pieces = limit, pieces
        self.at = self._released = self._line_start = 0
        # The window, where it begins in the file, and whether it reaches the file's end.
        self._text, self._base, self._ended = "", 0, False
        self._values = self._false_starts = 0
        self.line = 1
        self.column: int | None = None

    def release(self) -> int:
        """Let go of all before the position, and give its line. Mid-line, `column` is set too."""
        span = self._released - self._base, self.at - self._base
        if ends := self._text.count("\n", *span):
            self.line += ends
            self._line_start = self._base + self._text.rfind("\n", *span) + 1
        offset = self.at - self._line_start
        self.column = offset + 1 if offset and self.indent() != offset else None
        self._released = self.at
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
            if self.at - self._released > self.limit:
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

    def glance(self, at: int) -> tuple[Any, int] | None:
        """The object or list at `at` and where it ends, if it is whole and fits in the window."""
        # A failed decode takes time for all the text before its fault, so it gets only a slice.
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
                    raise Broken(_CUT_OFF if ran_out else _INVALID, at) from None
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
        return Broken(_INVALID if self.peek() else _CUT_OFF, self.at)

    def recover(self, fault: Broken, wanted: _Test, in_list: bool) -> None:
        """Move from the broken value, which begins at the last `release`, to what follows it.

        That is the earliest of: its closing bracket, a line that opens a value no deeper than it
        began, and a wanted object after the fault. Whole objects before the fault are its own.
        """
        self.at = self._released
        indent = self.indent() or 0
        self._false_starts, first = 0, True
        spread = self.sees(_ALONE_ON_ITS_LINE)  # Whether the value runs over several lines.
        lines = _LINE_OPENING if in_list or spread else _NEXT_LINE
        while True:
            self._fill(max(fault.at - self.at, 0) + _WINDOW)
            start, broke_at = self.at - self._base, fault.at - self._base
            stop = len(self._text) if self._ended else len(self._text) - 256
            found = self._sibling(lines, start, indent, broke_at if spread else 0)
            end = self._next_wanted(start, broke_at, found or stop, wanted) or found
            if first:
                end = self._closing_bracket(start, end or stop, in_list) or end
            self.at = self._base + (end or stop)
            if end or self._ended:
                return
            self.release()
            first = False

    def _sibling(self, lines: re.Pattern[str], start: int, indent: int, fault: int) -> int | None:
        for line in lines.finditer(self._text, start):
            # Without indentation, the parts of a value look like its siblings.
            inner = line.end() < fault and self._text[line.start() - 1] in "[,"
            if len(line[1]) <= indent and not inner:
                return line.end()
        return None

    def _next_wanted(self, start: int, fault: int, stop: int, wanted: _Test) -> int | None:
        # A string that was cut off runs on through the next object's brace, to its first quote.
        brace = self._text.rfind("{", start + 1, max(fault, 0))
        swallowed = brace > 0 and (hit := _OPENING.match(self._text, brace)) and hit.end() == fault
        at = brace if swallowed else max(fault, start + 1)
        while self._false_starts < _MOST_FALSE_STARTS:
            if (opening := _OPENING.search(self._text, at, stop)) is None:
                break
            found = self.glance(self._base + opening.start())
            if found and wanted(found[0]):
                return opening.start()
            self._false_starts += not found
            at = found[1] - self._base if found else opening.end()
        return None

    def _closing_bracket(self, start: int, stop: int, in_list: bool) -> int | None:
        brackets = []
        for token in _STRING_OR_BRACKET.finditer(self._text, start, min(stop, start + 4 * _WINDOW)):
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

    def _fill(self, ahead: int) -> None:
        missing = self.at + ahead - self._base - len(self._text)
        if missing <= 0 or self._ended:
            return
        # `indent` looks a little way back.
        drop = max(self._released - self._base - 200, 0)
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
