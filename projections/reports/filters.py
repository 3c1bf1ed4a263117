"""The keywords that every report takes. `kernel --help` imports this, so it imports little."""

import re
from collections.abc import Iterable, Mapping
from typing import Literal, TypeAlias, TypedDict, get_args

from kernel.errors import InvalidInput
from kernel.inputs import When, Zone

Scores: TypeAlias = Mapping[str, float | str]
Kind: TypeAlias = Literal[
    "tool_error",
    "unanswered_call",
    "run_failed",
    "cut_off",
    "loop",
    "hung_up",
    "crashed",
    "limit_exceeded",
    "unbacked_number",
]
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)")


class Filters(TypedDict, total=False):
    """A period, a user, the tags and scores that a run must have, and the zone of its days."""

    since: When | None
    until: When | None
    user: str | None
    tags: Mapping[str, object] | None
    scores: Scores | None
    tz: Zone | None


def score_value(text: str) -> float | str:
    """A number if it is written as one, and otherwise a word. True and false are 1 and 0."""
    text = {"true": "1", "false": "0"}.get(text.lower(), text)
    if not _NUMBER.fullmatch(text):
        return text
    number = float(text)
    return int(number) if number.is_integer() else number


def scores_in(texts: dict[str, str] | None) -> Scores | None:
    return {name: score_value(text) for name, text in (texts or {}).items()} or None


def pairs(texts: Iterable[str]) -> dict[str, str] | None:
    """Tags or scores as people type them: NAME=VALUE."""
    found = {}
    for pair in texts:
        name, equals, value = map(str.strip, pair.partition("="))
        if not (name and equals):
            raise InvalidInput(f"{pair!r} is not NAME=VALUE.")
        found[name] = value
    return found or None


def check_choice(name: str, value: object, literal: object) -> None:
    if value not in (None, *get_args(literal)):
        raise InvalidInput(f"{name} must be one of {', '.join(get_args(literal))}, not {value!r}.")


def check_by(by: object) -> None:
    if by not in ("model", "day") and not (isinstance(by, str) and by[:4] == "tag:" and by[4:]):
        raise InvalidInput(f"by must be model, day, or a tag such as tag:prompt, not {by!r}.")
