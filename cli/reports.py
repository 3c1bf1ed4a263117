"""`kernel sessions`, `runs`, `failures`, `usage` and `report`."""

import re
from collections.abc import Callable
from typing import Annotated, Literal

import typer

import kernel
import projections
from kernel.log import journal_of
from projections.reports.filters import Filters, Kind
from projections.wording import counted

from .options import (
    EverySessionArgument,
    JsonOption,
    LogOption,
    StatusOption,
    filtered,
    find_source,
    reading,
)
from .output import one_line, print_json, say
from .report_text import show_failures, show_runs, show_sessions, show_usage
from .spreadsheet import print_csv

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
    from projections.reports.token_usage import MEASURES, dearest_first, keys_of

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
    from projections.reports import page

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
