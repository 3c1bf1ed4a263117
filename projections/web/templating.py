"""The templates of the report page and the viewer, and the filters that word their values."""

import json
from contextlib import suppress
from datetime import date, datetime
from importlib.util import find_spec

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from kernel.redaction.masking import mask

from .. import timeline, wording
from ..reports.compare import MOST_VERSIONS, lines
from ..reports.usage import UsageReport, UsageRow

# Not strftime's, which follow the program's locale while the rest of the page does not.
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_KINDS = {
    "tool_error": "Tool error",
    "unanswered_call": "Unanswered call",
    "run_failed": "Run failed",
    "cut_off": "Cut off",
    "loop": "Loop",
    "hung_up": "Client hung up",
    "crashed": "Worker crashed",
    "limit_exceeded": "Limit reached",
}


def environment() -> Environment:
    made = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        finalize=_inert,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.globals.update(is_installed=find_spec, most_versions=MOST_VERSIONS)
    made.filters.update(
        brief=_brief,
        command_line=wording.command_line,
        cost=_cost,
        counted=wording.counted,
        duration=wording.duration,
        kind=_KINDS.__getitem__,
        lines=lines,
        minute=minute,
        model_time=timeline.model_time,
        no_result=timeline.no_result,
        number="{:,}".format,
        percent=lambda share: wording.percent(share).replace(".0%", "%"),
        readable=_readable,
        version=wording.version,
    )
    return made


def _inert(value: object) -> object:
    """Every value on a page passes through here, and is then escaped."""
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return wording.safe(mask(str(value))) if is_text else value


def month(at: date) -> str:
    return f"{_MONTHS[at.month - 1]} {at.year}"


def day(at: date) -> str:
    return f"{at.day} {month(at)}"


def short_day(at: date) -> str:
    return f"{at.day} {_MONTHS[at.month - 1]}"


def minute(at: datetime) -> str:
    return f"{day(at)}, {at:%H:%M}"


def _brief(number: float) -> str:
    """Three figures at most, such as 12.4k."""
    rounded = float(f"{number:.3g}")
    for size, unit in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if rounded >= size:
            return f"{rounded / size:g}{unit}"
    return f"{rounded:g}"


def _cost(used: UsageRow | UsageReport) -> str:
    places = 4 if 0 < (used.known_cost or 0) < 0.1 else 2
    return wording.cost(used.known_cost, complete=used.cost is not None, places=places)


def _readable(text: str) -> str:
    """JSON is laid out if it is long, and Korean that was written as escapes is shown as itself."""
    long = len(text) > 200
    if text.startswith(("[", "{")) and (long or "\\" in text):
        with suppress(ValueError, RecursionError):
            laid_out = json.dumps(json.loads(text), ensure_ascii=False, indent=2 if long else None)
            return timeline.with_line_breaks(laid_out)
    return text
