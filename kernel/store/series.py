"""Numbered names and keys, whose end is found without reading them all."""

from collections.abc import Callable


def first_free(is_taken: Callable[[int], bool], known: int = 0) -> int:
    """The number after the last one of a series that was filled from 1 up, at least to `known`."""
    low, high = known, known + 1
    while is_taken(high):
        low, high = high, high * 2 - known
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if is_taken(middle) else (low, middle)
    return high
