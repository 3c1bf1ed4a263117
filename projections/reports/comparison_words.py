"""A comparison as a table of text, for the command and for the report page."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

from ..wording import cost, duration, percent
from .comparison import Comparison, Verdict, Version
from .ratings import Rating
from .trends import Latency
from .versions import MOST_VERSIONS

_WORDS = 3


class Cell(NamedTuple):
    """It has a `verdict` if it differs from the version before by more than chance explains."""

    text: str
    verdict: Verdict | None = None


def latest(found: Comparison, most: int | None) -> Comparison:
    """The versions that began last, and the supported differences that came with them."""
    rows = found.rows[-(most or MOST_VERSIONS) :]
    values = {row.value for row in rows}
    theirs = [each for each in found.differences if each.supported and each.value in values]
    return Comparison(found.by, rows, theirs)


def name(value: str | None) -> str:
    return "(none)" if value is None else value


def rating(given: Rating) -> str:
    parts = [] if given.mean is None else [f"{given.mean:,.2f}"]
    parts += [f"{word} {count / given.runs:.0%}" for word, count in [*given.words.items()][:_WORDS]]
    return ", ".join(parts) + ", …" * (len(given.words) > _WORDS)


def lines(found: Comparison) -> Iterator[tuple[str, list[Cell]]]:
    """Each measure that any version has, with a cell for each version."""
    if any(new.before not in (None, old.value) for old, new in pairwise(found)):
        yield "set against", [Cell(row.before or "–") for row in found]
    for label, measure, word in _LINES:
        texts = [word(row) for row in found]
        if any(texts):
            cells = zip(texts, found, strict=True)
            yield label, [Cell(text or "–", row.verdicts.get(measure or "")) for text, row in cells]
    for score in sorted({score for row in found for score in row.scores}):
        yield f"score {score}", [_score(row, score) for row in found]


def _score(row: Version, score: str) -> Cell:
    given = row.scores.get(score)
    text = f"{rating(given)} ({given.runs:,} rated)" if given else "–"
    return Cell(text, row.verdicts.get(f"score:{score}"))


def _cost(row: Version) -> str | None:
    if row.known_cost is None:
        return "unknown" if row.input or row.output else None
    return cost(row.known_cost / row.runs, complete=row.cost is not None)


def _tokens(row: Version) -> str | None:
    return f"{total / row.runs:,.0f}" if (total := row.input + row.output) else None


def _time(took: Latency | None, tail: bool = False) -> str | None:
    return duration(took.p95 if tail else took.median) if took else None


def _share(count: int, row: Version) -> str | None:
    return percent(count / row.runs) if count else None


# The label, the measure that is tested, if one is, and the text.
_LINES: list[tuple[str, str | None, Callable[[Version], str | None]]] = [
    ("runs", None, lambda v: f"{v.runs:,}"),
    ("completed", "completed", lambda v: percent(v.completed / v.runs)),
    ("failed", "failed", lambda v: _share(v.failed - v.hung_up, v)),
    ("client hung up", None, lambda v: _share(v.hung_up, v)),
    ("unfinished", None, lambda v: _share(v.unfinished, v)),
    (
        "tool error rate",
        "tool_error_rate",
        lambda v: None if v.tool_error_rate is None else percent(v.tool_error_rate),
    ),
    ("tool calls a run", "tool_calls", lambda v: f"{v.tool_calls / v.runs:,.2f}"),
    ("tokens a run", "tokens", _tokens),
    ("cost a run", "cost", _cost),
    ("model time, median", "model_time", lambda v: _time(v.model_time)),
    ("model time, 95th", None, lambda v: _time(v.model_time, tail=True)),
    ("tool time, median", "tool_time", lambda v: _time(v.tool_time)),
    ("tool time, 95th", None, lambda v: _time(v.tool_time, tail=True)),
]
