"""Tells what kind of file a source is, and reads its conversations."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import date
from itertools import islice
from typing import IO

from ..errors import InvalidInput, LimitExceeded
from ..store import codec
from . import agents_database, decoding, json_walk, line_logs, messages, shapes
from .conversation import Conversation, Holder, Item
from .findings import Findings
from .json_cursor import Cursor
from .sources import Source
from .spool import Spool

_JSON = re.compile(r'\{\s*(?:["}]|$)|\[\s*(?:[{\["\]]|$)')
_ARCHIVE = re.compile(r'"kernel_export"\s*:')
_LOOKED_AT = 1 << 20


@dataclass
class Reader:
    """`limit` is the largest event. `advance` is told how many bytes have been read."""

    source: Source
    file: IO[bytes]
    findings: Findings
    limit: int
    encoding: str | None
    advance: Callable[[int], None]

    def text(self, findings: Findings | None = None) -> Iterator[str]:
        for piece in decoding.pieces(self.file, findings or self.findings, self.encoding):
            if findings is None:
                self.advance(self.file.tell())
            yield piece

    def kind(self) -> str:
        """`archive`, `json`, `run-log` or `event-log`, by what most of the first lines are."""
        start = ""
        for piece in self.text(Findings("")):
            start = (start + piece).lstrip(" \t\n\0")
            if len(start) > _LOOKED_AT // 8:
                break
        if not start.strip():
            raise InvalidInput("it is empty")
        lines = [line.strip()[:2000] for line in islice(filter(None, start.split("\n")), 200)]
        kinds = Counter(filter(None, map(_kind_of, lines)))
        if not kinds:
            raise InvalidInput(
                'it is not JSON, a run log ("step 3 | read_file | ok") or an event log '
                '("21:35:12 started")'
            )
        return kinds.most_common(1)[0][0]

    def conversations(self, kind: str, day: date | None) -> Iterator[Conversation]:
        if kind == "json":
            found = json_walk.holders(Cursor(self.text(), self.limit), self.findings)
            return from_holders(found, self.findings, self.limit)
        lines = decoding.lines(self.text(), self.findings, self.limit)
        if kind == "run-log":
            items = line_logs.run_log(lines, self.source.label, self.findings)
        else:
            items = line_logs.event_log(lines, day or self._own_date(), self.findings)
        return iter([Conversation(None, kind, _storable(items, self.findings, self.limit))])

    def _own_date(self) -> date:
        source, quiet = self.source, Findings("")
        modified = date.today() if source.copy else date.fromtimestamp(source.path.stat().st_mtime)
        lines = decoding.lines(self.text(quiet), quiet, self.limit)
        return line_logs.first_day(lines, source.name, modified)


def from_database(source: Source, findings: Findings, limit: int) -> Iterator[Conversation]:
    return from_holders(agents_database.holders(source.path, findings, limit), findings, limit)


def from_holders(found: Iterable[Holder], findings: Findings, limit: int) -> Iterator[Conversation]:
    for holder in found:
        format = messages.format_of(holder)
        items = _storable(messages.items(holder, format, findings), findings, limit)
        yield Conversation(shapes.name_of(holder.fields) or holder.key or None, format, items)


def _kind_of(line: str) -> str | None:
    if _JSON.match(line):
        return "archive" if _ARCHIVE.search(line[:40]) else "json"
    return line_logs.kind_of(line) or ("json" if re.search(r'\{\s*"\w+"\s*:', line) else None)


def _storable(items: Iterable[Item], findings: Findings, limit: int) -> Spool[Item]:
    """The events as the log would hold them, so that none can fail a whole transaction."""
    kept = Spool[Item]()
    for line, _, event, at in items:
        try:
            stored, body = codec.encode(event, limit)
        except (InvalidInput, LimitExceeded) as error:
            findings.lose(line, messages.cause(error))
        else:
            kept.add(Item(line, len(body), stored, at), len(body))
    return kept
