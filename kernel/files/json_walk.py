"""Finds the lists of messages in JSON or JSON Lines of any size, whole or damaged."""

import re
from collections.abc import Callable, Generator, Iterator
from typing import Any

from . import shapes
from .findings import Findings
from .json_cursor import Broken, Cursor
from .transcripts import Entry, Holder

_DEEPEST_WRAPPING = 8
_MOST_FIELDS = 10_000
_MESSAGE_KEY = re.compile(r'"(?:role|from|user|messages)"\s*:')
_NO_MESSAGES = re.compile(r"\A(?:(?:\[\s*){4}|\[\s*\]\s*,)")


def holders(cursor: Cursor, findings: Findings) -> Iterator[Holder]:
    """Each conversation as it ends; last, the entries that stood alone at the top."""
    walk, loose = _Walk(cursor, findings, _wanted), Holder(None)
    while char := cursor.peek():
        if char == ",":
            cursor.at += 1
        else:
            yield from walk.element(loose, depth=0)
    if loose.entries:
        yield loose


def values(cursor: Cursor, findings: Findings, wanted: Callable[[Any], bool]) -> Iterator[Entry]:
    """Each value at the top or in a list there, whole. `wanted` ones show where damage ends."""
    walk, in_list = _Walk(cursor, findings, wanted), False
    while char := cursor.peek():
        if char in "[,]":
            in_list = char == "[" or (in_list and char == ",")
            cursor.at += 1
            continue
        place, start = Entry(cursor.release(), 0, None, column=cursor.column), cursor.at
        try:
            whole = cursor.glance()
            value, cursor.at = whole or (cursor.value(), cursor.at)
        except Broken as fault:
            walk.skip(fault, in_list)
            continue
        inner = shapes.listed_in(value)
        for one in inner if any(map(wanted, inner)) and not wanted(value) else [value]:
            findings.read += 1
            yield place._replace(size=cursor.at - start, value=one)
    if in_list:
        walk.cut_off()


class _Walk:
    def __init__(self, cursor: Cursor, findings: Findings, wanted: Callable[[Any], bool]) -> None:
        self.cursor = cursor
        self.wanted = wanted
        self.findings = findings
        self.resumed = -1

    def element(self, into: Holder, depth: int) -> Iterator[Holder]:
        """Read one value of a list: an entry for `into`, or something that holds entries."""
        cursor = self.cursor
        char = cursor.peek()
        line, start = cursor.release(), cursor.at
        own, place = Holder(line), Entry(line, 0, None, column=cursor.column)
        try:
            if char == "[" and depth < _DEEPEST_WRAPPING and not cursor.sees(_NO_MESSAGES):
                yield from self.items(into if into.entries else own, depth + 1)
            elif char == "{" and depth < _DEEPEST_WRAPPING:
                whole = cursor.glance()
                if whole and not shapes.holds_messages(whole[0]):
                    cursor.at = whole[1]
                    self.add(into, place, start, whole[0])
                elif not (yield from self.members(own, depth + 1)):
                    self.add(into, place, start, own.fields)
                    return
            elif depth or char in "[{":
                self.add(into, place, start, cursor.value())
            else:
                raise Broken("the line is no JSON object", cursor.at)
        except Broken as fault:
            self.skip(fault, in_list=depth > 0)
            if not own.entries:
                return
        if own.entries or shapes.is_exchange(own.fields):
            yield own

    def add(self, into: Holder, place: Entry, start: int, value: Any) -> None:
        into.add(place._replace(size=self.cursor.at - start, value=value), self.findings)

    def items(self, into: Holder, depth: int) -> Iterator[Holder]:
        cursor = self.cursor
        cursor.at += 1
        cursor.peek()
        flush_left, separated = cursor.indent() == 0, True
        while not cursor.take("]"):
            char = cursor.peek()
            if char == ",":
                cursor.at += 1
                separated = True
            elif not char or (
                not separated
                and not flush_left
                and cursor.indent() == 0
                and (depth > 1 or char == "[")
            ):
                # The file ends, or the next line of JSON Lines begins, with this list open.
                self.cut_off()
                return
            else:
                yield from self.element(into, depth)
                separated = False

    def members(self, into: Holder, depth: int) -> Generator[Holder, None, bool]:
        """Read an object into `into`. True if it held messages, and so is no entry itself."""
        cursor = self.cursor
        held, size, separated = False, 0, True
        cursor.at += 1
        while not cursor.take("}"):
            if cursor.take(","):
                separated = True
                continue
            if cursor.at == self.resumed and held:
                break
            if cursor.peek() != '"' or not separated:
                raise cursor.fault()
            separated = False
            start, key = cursor.at, cursor.value()
            if not cursor.take(":"):
                raise cursor.fault()
            if depth < _DEEPEST_WRAPPING and self.leads_to_messages(key, into.fields):
                yield from self.descend(into, key, depth)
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

    def descend(self, parent: Holder, key: str, depth: int) -> Iterator[Holder]:
        """Read the messages under `key`: the parent's own, or a conversation named by the key."""
        read = self.items if self.cursor.peek() == "[" else self.members
        own = shapes.is_list_key(key) or shapes.name_of(parent.fields) is not None
        into = parent if own and not parent.entries else Holder(self.cursor.release(), key)
        into.list_key = key
        try:
            yield from read(into, depth + 1)
        except Broken as fault:
            self.skip(fault, in_list=False)
        if into is not parent and into.entries:
            yield into

    def leads_to_messages(self, key: str, fields: dict[str, Any]) -> bool:
        char = self.cursor.peek()
        if not char or char not in "[{" or not shapes.may_hold(key, fields):
            return False
        if whole := self.cursor.glance():
            return shapes.holds_under(key, whole[0])
        return (char == "[" and shapes.is_list_key(key)) or self.cursor.sees(_MESSAGE_KEY)

    def skip(self, fault: Broken, in_list: bool) -> None:
        cursor = self.cursor
        line, column = cursor.line, cursor.column
        cursor.recover(fault, self.wanted, in_list)
        cursor.peek()
        last = cursor.release() - (cursor.indent() is not None)
        self.resumed = cursor.at
        self.findings.lose(line, str(fault), last, column)

    def cut_off(self) -> None:
        cursor = self.cursor
        if cursor.at != self.resumed:
            self.findings.lose(cursor.line, "the list of messages is cut off after this entry")
        self.resumed = cursor.at


def _wanted(value: Any) -> bool:
    return shapes.is_entry(value) or shapes.holds_messages(value)
