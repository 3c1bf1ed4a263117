"""The time of a message, however it is spelled."""

import re
from datetime import UTC, datetime

from ..formats.payloads import Json, without

TIME_KEYS = {
    "timestamp",
    "time",
    "ts",
    "datetime",
    "date",
    "created_at",
    "createdat",
    "create_time",
}
_ZONES = {"UTC": 0, "GMT": 0, "Z": 0, "KST": 9 * 3600, "JST": 9 * 3600}
# Spellings that dateutil does not know, or reads with the opposite sign, and their replacements.
_RESPELLED = (
    (r"[월화수목금토일]요일|\([월화수목금토일]\)", ""),
    (r"(\d+)시\s*(\d+)분\s*(\d+)초", r"\1:\2:\3"),
    (r"(\d+)시\s*(\d+)분", r"\1:\2"),
    (r"오전\s*([\d:]+)", r"\1 AM"),
    (r"오후\s*([\d:]+)", r"\1 PM"),
    (r"^(\d{4})\s*[.년年]\s*(\d+)\s*[.월月]\s*(\d+)\s*[.일日]?", r"\1-\2-\3 "),
    (r"(?:GMT|UTC)([+-][\d:]+)(?: \(.*\))?", r"\1"),
)
# A time with dashes, as in a file's name. The parsers would take its minutes for a zone's offset.
_DASHED = re.compile(r"(\d{4}-\d\d-\d\d)[ T_-](\d\d-\d\d(?:-\d\d)?)")


def split_time(entry: Json) -> tuple[Json, object]:
    """The entry without the time that an application added to it, and that time as it is given."""
    given = {key: value for key, value in entry.items() if value and key.lower() in TIME_KEYS}
    day, clock = given.get("date"), given.get("time")
    if type(day) is str and type(clock) is str and time_of(both := f"{day} {clock}"):
        return without(entry, "date", "time"), both
    key = next((key for key, value in given.items() if time_of(value)), None)
    key = key or next((key for key, value in given.items() if not _is_duration(value)), None)
    return (entry, None) if key is None else (without(entry, key), given[key])


def _is_duration(value: object) -> bool:
    """A small number under "time" is how long the reply took."""
    return isinstance(value, int | float) and not value > 1e7


def time_of(value: object) -> datetime | None:
    """A date as text, or seconds or a fraction of them since 1970, in UTC.

    None if it is no likely time, or can be read as two.
    """
    try:
        if isinstance(value, str):
            at = _from_text(value.strip())
        elif isinstance(value, int | float):
            at = _from_count(value)
        else:
            return None
        at = at.astimezone(UTC) if at.tzinfo else at.replace(tzinfo=UTC)
    except (ValueError, ArithmeticError, OSError):
        return None
    return at if 1990 <= at.year < 2200 else None


def _from_count(count: float) -> datetime:
    unit = next((unit for unit in (10**9, 10**6, 10**3) if count > unit * 1e8), 1)
    return datetime.fromtimestamp(count / unit, UTC)


def _from_text(text: str) -> datetime:
    if re.fullmatch(r"(?:\d{10}|\d{13})(?:\.\d+)?", text):
        return _from_count(float(text))
    if dashed := _DASHED.fullmatch(text):
        text = f"{dashed[1]} {dashed[2].replace('-', ':')}"
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        if len(text) > 80 or not re.search(r"\d{4}", text):
            raise
    from dateutil import parser

    for pattern, spelling in _RESPELLED:
        text = re.sub(pattern, spelling, text)
    # A field that the text lacks, or an order that it leaves open, makes the two readings differ.
    at: datetime = parser.parse(text, default=datetime(2000, 1, 1), tzinfos=_offset)
    day_first = not re.match(r"\d{4}", text)
    if at != parser.parse(text, default=datetime(2004, 3, 3), tzinfos=_offset, dayfirst=day_first):
        raise ValueError(text)
    return at


def _offset(name: str | None, seconds: int | None) -> int | None:
    if seconds is None and name is not None and name not in _ZONES:
        raise ValueError(name)
    return _ZONES.get(name or "") if seconds is None else seconds
