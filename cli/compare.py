"""`kernel compare` and `kernel score`."""

from typing import TYPE_CHECKING, Annotated

import typer

import kernel
import projections
from projections.reports.filters import Filters, check_by, score_value
from projections.wording import percent

from .options import (
    EverySessionArgument,
    JsonOption,
    LogOption,
    SessionArgument,
    checked_by,
    filtered,
    find_session,
    find_source,
    reading,
    writing,
)
from .output import Styled, one_line, print_columns, print_json, say

if TYPE_CHECKING:
    from projections import Comparison

app = typer.Typer()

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
    from projections.reports.scope import ReportScope
    from projections.reports.versions import ways_to_compare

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
    from projections.reports.comparison_words import lines, name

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
    from projections.reports.comparison_words import name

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
