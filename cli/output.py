"""Printing. Data goes to stdout, all else to stderr, and stored text is only ever text."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from threading import Timer
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from msgspec import to_builtins

from kernel.events import Record
from kernel.progress import Advance
from kernel.redaction import mask, redact_data, redact_record
from kernel.store import dump
from kernel.values import escape_json
from projections.wording import safe

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

T = TypeVar("T")

STATUS_STYLES = {"completed": "green", "failed": "bold red", "unfinished": "yellow"}

_UNWRAPPED = 100_000
_GAP = "  "
_LEAST_CELLS = 12
_SECONDS_BEFORE_A_BAR, _STEPS_OF_A_BAR = 0.3, 500


class Styled(NamedTuple):
    text: str
    style: str = ""


def one_line(text: str) -> str:
    return " ".join(safe(text).split())


def console(stderr: bool = False) -> "Console":
    """Styled and wrapped on a terminal; plain and unwrapped when piped."""
    from rich.console import Console

    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = _UNWRAPPED
    return made


def show(found: T, as_json: bool, *lines: str | Callable[[T], object] | int | None) -> None:
    """Print a command's answer: as JSON, or else as these lines, less any that is empty, 0 or None.

    A function in place of a line is given the answer, and prints for itself.
    """
    if as_json:
        print_json(found)
        return
    for line in filter(None, lines):
        if callable(line):
            line(found)
        else:
            say(str(line))


def print_json(value: object, *, secrets: bool = False) -> None:
    """One line of JSON, with its `secrets` masked unless they are wanted."""
    if not secrets:
        value = (
            redact_record(value) if isinstance(value, Record) else redact_data(to_builtins(value))
        )
    print(escape_json(dump(value).decode().lstrip()), flush=True)


def say(text: "str | Text" = "", style: str = "") -> None:
    console().print(safe(text) if isinstance(text, str) else text, style=style, soft_wrap=True)


def tell(text: str) -> None:
    """Tell the person something that is no part of the answer."""
    print(text, file=sys.stderr, flush=True)


def warn(text: str) -> None:
    tell(f"warning: {one_line(mask(text))}")


def table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[str] = ()
) -> None:
    """`print_columns`, given row by row. Numbers stay as typed, with no separators."""
    cells = [[c if isinstance(c, Styled) else str(c) for c in row] for row in rows]
    print_columns({name: [row[i] for row in cells] for i, name in enumerate(headers)}, right)


def print_columns(
    columns: Mapping[str, Sequence[object]], right: Collection[str] = (), cut: int | None = None
) -> None:
    """Print the columns that hold anything but None. Numbers, and those in `right`, align right.

    With `cut`, the last column is cut to that many cells, or to what the terminal has left.
    The layout is ours because Rich would take minutes over 100,000 rows.
    """
    from rich.cells import cell_len, set_cell_size
    from rich.style import Style

    screen = console()
    takes_escapes = screen.color_system and not (screen.no_color or screen.legacy_windows)
    shown = [name for name, values in columns.items() if any(v is not None for v in values)]
    laid_out, room = [], screen.width
    for name in shown:
        cells = [Styled(name, "bold"), *map(_cell, columns[name])]
        width = max(cell_len(cell.text) for cell in cells)
        if cut and name == shown[-1]:
            width = min(width, cut, max(room, _LEAST_CELLS))
        room -= width + len(_GAP)
        is_right = name in right or any(type(value) is int for value in columns[name])
        texts = []
        for text, style in cells:
            if (spare := width - cell_len(text)) < 0:
                text = set_cell_size(text, width - 1).rstrip() + "…"
            if style and takes_escapes:
                text = Style.parse(style).render(text)
            texts.append(" " * spare + text if is_right else text + " " * spare)
        laid_out.append(texts)
    print("\n".join(_GAP.join(row).rstrip() for row in zip(*laid_out, strict=True)))


def _cell(value: object) -> Styled:
    if isinstance(value, Styled):
        return value
    if value is None:
        return Styled("")
    return Styled(f"{value:,}" if type(value) is int else one_line(str(value)))


@contextmanager
def progress_bar(description: str) -> Iterator[Advance]:
    """A bar on stderr, which appears only if the work takes long and goes when it is done."""
    from rich.progress import Progress

    def advance(done: int, total: int) -> None:
        # This may be called for every event, and an update costs more than reading one.
        if abs(done - task.completed) >= total / _STEPS_OF_A_BAR:
            bar.update(task.id, completed=done, total=total)

    bar = Progress(console=console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task(description, total=None)
    (task,), delay = bar.tasks, Timer(_SECONDS_BEFORE_A_BAR, bar.start)
    delay.start()
    try:
        yield advance
    finally:
        delay.cancel()
        delay.join()
        if bar.live.is_started:
            bar.stop()
