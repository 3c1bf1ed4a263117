"""`kernel sessions`, `runs`, `failures`, `usage` and `report`.

`kernel compare` and `kernel score`.

CSV in which no stored text can act as a formula.
"""

import csv
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import date
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import kernel
import projections
from kernel.log import journal_of
from projections.reports.filters import Filters, Kind, check_by, score_value
from projections.wording import counted, percent

from .options import (
    EverySessionArgument,
    JsonOption,
    LogOption,
    SessionArgument,
    StatusOption,
    checked_by,
    filtered,
    find_session,
    find_source,
    reading,
    writing,
)
from .output import Styled, one_line, print_columns, print_json, say
from .report_text import show_failures, show_runs, show_sessions, show_usage

if TYPE_CHECKING:
    from projections import Comparison

app = typer.Typer()

_Csv = Annotated[bool, typer.Option("--csv", help="Print CSV, a row for each line of the report.")]
_LATEST_RUNS = 20


@app.command()
@filtered
def sessions(
    unfinished: Annotated[
        bool,
        typer.Option(
            "--unfinished",
            help="Only those with work to resume: an unfinished run, or a call with no result.",
        ),
    ] = False,
    limit: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Only the latest N.")
    ] = None,
    *,
    filters: Filters,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """List sessions, the most recently active first."""
    with reading(target) as log:
        found = projections.sessions(log, **filters, unfinished=unfinished, limit=limit)
    if as_json:
        print_json(found)
    else:
        show_sessions(found)


@app.command()
@filtered
def runs(
    session: EverySessionArgument = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help=f"List the latest N. By default {_LATEST_RUNS}; all with --csv.",
        ),
    ] = None,
    status: StatusOption = None,
    *,
    filters: Filters,
    target: LogOption = None,
    as_json: JsonOption = False,
    as_csv: _Csv = False,
) -> None:
    """Count runs by outcome, and list the latest."""
    _one_format(as_json, as_csv)
    if limit is None and not as_csv:
        limit = _LATEST_RUNS
    with reading(target) as log:
        found = projections.runs(find_source(log, session), **filters, status=status, limit=limit)
    if as_json:
        print_json(found)
    elif as_csv:
        print_csv(projections.RunInfo.__struct_fields__, found)
    else:
        show_runs(found)


@app.command()
@filtered
def failures(
    session: EverySessionArgument = None,
    tool: Annotated[str | None, typer.Option(metavar="NAME", help="Only this tool's.")] = None,
    kind: Annotated[Kind | None, typer.Option(help="Only those of this kind.")] = None,
    unbacked: Annotated[
        bool,
        typer.Option(
            "--unbacked", help="Also list replies that state a figure which nothing supports."
        ),
    ] = False,
    error_pattern: Annotated[
        str | None,
        typer.Option(
            metavar="REGEX", help="Also count a tool result as an error if its text has this."
        ),
    ] = None,
    *,
    filters: Filters,
    target: LogOption = None,
    as_json: JsonOption = False,
    as_csv: _Csv = False,
) -> None:
    """Show what fails, how often, since when and where."""
    _one_format(as_json, as_csv)
    rule = None if error_pattern is None else _error_rule(error_pattern)
    with reading(target) as log:
        source = find_source(log, session)
        found = projections.failures(
            source, **filters, tool=tool, kind=kind, unbacked=unbacked, is_error=rule
        )
        name = journal_of(log).store.name
    if as_json:
        print_json(found)
    elif as_csv:
        print_csv(projections.FailureGroup.__struct_fields__, found)
    else:
        show_failures(found, name if target else None, tool)


@app.command()
@filtered
def usage(
    session: EverySessionArgument = None,
    by: Annotated[
        str,
        typer.Option(
            metavar="WHAT", help="One row for each run, session, day, model, user or tag:NAME."
        ),
    ] = "model",
    sort: Annotated[Literal["cost"] | None, typer.Option(help="The dearest first.")] = None,
    prices: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Your own prices, as JSON. Default: $KERNEL_PRICES."),
    ] = None,
    *,
    filters: Filters,
    target: LogOption = None,
    as_json: JsonOption = False,
    as_csv: _Csv = False,
) -> None:
    """Show tokens, tool calls and cost."""
    from projections.reports.usage import MEASURES, dearest_first, keys_of

    _one_format(as_json, as_csv)
    try:
        keys = keys_of(by)
    except kernel.InvalidInput as error:
        raise typer.BadParameter(str(error).removeprefix("by "), param_hint="--by") from None
    with reading(target) as log:
        found = projections.usage(find_source(log, session), by=by, prices=prices, **filters)
    if sort:
        found.rows[:] = dearest_first(found.rows)
    if as_json:
        print_json(found)
    elif as_csv:
        print_csv((*keys, *MEASURES), found)
    else:
        show_usage(found, keys)


