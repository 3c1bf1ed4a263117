"""Printing. Data goes to stdout, all else to stderr, and stored text is only ever text."""

import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from kernel.codec import dump

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

# Controls, line separators, direction overrides and lone surrogates.
_ACTIVE = re.compile(
    "[\0-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
_UNWRAPPED = 100_000


def safe(text: str) -> str:
    """The text with whatever a terminal would act on written out as an escape."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return " ".join(safe(text).split())


def console(stderr: bool = False) -> "Console":
    """Styled and wrapped on a terminal; plain and unwrapped when piped."""
    from rich.console import Console

    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = _UNWRAPPED
    return made


def print_json(value: object) -> None:
    """One line of JSON."""
    text = _ACTIVE.sub(lambda found: f"\\u{ord(found[0]):04x}", dump(value).decode().lstrip())
    print(text, flush=True)


def say(text: "str | Text" = "", style: str = "") -> None:
    console().print(safe(text) if isinstance(text, str) else text, style=style, soft_wrap=True)


def warn(text: str) -> None:
    print(f"warning: {one_line(text)}", file=sys.stderr)


def table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[str] = ()
) -> None:
    """Aligned columns. Those named in `right` align right; a cell may be a styled `Text`."""
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        grid.add_column(header, justify="right" if header in right else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(c if isinstance(c, Text) else Text(one_line(str(c))) for c in row))
    screen = console()
    with screen.capture() as drawn:
        screen.print(grid)
    print("\n".join(line.rstrip() for line in drawn.get().splitlines()))


@contextmanager
def progress(description: str) -> Iterator[Callable[[int, int | None], None]]:
    """Gives a function of (done, total) that moves a bar, which only a terminal shows."""
    from rich.progress import Progress

    screen = console(stderr=True)
    with Progress(console=screen, transient=True, disable=not screen.is_terminal) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
