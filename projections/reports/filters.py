"""The keywords that every report takes. `kernel --help` imports this, so it imports little."""

from collections.abc import Mapping
from typing import Literal, TypeAlias, TypedDict

from kernel.inputs import When, Zone

Tags: TypeAlias = Mapping[str, object]
Scores: TypeAlias = Mapping[str, float | str]
Kind: TypeAlias = Literal[
    "tool_error", "unanswered_call", "run_failed", "cut_off", "loop", "hung_up", "unbacked_number"
]


class Filters(TypedDict, total=False):
    """For code that hands them on, as in `runs(source, **filters)`."""

    since: When | None
    until: When | None
    user: str | None
    tags: Tags | None
    scores: Scores | None
    tz: Zone | None
