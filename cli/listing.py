"""A table of one line a row, which may have 100,000 rows: Rich would take minutes to lay it out."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from .output import console, one_line

_GAP = "  "
_LEAST_CELLS = 12


class Styled(NamedTuple):
    text: str
    style: str = ""


def print_columns(
    columns: Mapping[str, Sequence[object]], right: Collection[str] = (), cut: int | None = None
) -> None:
    """Print the columns that hold anything but None. Numbers, and those in `right`, align right.

    With `cut`, the last column is cut to that many cells, or to what the terminal has left.
    """
    from rich.cells import cell_len, set_cell_size
    from rich.style import Style

    screen = console()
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
            if style and screen.color_system and not screen.no_color:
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
