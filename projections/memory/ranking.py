"""The order of hits: BM25 over a text together with the texts around it.

A text counts for more if the query names its topic, or a time such as "in May 2023", "5월 8일" or
"last month" in which it was written.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from heapq import nlargest
from typing import NamedTuple

_SATURATION = 1.2
_LENGTH_EFFECT = 0.5
# An answer seldom repeats the words of its question, so a match also counts, by this share,
# for the texts that many places later or earlier.
_SHARES = {0: 1.0, 1: 0.25, 2: 0.25, 3: 0.1, -1: 0.35, -2: 0.2, -3: 0.1}
_SHARES_OF_A_QUESTION = {**_SHARES, 1: 0.7}
# A gap in places that no share crosses.
APART = max(_SHARES)
_TOPIC_BOOST = 2.0
_PERIOD_BOOST = 2.0

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = (
    r"(?P<month>January|February|March|April|May|June|July|August|September|October|November"
    r"|December|Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)\b\.?"
)
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?\b"
_YEAR = r"(?P<year>(?:19|20)\d\d)"
_DATES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?<!\d){_YEAR}-(?P<month>\d\d)(?:-(?P<day>\d\d))?(?!\d)",
        rf"(?:{_YEAR}년 ?)?(?<!\d)(?P<month>\d\d?)월(?: ?(?P<day>\d\d?)일)?",
        rf"\b{_DAY} (?:of )?{_MONTH}(?:,? ?{_YEAR})?",
        # Alone, "may" and "march" are more often verbs.
        rf"(?:\b(?:in|of|last|early|late|during) |\b(?=[a-z]{{3,9}}[.,]? \d)){_MONTH}"
        rf"(?: {_DAY})?(?:,? ?{_YEAR})?",
    )
]
_RELATIVE = re.compile(
    r"(?P<day>yesterday|어제)|(?P<week>last week|지난 ?주|저번 ?주)|last month|지난 ?달|저번 ?달",
    re.IGNORECASE,
)


class Candidate(NamedTuple):
    """What ranking knows of a text. `asks` says that it has a question mark.

    `place` rises by one with each text of its session, and jumps when the day changes.
    """

    position: int
    session: str
    seq: int
    place: int
    length: int
    topic: str
    asks: bool
    day: int


class Corpus(NamedTuple):
    """The texts that are searched: how many, and their terms in all."""

    texts: int
    length: int


class Period(NamedTuple):
    """From `first` through `last`; in any year when `yearly`."""

    first: date
    last: date
    yearly: bool = False

    def covers(self, day: date) -> bool:
        if self.yearly:
            day = day.replace(year=self.first.year)
        # A day early for time zones; a week late, as people tell of things afterwards.
        return (self.first - day).days <= 1 and (day - self.last).days <= 7


def rarities(having: Mapping[str, Sequence[int]], corpus: Corpus) -> dict[str, float]:
    """How much each term says, given the positions of the texts that have it."""
    return {
        term: math.log(1 + (max(corpus.texts - len(found), 0) + 0.5) / (len(found) + 0.5))
        for term, found in having.items()
    }


def shortlist(
    having: Mapping[str, Sequence[int]], rarity: Mapping[str, float], size: int
) -> list[int]:
    """The positions that are worth ranking in full."""
    scores: defaultdict[int, float] = defaultdict(float)
    for term, positions in having.items():
        for position in positions:
            scores[position] += rarity[term]
    return nlargest(size, scores, key=lambda position: (scores[position], position))


def rank(
    candidates: Sequence[Candidate],
    having: Mapping[str, Sequence[int]],
    corpus: Corpus,
    period: Period | None,
) -> list[tuple[float, Candidate]]:
    """`candidates` with their scores, the best first and, of equals, the newest."""
    by_position = {candidate.position: candidate for candidate in candidates}
    by_place = {(candidate.session, candidate.place): candidate for candidate in candidates}
    scores: defaultdict[Candidate, float] = defaultdict(float)
    for term, rarity in rarities(having, corpus).items():
        weights: defaultdict[Candidate, float] = defaultdict(float)
        for candidate in filter(None, map(by_position.get, having[term])):
            relative_length = candidate.length * corpus.texts / corpus.length
            weight = 1 / (1 - _LENGTH_EFFECT + _LENGTH_EFFECT * relative_length)
            for distance, share in (_SHARES_OF_A_QUESTION if candidate.asks else _SHARES).items():
                if near := by_place.get((candidate.session, candidate.place + distance)):
                    weights[near] += weight * share
        for candidate, weight in weights.items():
            scores[candidate] += rarity * weight * (_SATURATION + 1) / (weight + _SATURATION)
    for candidate in scores:
        if candidate.topic in having:
            scores[candidate] *= _TOPIC_BOOST
        if period is not None and period.covers(date.fromordinal(candidate.day)):
            scores[candidate] *= _PERIOD_BOOST
    return sorted(((score, candidate) for candidate, score in scores.items()), reverse=True)


def named_period(question: str, today: date) -> Period | None:
    for pattern in _DATES:
        if named := pattern.search(question):
            return _dated(named["year"], named["month"], named["day"])
    if not (named := _RELATIVE.search(question)):
        return None
    if named["day"]:
        return Period(today - timedelta(1), today - timedelta(1))
    if named["week"]:
        sunday = today - timedelta(today.weekday() + 1)
        return Period(sunday - timedelta(6), sunday)
    last = today - timedelta(today.day)
    return Period(last.replace(day=1), last)


def _dated(year: str | None, month: str, day: str | None) -> Period | None:
    try:
        number = int(month) if month.isdigit() else _MONTHS.index(month[:3].lower()) + 1
        first = date(int(year or 2000), number, int(day or 1))  # 2000 has every day of any year
    except ValueError:
        return None
    return Period(first, first if day else first + timedelta(30), yearly=year is None)