@app.command()
@filtered
def report(
    session: EverySessionArgument = None,
    out: Annotated[
        str, typer.Option(metavar="FILE", help="Where to write the page, or - for stdout.")
    ] = "report.html",
    content: Annotated[
        bool, typer.Option("--content", help="Quote the conversation around each failure.")
    ] = False,
    *,
    filters: Filters,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write runs, failures, tools and tokens as one HTML page. It needs no other file."""
    from projections.web import report as page

    if out == "-" and as_json:
        raise typer.BadParameter("stdout cannot take both the page and --json.", param_hint="--out")
    with reading(target) as log:
        source = find_source(log, session)
        if out == "-":
            print(page.report(source, content=content, **filters))
            return
        done = page.write_page(source, out, content, **filters)
    if as_json:
        print_json(done)
    else:
        found = f"{counted(done.runs, 'run')}, {counted(done.failures, 'failure')}"
        say(f"Wrote {one_line(done.out)}: {found}.")


def _one_format(as_json: bool, as_csv: bool) -> None:
    if as_json and as_csv:
        raise typer.BadParameter("choose it or --json, not both.", param_hint="--csv")


def _error_rule(text: str) -> Callable[[kernel.ToolResult], object]:
    try:
        pattern = re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise typer.BadParameter(f"{error}.", param_hint="--error-pattern") from None
    return lambda result: result.failed or pattern.search(result.text)


# What fits a terminal. With more versions than this, each gets a line instead of a column.
_COLUMNS = 4
_VERDICT_STYLES = {"worse": "bold red", "better": "green"}


@app.command()
@filtered
def compare(
    session: EverySessionArgument = None,
    by: Annotated[
        str,
        typer.Option(
            metavar="tag:NAME|model|day",
            callback=checked_by(check_by),
            help="What tells the versions apart.",
        ),
    ] = "model",
    *,
    filters: Filters,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Set versions of the agent side by side. It marks what differs by more than chance."""
    from projections.reports.compare import ways_to_compare
    from projections.reports.scope import ReportScope

    with reading(target) as log:
        source = find_source(log, session)
        found = projections.compare(source, by=by, **filters)
        choices = ways_to_compare(ReportScope.of(source, **filters)) if len(found.rows) == 1 else []
    if as_json:
        print_json(found)
    elif not found.rows:
        say("No runs.")
    else:
        _show_versions(found, choices)
        _show_differences(found)


# A negative score would otherwise be taken for an option.
@app.command(context_settings={"ignore_unknown_options": True})
def score(
    session: SessionArgument,
    name: Annotated[str, typer.Argument(help="What is rated, such as thumbs. Or NAME=VALUE.")],
    value: Annotated[str | None, typer.Argument(help="A number or a word.")] = None,
    run: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The run. By default, the current one.")
    ] = None,
    comment: Annotated[str | None, typer.Option(metavar="TEXT", help="The reason for it.")] = None,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rate a run. The latest score of a name holds."""
    if value is None:
        name, _, value = name.partition("=")
    if mistyped := [word for word in (name, value) if word.startswith("--")]:
        raise typer.BadParameter(f"there is no option {mistyped[0]}.")
    if not (name and value):
        raise typer.BadParameter("give a name and a value, such as: thumbs -1.")
    with writing(target) as log:
        record = find_session(log, session).score(
            name, score_value(value), run=run, comment=comment
        )
    if as_json:
        print_json(record)
    elif isinstance(given := record.event, kernel.Score):
        say(one_line(f"Scored run {given.run} of {record.session}: {given.name}={given.value}."))


def _show_versions(found: "Comparison", choices: list[str]) -> None:
    from projections.reports.compare import lines, name

    names = [one_line(name(row.value)) for row in found]
    table = {
        one_line(label): [
            Styled(f"{verdict} {one_line(text)} *", _VERDICT_STYLES.get(verdict, "bold yellow"))
            if verdict
            else Styled(f"{one_line(text)}  ")
            for text, verdict in cells
        ]
        for label, cells in lines(found)
    }
    first, headers, figures = names, list(table), list(table.values())
    if len(set(names)) == len(names) <= _COLUMNS:
        first, headers, figures = headers, names, [*map(list, zip(*figures, strict=True))]
    # The headers leave room for the mark, as the figures do.
    columns = [(f"{header}  ", cells) for header, cells in zip(headers, figures, strict=True)]
    for start in range(0, len(columns), _COLUMNS):
        some = dict(columns[start : start + _COLUMNS])
        print_columns({one_line(found.by): first, **some}, right=some)
        say()
    if any(row.differs for row in found):
        say("* differs from the version before by more than chance. The rest may be noise.", "dim")
    elif len(names) == 1:
        why = "have no" if found.rows[0].value is None else "do not differ by"
        others = ", ".join(by for by in choices if by != found.by)
        say(one_line(f"These runs {why} {found.by}. Choose another --by: {others}."))
    else:
        say("None of these differs by more than chance explains, with this many runs.")


def _show_differences(found: "Comparison") -> None:
    from projections.reports.compare import name

    if not (listed := found.differences):
        return
    say()
    print_columns(
        {
            "versions": [f"{name(d.before)} → {name(d.value)}" for d in listed],
            "share of runs": [f"{percent(d.rate_before)} → {percent(d.rate)}" for d in listed],
            "verdict": [
                Styled("may be noise", "dim")
                if not d.supported
                else Styled(
                    word := "worse" if d.rate > d.rate_before else "better", _VERDICT_STYLES[word]
                )
                for d in listed
            ],
            "kind": [d.kind for d in listed],
            "tool": [d.tool for d in listed],
            "failure": [d.pattern for d in listed],
        },
        right=["share of runs"],
    )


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
