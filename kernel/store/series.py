"""Numbered names and keys, whose end is found without reading them all."""

from collections.abc import Callable


def first_free(is_taken: Callable[[int], bool]) -> int:
    """The number after the last one of a series that was filled from 1 up."""
    low, high = 0, 1
    while is_taken(high):
        low, high = high, high * 2
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if is_taken(middle) else (low, middle)
    return high
