"""Tells what kind of file a source is, and reads its conversations."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import date
from itertools import chain, islice
from typing import IO

from ..errors import InvalidInput
from . import agents_database, decoding, json_walk, line_logs, messages, products, rows, shapes
from .findings import Findings
from .json_cursor import Cursor
from .screening import screened, storable
from .sources import Source
from .spool import Spool
from .transcripts import Entry, Holder, Transcript

_JSON = re.compile(r'\{\s*(?:["}]|$)|\[\s*(?:[{\["\]]|$)')
_ARCHIVE = re.compile(r'"kernel_export"\s*:')
_LOOKED_AT = 1 << 20
# Which product wrote a file is told from so many of its values.
_FIRST_VALUES = 20


@dataclass
class FileReader:
    """`limit` is the largest event. `advance` is told how many bytes have been read."""

    source: Source
    file: IO[bytes]
    findings: Findings
    limit: int
    encoding: str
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

    def conversations(self, kind: str, day: date | None) -> Iterator[Transcript]:
        findings = self.findings
        if kind == "json":
            return screened(self._from_json(), findings, self.limit)
        lines = decoding.lines(self.text(), findings, self.limit)
        if kind == "run-log":
            items = line_logs.run_log(lines, self.source.label, findings)
        else:
            items = line_logs.event_log(lines, day or self._own_date(), findings)
        return iter([Transcript(None, kind, Spool.of(storable(items, findings, self.limit)))])

    def _from_json(self) -> Iterator[Transcript]:
        product = self._product()
        cursor = Cursor(self.text(), self.limit)
        if product is None:
            return from_holders(json_walk.holders(cursor, self.findings), self.findings)
        self.findings.recognised = True
        entries = json_walk.values(cursor, self.findings, product.recognises)
        return product.read(_objects(entries, self.findings), {}, self.findings)

    def _product(self) -> products.Product | None:
        quiet = Findings("")
        pieces = self.text(quiet)
        start = list(islice(pieces, 2))
        # A first value that is longer may be the whole file, so it is read only with reason.
        text = chain(start, pieces if products.CLUE.search("".join(start)) else ())
        first = json_walk.values(Cursor(text, self.limit), quiet, products.is_record)
        return products.of_file(entry.value for entry in islice(first, _FIRST_VALUES))

    def _own_date(self) -> date:
        source, quiet = self.source, Findings("")
        modified = date.today() if source.copy else date.fromtimestamp(source.path.stat().st_mtime)
        lines = decoding.lines(self.text(quiet), quiet, self.limit)
        return line_logs.first_day(lines, source.name, modified)


def from_database(source: Source, findings: Findings, limit: int) -> Iterator[Transcript]:
    found = from_holders(agents_database.holders(source.path, findings, limit), findings)
    return screened(found, findings, limit)


def from_holders(found: Iterable[Holder], findings: Findings) -> Iterator[Transcript]:
    for holder in found:
        name = shapes.name_of(holder.fields) or holder.key or None
        sample = [entry.value for entry in messages.first_entries(holder)]
        if product := products.of_messages(holder.fields, sample):
            for conversation in product.read(holder.entries, holder.fields, findings):
                yield conversation._replace(name=name or conversation.name)
            continue
        # While a list held only its first session, it was imported under the list's own name.
        formerly: str | None = name or ""
        for session, own in rows.conversations(holder, findings):
            format = messages.format_of(own)
            items = messages.items(own, format, findings)
            yield Transcript(session or name, format, items, formerly=session and formerly)
            formerly = None


def _objects(entries: Iterable[Entry], findings: Findings) -> Iterator[Entry]:
    for entry in entries:
        if isinstance(entry.value, dict):
            yield entry
        else:
            entry.lose(findings, "the entry is not a message: it is no JSON object")


def _kind_of(line: str) -> str | None:
    if _JSON.match(line):
        return "archive" if _ARCHIVE.search(line[:40]) else "json"
    return line_logs.kind_of(line) or ("json" if re.search(r'\{\s*"\w+"\s*:', line) else None)
