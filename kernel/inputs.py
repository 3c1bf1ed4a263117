"""Checks on the names, numbers and times that callers pass."""

import re
from datetime import UTC, date, datetime, time, timedelta
from typing import TypeAlias

from msgspec import to_builtins

from .characters import UNSTORABLE
from .errors import InvalidInput, LimitExceeded

When: TypeAlias = datetime | date | str

MAX_NAME = 256
# Sessions whose id starts so are the kernel's own, such as the one that holds job outcomes.
RESERVED = "kernel:"

_AGO = re.compile(r"(\d+(?:\.\d+)?)\s*([smhdw])")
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


def moment(value: When, *, end: bool = False) -> datetime:
    """A time in UTC, from a datetime, a date, ISO text, or an age such as `7d`.

    A time with no zone is UTC. A date stands for its start or, with `end`, for the next day's.
    """
    try:
        parsed = _parse(value.strip()) if isinstance(value, str) else value
        if isinstance(parsed, datetime):
            return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
        return datetime.combine(parsed, time(), UTC) + timedelta(days=end)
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


def _parse(text: str) -> datetime | date:
    if age := _AGO.fullmatch(text.lower()):
        return datetime.now(UTC) - timedelta(seconds=float(age[1]) * _SECONDS[age[2]])
    return date.fromisoformat(text) if len(text) <= 10 else datetime.fromisoformat(text)
