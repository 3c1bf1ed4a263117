"""The keywords that every report takes. `kernel --help` imports this, so it imports little."""

from collections.abc import Mapping
from typing import TypeAlias, TypedDict

from kernel.inputs import When, Zone

Tags: TypeAlias = Mapping[str, object]
Scores: TypeAlias = Mapping[str, float | str]


class Filters(TypedDict, total=False):
    """For code that hands them on, as in `runs(source, **filters)`."""

    since: When | None
    until: When | None
    user: str | None
    tags: Tags | None
    scores: Scores | None
    tz: Zone | None
