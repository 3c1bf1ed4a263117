"""Checks on the names and numbers that callers pass."""

import re

from .errors import InvalidInput, LimitExceeded

MAX_NAME = 256
# Sessions whose id starts so are the kernel's own, such as the one that holds job outcomes.
RESERVED = "kernel:"

# PostgreSQL text cannot hold NUL, and UTF-8 cannot hold a lone surrogate.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def check_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not name:
        raise InvalidInput(f"A {what} must be a non-empty str, not {name!r}.")
    if len(name) > MAX_NAME:
        raise LimitExceeded(
            f"A {what} has at most {MAX_NAME} characters, and this one has {len(name):,}. "
            "Shorten it, or use its hash.",
            limit=MAX_NAME,
        )
    if _UNSTORABLE.search(name):
        raise InvalidInput(f"A {what} cannot hold NUL or a lone surrogate, as {name!r} does.")


def check_count(what: str, number: object, least: int = 0) -> None:
    if type(number) is not int or not least <= number < 2**63:
        raise InvalidInput(f"{what} must be a whole number from {least} up, not {number!r}.")
