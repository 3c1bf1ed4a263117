"""Text as search terms, the same on every backend.

Spaced scripts give stemmed words. Korean, Chinese, Japanese and Thai give pairs of characters,
which find a word inside a compound or before a particle without a dictionary.
"""

import re
import unicodedata
from collections.abc import Collection, Iterator
from functools import lru_cache

import snowballstemmer

from .vocabulary import BASE_FORMS, KOREAN_ENDINGS, KOREAN_STOP_WORDS, STOP_WORDS

_LONGEST_TERM = 64
# Normalising sorts combining marks, in quadratic time when a word is nothing else.
_LONGEST_WORD = 256
_MOST_QUERY_TERMS = 64

_HANGUL = "가-힣\u1100-\u11ff\u3131-\u318e"
_UNSPACED = "\u0e01-\u0e4e\u3041-\u309a\u30a1-\u30fa\u30fc\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f"
# `\w` leaves out combining marks, which would cut accented and Indic words in pieces.
_MARKS = "\u0300-\u036f\u064b-\u065f\u0900-\u0963\u0981-\u0df3"
_LETTERS = rf"(?:[^\W_{_HANGUL}{_UNSPACED}]++|[{_MARKS}])++"
_WORD = re.compile(
    rf"\d{{1,3}}(?:,\d{{3}}){{1,6}}(?!\d)|{_LETTERS}(?:['’](?:s|t|m|d|re|ve|ll)\b)?"
    rf"|[{_HANGUL}]{{1,{_LONGEST_WORD}}}|[{_UNSPACED}]{{1,{_LONGEST_WORD}}}"
)
_IS_HANGUL = re.compile(f"[{_HANGUL}]").match
_IS_UNSPACED = re.compile(f"[{_UNSPACED}]").match
_NUMBER_INSIDE = re.compile(r"\d{3,}")
# Folding can bring in ASCII marks and spaces, as ⑴ gives (1), and an index would split at them.
_NOT_OF_A_TERM = re.compile(r"'(?:s|m|d|re|ve|ll)$|[^a-z0-9\x80-\U0010ffff]")
_ACCENT = re.compile("[\u0300-\u036f]")


def text_terms(text: str) -> list[str]:
    """The terms under which a text is found, in order."""
    return [term for word in _WORD.findall(text) for term in _terms(word)]


def topic_term(text: str) -> str:
    """What a text says first that it is about: its label ("Kim: ...") or else its first word."""
    opening = text[:_LONGEST_TERM]
    label, colon, _ = opening.partition(": ")
    words = _WORD.findall(label)[-1:] if colon else _WORD.findall(opening)[:1]
    return next((term for word in words for term in _terms(word)), "")


def query_terms(query: str, *, stop_words: bool = False) -> list[str]:
    """The distinct terms that a query looks for; those that say little only with `stop_words`."""
    terms: dict[str, None] = {}
    for word in filter(None, map(_folded, _WORD.findall(query))):
        if _IS_HANGUL(word):
            stem = _without_ending(word)
            if stop_words or KOREAN_STOP_WORDS.isdisjoint((word, stem)):
                # What looks like a particle may be half of the word, as in 회의.
                terms.update(dict.fromkeys(_pairs(stem) or [stem, *_pairs(word[:2])]))
        elif _IS_UNSPACED(word):
            terms.update(dict.fromkeys(_pairs(word) or [word]))
        elif stop_words or word not in STOP_WORDS:
            terms[_stem(word)] = None
    # A pasted document asks its question at the start or at the end.
    half, listed = _MOST_QUERY_TERMS // 2, list(terms)
    return listed[:half] + listed[half:][-half:]


def matches(text: str, terms: Collection[str]) -> Iterator[tuple[int, int, str]]:
    """The start and end of each word of `text` that has one of `terms`, with that term."""
    for word in _WORD.finditer(text):
        for term in _terms(word[0]):
            if term in terms:
                within = word[0].find(term) if _IS_UNSPACED(term) else -1
                start = word.start() + max(within, 0)
                yield start, word.end() if within < 0 else start + len(term), term


def _terms(word: str) -> tuple[str, ...]:
    return _cached_terms(word) if len(word) <= _LONGEST_TERM else _word_terms(word)


def _word_terms(word: str) -> tuple[str, ...]:
    if not (word := _folded(word)):
        return ()
    if _IS_HANGUL(word):
        stem = _without_ending(word)
        return (*_pairs(word), stem) if len(stem) == 1 else _pairs(word)
    if _IS_UNSPACED(word):
        return (*_pairs(word), *word)
    numbers = () if word.isdigit() else _NUMBER_INSIDE.findall(word[:_LONGEST_TERM])
    return (_stem(word), *numbers)


_cached_terms = lru_cache(maxsize=100_000)(_word_terms)


def _folded(word: str) -> str:
    if not word.isascii():
        word = _ACCENT.sub("", unicodedata.normalize("NFKD", word[:_LONGEST_WORD]).casefold())
        word = unicodedata.normalize("NFC", word).replace("’", "'")
    return _NOT_OF_A_TERM.sub("", word.lower())


def _stem(word: str) -> str:
    word = word[:_LONGEST_TERM]
    if not (word.isascii() and word.isalpha()):
        return word
    # A stemmer holds state, so threads cannot share one.
    return str(snowballstemmer.stemmer("english").stemWord(BASE_FORMS.get(word, word)))


def _pairs(word: str) -> tuple[str, ...]:
    return tuple(word[index : index + 2] for index in range(len(word) - 1))


def _without_ending(word: str) -> str:
    for length in range(min(len(word) - 1, 6), 0, -1):
        if word[-length:] in KOREAN_ENDINGS:
            return word[:-length]
    return word
