"""Checks on the names, numbers and times that callers pass."""

import json
import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from hashlib import sha256
from typing import TypeAlias

from msgspec import to_builtins

from .errors import InvalidInput, LimitExceeded
from .events import Scope
from .values import UNSTORABLE

When: TypeAlias = datetime | date | str
Zone: TypeAlias = tzinfo | str

SCOPES: tuple[Scope, ...] = ("project", "user")
MAX_NAME = 256
# A float holds every whole number up to here.
MAX_SCORE = 10**15
# Sessions whose id starts so are the kernel's own, such as the one that holds job outcomes.
RESERVED = "kernel:"
# The sessions that say only how workers and captures ended. A reader of the log is spared them.
LEFT, CAPTURES = f"{RESERVED}left", f"{RESERVED}captures:"
# The sessions in which a capture keeps the tool calls that no one conversation owns.
UNOWNED = "calls-"

_SPAN = re.compile(r"(\d+(?:\.\d+)?)\s*([smhdw])")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def check_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not name:
        raise InvalidInput(f"A {what} must be a non-empty str, not {name!r}.")
    if len(name) > MAX_NAME:
        raise LimitExceeded(
            f"A {what} has at most {MAX_NAME} characters, and this one has {len(name):,}. "
            "Shorten it, or use its hash.",
            limit=MAX_NAME,
        )
    if UNSTORABLE.search(name):
        raise InvalidInput(f"A {what} cannot hold NUL or a lone surrogate, as {name!r} does.")


def check_session_id(id: str) -> None:
    check_name("session id", id)
    if id.startswith(RESERVED):
        raise InvalidInput(f'Session ids that start with "{RESERVED}" are reserved.')


def check_count(what: str, number: object, least: int = 0) -> None:
    if type(number) is not int or not least <= number < 2**63:
        raise InvalidInput(f"{what} must be a whole number from {least} up, not {number!r}.")


def check_scope(scope: object) -> None:
    if scope not in SCOPES:
        raise InvalidInput('A note\'s scope is "project" or "user". Pass one of those.')


def check_score(name: str, value: object) -> float | str:
    """The value as it is stored, where True and False are 1 and 0."""
    check_name("score's name", name)
    if isinstance(value, str):
        check_name("score", value)
        return value
    if isinstance(value, int | float) and abs(value) <= MAX_SCORE:
        return int(value) if isinstance(value, int) else float(value)
    raise InvalidInput(f"A score is a word, or a number within ±{MAX_SCORE:.0e}, not {value!r}.")


def zone(tz: Zone | None) -> tzinfo:
    """The time zone with this name. None is UTC."""
    if tz is None or tz == "UTC":
        return UTC
    if isinstance(tz, tzinfo):
        return tz
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(tz)
    except (LookupError, ValueError, TypeError, OSError):
        raise InvalidInput(
            f'{tz!r} is not a known time zone. Give one such as "Asia/Seoul".'
        ) from None


def in_zone(at: datetime, tz: tzinfo) -> datetime:
    try:
        return at.astimezone(tz)
    except OverflowError:  # within hours of the year 1 or 10000
        return at


def moment(value: When, *, end: bool = False, tz: tzinfo = UTC) -> datetime:
    """A time in UTC, from a datetime, a date, ISO text, or an age such as `7d`.

    A time with no zone is in `tz`. A date stands for its start or, with `end`, for the next day's.
    """
    try:
        parsed = _parse(value.strip()) if isinstance(value, str) else value
        if not isinstance(parsed, datetime):
            parsed = datetime.combine(parsed, time()) + timedelta(days=end)
        return (parsed if parsed.tzinfo else parsed.replace(tzinfo=tz)).astimezone(UTC)
    except (ValueError, TypeError, OverflowError):
        raise InvalidInput(
            f"{value!r} is not a time. Give a date (2026-03-01), a time (2026-03-01T09:00+09:00) "
            "or an age (30m, 12h, 7d, 2w)."
        ) from None


def stamp(at: datetime) -> str:
    """A UTC time as it is stored: fixed in width, so that it sorts as text."""
    if type(at) is datetime and at.microsecond:
        # The same text, several times as fast.
        return str(to_builtins(at))
    return at.isoformat("T", "microseconds")[:26] + "Z"


def seconds_in(text: str) -> float | None:
    """The length of a span such as `30m` or `7d`. None for any other text."""
    found = _SPAN.fullmatch(text.strip().lower())
    return float(found[1]) * _SECONDS[found[2]] if found else None


def _parse(text: str) -> datetime | date:
    if (age := seconds_in(text)) is not None:
        return datetime.now(UTC) - timedelta(seconds=age)
    return date.fromisoformat(text) if len(text) <= 10 else datetime.fromisoformat(text)


def hashed(value: object) -> str:
    """Stands for a command line, or a user, in the sessions of `CAPTURES`."""
    return sha256(json.dumps(value).encode()).hexdigest()[:32]
