"""`kernel sessions`, `runs`, `failures`, `usage`, `compare`, `report` and `score`."""

import re
from collections.abc import Callable
from typing import Annotated, Literal, cast

import typer

import kernel
import projections
from projections.reports.filters import Filters, Kind, check_by, score_value
from projections.wording import counted

from . import report_text as text
from .options import (
    EverySessionArgument,
    JsonOption,
    LogOption,
    SessionArgument,
    StatusOption,
    argument,
    checked_by,
    filtered,
    find_session,
    find_source,
    flag,
    log_name,
    option,
    reading,
    writing,
)
from .output import one_line, show

app = typer.Typer()

_Csv = Annotated[bool, flag("--csv", "Print CSV, a row for each line of the report.")]
_LATEST_RUNS = 20


@app.command()
@filtered
def sessions(
    unfinished: Annotated[
        bool,
        flag(
            "--unfinished",
            "Only those with work to resume: an unfinished run, or a call with no result.",
        ),
    ] = False,
    limit: Annotated[int | None, option("N", "Only the latest N.", min=0)] = None,
    *,
    filters: Filters,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """List sessions, the most recently active first."""
    with reading(target) as log:
        found = projections.sessions(log, **filters, unfinished=unfinished, limit=limit)
    show(found, as_json, text.show_sessions)


@app.command()
@filtered
def runs(
    session: EverySessionArgument = None,
    limit: Annotated[
        int | None,
        option("N", f"List the latest N. By default {_LATEST_RUNS}; all with --csv.", min=0),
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
    if as_csv:
        text.print_csv(projections.RunInfo.__struct_fields__, found)
    else:
        show(found, as_json, text.show_runs)


@app.command()
@filtered
def failures(
    session: EverySessionArgument = None,
    tool: Annotated[str | None, option("NAME", "Only this tool's.")] = None,
    kind: Annotated[Kind | None, typer.Option(help="Only those of this kind.")] = None,
    unbacked: Annotated[
        bool, flag("--unbacked", "Also list replies that state a figure which nothing supports.")
    ] = False,
    error_pattern: Annotated[
        str | None, option("REGEX", "Also count a tool result as an error if its text has this.")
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
        source, name = find_source(log, session), log_name(log, target)
        found = projections.failures(
            source, **filters, tool=tool, kind=kind, unbacked=unbacked, is_error=rule
        )
    if as_csv:
        text.print_csv(projections.FailureGroup.__struct_fields__, found)
    else:
        show(found, as_json, lambda _: text.show_failures(found, name, tool))


def _error_rule(regex: str) -> Callable[[kernel.ToolResult], object]:
    try:
        pattern = re.compile(regex)
    except (re.error, OverflowError, RecursionError) as error:
        raise typer.BadParameter(f"{error}.", param_hint="--error-pattern") from None
    return lambda result: result.failed or pattern.search(result.text)


@app.command()
@filtered
def usage(
    session: EverySessionArgument = None,
    by: Annotated[
        str, option("WHAT", "One row for each run, session, day, model, user or tag:NAME.")
    ] = "model",
    sort: Annotated[Literal["cost"] | None, typer.Option(help="The dearest first.")] = None,
    prices: Annotated[
        str | None, option("FILE", "Your own prices, as JSON. Default: $KERNEL_PRICES.")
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
    if as_csv:
        text.print_csv((*keys, *MEASURES), found)
    else:
        show(found, as_json, lambda _: text.show_usage(found, keys))


def _one_format(as_json: bool, as_csv: bool) -> None:
    if as_json and as_csv:
        raise typer.BadParameter("choose it or --json, not both.", param_hint="--csv")


@app.command()
@filtered
def compare(
    session: EverySessionArgument = None,
    by: Annotated[
        str,
        option(
            "tag:NAME|model|day", "What tells the versions apart.", callback=checked_by(check_by)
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
    show(found, as_json, lambda _: text.show_comparison(found, choices))


@app.command()
@filtered
def report(
    session: EverySessionArgument = None,
    out: Annotated[
        str, option("FILE", "Where to write the page, or - for stdout.")
    ] = "report.html",
    content: Annotated[
        bool, flag("--content", "Quote the conversation around each failure.")
    ] = False,
    *,
    filters: Filters,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write runs, failures, tools and tokens as one HTML page. It needs no other file."""
    from projections.web.report import write_page

    if out == "-" and as_json:
        raise typer.BadParameter("stdout cannot take both the page and --json.", param_hint="--out")
    with reading(target) as log:
        source = find_source(log, session)
        if out == "-":
            print(projections.report(source, content=content, **filters))
            return
        done = write_page(source, out, content, **filters)
    found = f"{counted(done.runs, 'run')}, {counted(done.failures, 'failure')}"
    show(done, as_json, f"Wrote {one_line(done.out)}: {found}.")


# A negative score would otherwise be taken for an option.
@app.command(context_settings={"ignore_unknown_options": True})
def score(
    session: SessionArgument,
    name: Annotated[str, argument("What is rated, such as thumbs. Or NAME=VALUE.")],
    value: Annotated[str | None, argument("A number or a word.")] = None,
    run: Annotated[int | None, option("N", "The run. By default, the current one.", min=1)] = None,
    comment: Annotated[str | None, option("TEXT", "The reason for it.")] = None,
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
        chat = find_session(log, session)
        record = chat.score(name, score_value(value), run=run, comment=comment)
    given = cast(kernel.Score, record.event)
    said = f"Scored run {given.run} of {record.session}: {given.name}={given.value}."
    show(record, as_json, one_line(said))
