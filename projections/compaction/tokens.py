"""Count tokens without a tokenizer."""

import string
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

from kernel import first_release

Count: TypeAlias = Callable[[str], int]

# Hundredths of a token for each byte of UTF-8; a longer character is charged at its first byte.
# Fitted to o200k, then raised by a quarter so that Claude's tokenizer is covered too. Newer
# Claude models need still more for code and lists, which line breaks and brackets give away.
_WEIGHTS_BY_KIND: list[tuple[bytes | range, int]] = [
    (range(0x80), 100),
    (string.ascii_letters.encode(), 31),
    (string.digits.encode(), 122),
    (string.punctuation.encode(), 53),
    (b" ", 10),
    (b"\r\t", 40),
    (b"`()[]<>#+", 140),
    (b"\n", 150),
    (range(0xC0, 0xF0), 120),  # Hangul costs 1.17 in cl100k.
    (range(0xF0, 0x100), 250),  # Emoji.
]


def _table(kinds: list[tuple[bytes | range, int]]) -> bytes:
    weights = {byte: weight for kind, weight in kinds for byte in kind}
    return bytes(weights.get(byte, 0) for byte in range(256))


_WEIGHTS, _FIRST_WEIGHTS = _table(_WEIGHTS_BY_KIND), _table(first_release.WEIGHTS)
_in_use = ContextVar("kernel_weights", default=_WEIGHTS)


@contextmanager
def weights_of(version: int) -> Iterator[None]:
    """Weigh text as for a receipt of this version, whose lengths are in those weights."""
    token = _in_use.set(_FIRST_WEIGHTS if version == first_release.VERSION else _WEIGHTS)
    try:
        yield
    finally:
        _in_use.reset(token)


def weight(text: str) -> float:
    """The estimate before rounding, which adds up over the parts of a text."""
    return sum(text.encode("utf-8", "surrogatepass").translate(_in_use.get())) / 100


def estimate(text: str) -> int:
    """The tokens of `text`, by kind of character. It errs on the high side."""
    return int(weight(text) + 0.995)


def start_of(text: str, tokens: float) -> str:
    """The longest start of `text` that is estimated at no more than `tokens`."""
    low, high = 0, min(len(text), int(tokens * 10))
    while low < high:
        middle = (low + high + 1) // 2
        if weight(text[:middle]) <= tokens:
            low = middle
        else:
            high = middle - 1
    return text[:low]


def end_of(text: str, tokens: float) -> str:
    """The longest end of `text` that is estimated at no more than `tokens`."""
    return start_of(text[::-1], tokens)[::-1]
