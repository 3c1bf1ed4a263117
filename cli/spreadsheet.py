"""CSV in which no stored text can act as a formula."""

import csv
import sys
from collections.abc import Iterable, Sequence
from datetime import date

from .output import one_line

_FORMULA = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def print_csv(fields: Sequence[str], rows: Iterable[object]) -> None:
    """A header, then these attributes of each row."""
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(fields)
    writer.writerows([_cell(getattr(row, field)) for field in fields] for row in rows)


def _cell(value: object) -> object:
    match value:
        case bool():
            return str(value).lower()
        case date():
            return value.isoformat()
        case dict():
            return _cell(" ".join(f"{name}={item}" for name, item in value.items()))
        case list():
            return _cell(" ".join(item.origin or f"{item.session}:{item.seq}" for item in value))
        case str():
            # Where the separator is a semicolon, a spreadsheet begins a new cell after one.
            parts = one_line(value).split(";")
            return ";".join("'" * part.lstrip(' "').startswith(_FORMULA) + part for part in parts)
    return value
