"""Numbers as the commands and the report page word them.

`kernel --help` imports this module, so it imports nothing.
"""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def brief_percent(share: float) -> str:
    """Without a zero after the point, so only the whole reads as 100%."""
    return ">99.9%" if 0.999 < share < 1 else percent(share).replace(".0%", "%")


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"


def brief_duration(seconds: float) -> str:
    """In whole milliseconds at the finest, and in minutes at the coarsest."""
    if seconds < 0.9995:
        return "<1 ms" if seconds < 0.001 else f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"


def cost(known: float, *, complete: bool, places: int = 4) -> str:
    """`known` dollars, which are only part of the cost unless it is `complete`."""
    amount = "<$0.0001" if 0 < known < 0.0001 else f"${known:,.{places}f}"
    return amount if complete else f"{amount} + unknown"
