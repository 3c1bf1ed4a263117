"""Logs of plain lines: `step 3 | read_file | ok`, and `21:35:12 user turn 1`."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta

from ..error_rule import COLOUR
from ..events import Custom, ToolCall, ToolResult
from .sources import Source, Text
from .transcripts import Item

_DATE = r"(?P<year>\d{4})[-./](?P<month>\d\d?)[-./](?P<day>\d\d?)"
_STAMP = re.compile(
    rf"\[?(?:{_DATE}[T\s]+)?(?:(?P<korean>오전|오후)\s*)?"
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?P<fraction>[.,]\d{1,9})?)?"
    r"(?:\s?(?P<half>[AP]M)\b)?(?P<zone>Z|[+-]\d\d:?\d\d)?(?:\]|(?=[\s|,;]))[\s|,;]*(?:-\s+)?",
    re.IGNORECASE,
)
_STEP = re.compile(
    r'[|\s"]*+(?:(?:step|단계) *+#?(\d{1,9})|(\d{1,9}) *+(?:단계|step)?)[ ".:]*+([|｜\t,;])',
    re.IGNORECASE,
)
_STATUS = re.compile(r"\W*+(\w+(?: out)?)\W*+", re.IGNORECASE)
_OK = frozenset(
    ("ok", "okay", "success", "succeeded", "successful", "done", "completed", "passed", "pass")
) | {"성공", "완료", "정상"}
_FAILED = frozenset(
    ("failed", "fail", "failure", "error", "err", "exception", "timeout", "timed out")
) | {"실패", "오류", "에러"}
_DECORATION = re.compile(r"```.*|#.*|[-=|,;:\s]*|\W*(?:step|단계)\W+(?:tool|도구)\b.*", re.I)
_DATE_IN_NAME = re.compile(r"(?<!\d)(\d{4})([-._]?)(\d\d)\2(\d\d)(?!\d)")
# Time may step back a little within a day: among the lines of several threads, or as summer ends.
_A_NEW_DAY = timedelta(hours=2)
_THE_DAY_BEFORE = timedelta(hours=23, minutes=58)
_NO_STEP = 'the line is not like "step 3 | read_file | ok" (or "failed")'
_NO_TIME = 'the line does not begin with a time, as "21:35:12 started" does'


def kind_of(line: str) -> str | None:
    """`run-log` or `event-log`, if the line is of one."""
    line = COLOUR.sub("", line).strip()
    stamp = _STAMP.match(line)
    if _step(line, stamp):
        return "run-log"
    return "event-log" if stamp else None


def run_log(text: Text) -> Iterator[Item]:
    """A call and its result for each line."""
    for number, line, stamp in _stamped(text):
        if (step := _step(line, stamp)) is None:
            text.findings.lose(number, _NO_STEP)
            continue
        count, tool, status, failed = step
        text.findings.read += 1
        at = _moment(stamp, None) if stamp and stamp["year"] else None
        at = at and at.astimezone(UTC)
        yield Item(number, len(line), ToolCall(tool, {"step": count}, direct=True), at)
        output, error = (None, status) if failed else (status, None)
        result = ToolResult(output, error, name=tool, origin=f"{text.findings.file}:{number}")
        yield Item(number, len(line), result, at)


def event_log(text: Text, day: date) -> Iterator[Item]:
    """A `Custom` event for each line, from `day` on."""
    latest: datetime | None = None
    for number, line, stamp in _stamped(text):
        at = _moment(stamp, day) if stamp else None
        if stamp is None or at is None:
            text.findings.lose(number, _NO_TIME)
            continue
        if latest and not stamp["year"]:
            days = (latest - at > _A_NEW_DAY) - (at - latest > _THE_DAY_BEFORE)
            at = _moment(stamp, day + timedelta(days)) or at
        latest, day = at, at.date()
        text.findings.read += 1
        data = {"time": stamp[0].strip("[] \t\xa0|,;-"), "text": line[stamp.end() :]}
        yield Item(number, len(line), Custom("event", data), at.astimezone(UTC))


def first_day(source: Source, text: Text) -> date:
    """A file's own date: the one in its name, or else its last line is of the day it was saved."""
    if named := _DATE_IN_NAME.search(source.name):
        with suppress(ValueError):
            found = date(int(named[1]), int(named[3]), int(named[4]))
            if 1970 < found.year < 2200:
                return found
    saved = date.today() if source.copy else date.fromtimestamp(source.path.stat().st_mtime)
    last = None
    for item in event_log(text.preview(), saved):
        last = item.at
    return saved - (last.date() - saved) if last else saved


def _stamped(text: Text) -> Iterator[tuple[int, str, re.Match[str] | None]]:
    """Each line but headings and rules, with its number and the time that it begins with."""
    for number, line in text.lines(text.limit):
        if not _DECORATION.fullmatch(line := COLOUR.sub("", line).strip()):
            yield number, line, _STAMP.match(line)


def _step(line: str, stamp: re.Match[str] | None) -> tuple[int, str, str, bool] | None:
    """A line's step, tool, status with any detail, and whether that is a failure."""
    line = unicodedata.normalize("NFC", line[stamp.end() if stamp else 0 :].replace("\xa0", " "))
    if (step := _STEP.match(line)) is None:
        return None
    tool, _, rest = line[step.end() :].partition(step[3])
    status, _, detail = rest.rstrip(step[3] + " ").partition(step[3])
    tool, status, detail = (cell.strip().strip('"') for cell in (tool, status, detail))
    word = _STATUS.match(unicodedata.normalize("NFKC", status).lower())
    if not tool or word is None or word[1] not in _OK | _FAILED:
        return None
    text = f"{status}: {detail}" if detail else status
    return int(step[1] or step[2]), tool, text, word[1] in _FAILED


def _moment(stamp: re.Match[str], day: date | None) -> datetime | None:
    """The stamp's time on its own date or `day`, in its own zone or else UTC."""
    hour, half = int(stamp["hour"]), (stamp["half"] or stamp["korean"] or "").upper()
    if half and hour <= 12:
        hour = hour % 12 + 12 * (half in ("PM", "오후"))
    try:
        if stamp["year"] or day is None:
            day = date(int(stamp["year"]), int(stamp["month"]), int(stamp["day"]))
        clock = f"{hour:02}:{stamp['minute']}:{stamp['second'] or '00'}{stamp['fraction'] or ''}"
        at = datetime.combine(day, time.fromisoformat(clock + (stamp["zone"] or "Z").upper()))
        return at if 1900 < at.year < 9000 else None
    except ValueError:
        return None
