"""Text, numbers and command lines, as the commands and the pages show them.

`kernel --help` imports this module, so it imports little.
"""

import shlex

from kernel.values import escape


def safe(text: str) -> str:
    """The text with whatever a terminal or a browser would act on written out as an escape."""
    return escape(text.replace("\r\n", "\n"))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def percent(share: float) -> str:
    """Only none reads as 0.0%, and only all as 100.0%."""
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"


def version(value: str | None) -> str:
    return "(none)" if value is None else value


def cost(known: float | None, *, complete: bool, places: int = 4) -> str:
    """`known` dollars, which are only part of the cost unless it is `complete`."""
    if known is None:
        return "unknown"
    amount = "<$0.0001" if 0 < known < 0.0001 else f"${known:,.{places}f}"
    return amount if complete else f"{amount} + unknown"


def command_line(name: str, session: str | None, *words: object, log: str | None) -> str:
    """A `kernel` command to paste into a shell. `words` follow the session, if there is one."""
    rest, options = [*map(str, words)], ["--log", log] if log else []
    line = [*filter(None, [session]), *rest, *options]
    if session and session.startswith("-"):
        # It would be taken for an option, unless it comes after them all and after "--".
        first = next((at for at, word in enumerate(rest) if word.startswith("-")), len(rest))
        line = [*rest[first:], *options, "--", session, *rest[:first]]
    return " ".join(["kernel", name, *map(_quoted, line)])


def _quoted(word: str) -> str:
    if not word.isprintable():
        return "$'" + "".join(f"\\x{byte:02x}" for byte in word.encode(errors="replace")) + "'"
    # shlex would quote Korean, which a shell leaves alone.
    plain = "".join("a" if letter.isalnum() else letter for letter in word)
    return word if shlex.quote(plain) == plain else shlex.quote(word)
