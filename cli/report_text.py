"""The reports as a person reads them in a terminal, and as CSV."""

from __future__ import annotations

import csv
import sys
from collections.abc import Iterable, Sequence
from datetime import date, datetime
from importlib.util import find_spec
from math import ceil
from typing import TYPE_CHECKING

from kernel.errors import missing_extra
from projections.wording import command_line, cost, counted, duration, percent, version

from .output import STATUS_STYLES, Styled, one_line, print_columns, say

if TYPE_CHECKING:
    from rich.text import Text

    from projections import Comparison, FailureGroup, Failures, Runs, SessionInfo, UsageReport
    from projections.reports.usage import UsageRow

_TREND_STYLES = {"up": "bold yellow", "down": "green"}
_VERDICT_STYLES = {"worse": "bold red", "better": "green"}
_TEXT_CELLS = 60
_COMMANDS = 3
_BAR_CELLS = 10
# What fits a terminal. With more versions than this, each gets a line instead of a column.
_COLUMNS = 4
_FORMULA = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def show_sessions(found: list[SessionInfo]) -> None:
    if not found:
        say("No sessions.")
        return
    print_columns(
        {
            "session": [row.session for row in found],
            "user": [row.user for row in found],
            "status": [_status(row.status) if row.status else "no runs" for row in found],
            "runs": [row.runs for row in found],
            "events": [row.events for row in found],
            "open calls": [row.open_calls or None for row in found],
            f"last active ({found[0].updated.tzinfo})": [_minute(row.updated) for row in found],
            "fork of": [row.parent for row in found],
        }
    )


def show_runs(found: Runs) -> None:
    line = _text(counted(found.total, "run"), "bold")
    for number, (status, style) in enumerate(STATUS_STYLES.items()):
        count = getattr(found, status)
        line.append(", " if number else ": ").append(f"{count:,} {status}", style if count else "")
        if status == "failed" and found.hung_up:
            line.append(f" (in {found.hung_up:,} the client hung up)")
    say(line.append(f". {counted(found.tool_calls, 'tool call')}."))
    if not (latest := found.latest):
        return
    say()
    print_columns(
        {
            f"began ({latest[0].at.tzinfo})": [_minute(run.at) for run in latest],
            "session": [run.session for run in latest],
            "run": [run.run for run in latest],
            "status": [
                _status("hung up" if run.hung_up else run.status, run.undone) for run in latest
            ],
            "took": [_took(run.duration) for run in latest],
            "model": [_took(run.model_time) for run in latest],
            "tools": [_took(run.tool_time) for run in latest],
            "calls": [run.tool_calls or None for run in latest],
            "errors": [run.tool_errors or None for run in latest],
            "scores": [" ".join(f"{k}={v}" for k, v in r.scores.items()) or None for r in latest],
            "user turn": [run.text for run in latest],
        },
        right=["took", "model", "tools"],
        cut=_TEXT_CELLS,
    )
    if len(latest) < found.total:
        say(f"… and {found.total - len(latest):,} earlier. --limit N lists more.", "dim")


def show_failures(found: Failures, log: str | None, only: str | None) -> None:
    """`log` is what the examples must name with --log, and `only` the tool that was chosen."""
    calls = sum(tool.calls for tool in found.tools)
    if only is not None and not (found.total or calls):
        say(f'No tool named "{one_line(only)}" was called here.')
        return
    if not found.total:
        say(f"No failures, in {counted(calls, 'tool call')}." if calls else "No failures.", "green")
        return
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in found.by_kind.items() if count)
    say(_text(counted(found.total, "failure"), "bold").append(f": {kinds}."))
    width = len(f"{max(group.count for group in found):,}")
    for group in found.groups:
        say()
        _show_group(group, width, log)
    if failing := [tool for tool in found.tools if tool.errors]:
        say()
        print_columns(
            {
                "tool": [tool.tool for tool in failing],
                "calls": [tool.calls for tool in failing],
                "errors": [tool.errors for tool in failing],
                "error rate": [percent(tool.error_rate) for tool in failing],
            },
            right=["error rate"],
        )
        if others := len(found.tools) - len(failing):
            say(f"{counted(others, 'other tool')} had no errors.", "dim")


def _show_group(group: FailureGroup, width: int, log: str | None) -> None:
    margin = " " * (width + 3)
    style = "dim" if group.kind == "hung_up" else "red"
    title = _text(f"{group.count:>{width},}×", f"bold {style}").append("  ")
    if group.tool:
        title.append(one_line(group.tool), "bold").append("  ")
    title.append(group.kind, style)
    say(title.append("  NEW", "bold yellow") if group.new else title)
    latest = group.examples[0]
    say(margin + one_line(group.pattern))
    if latest.message != group.pattern:
        say(f"{margin}latest: {one_line(latest.message)}", "dim")
    first, last = _minute(group.first_seen), _minute(group.last_seen)
    seen = f"seen {last}" if first == last else f"first seen {first}, last {last}"
    facts = [f"{seen} {group.last_seen.tzinfo}", counted(group.sessions, "session")]
    if group.kind != "unbacked_number" and any(example.run for example in group.examples):
        facts.append(f"{group.recovered:,} of {group.count:,} recovered")
    say(margin + " · ".join(facts), "dim")
    if group.rate is not None and group.rate_before is not None:
        rates = f"in {percent(group.rate)} of runs"
        before = f"{percent(group.rate_before)} in the period before"
        if group.trend:
            say(f"{margin}{rates}, {group.trend} from {before}", _TREND_STYLES[group.trend])
        else:
            noise = " (may be noise)" * (group.rate != group.rate_before)
            say(f"{margin}{rates}, against {before}{noise}", "dim")
    if origins := [example.origin for example in group.examples if example.origin]:
        more = ", …" * (group.count > len(origins))
        say(f"{margin}at {one_line(', '.join(origins))}{more}")
    commands = dict.fromkeys(
        command_line("replay", e.session, "--run" if e.run else "--upto", e.run or e.seq, log=log)
        for e in group.examples
    )
    for command in list(commands)[: 1 if origins else _COMMANDS]:
        say(margin + command, "cyan")
    if latest.run:
        options = "--to", "fixture", "-o", "fixture.jsonl"
        say(margin + command_line("export", latest.session, *options, log=log), "cyan")


def show_usage(found: UsageReport, keys: Sequence[str]) -> None:
    if not found.rows:
        say("No replies or tool calls.")
        return
    rows: list[UsageRow | UsageReport] = [*found.rows, found]
    columns: dict[str, Sequence[object]] = {
        found.by if key == "tag" else key: [
            *(_name(row, key) for row in found),
            Styled("total", "bold") if key == keys[0] else None,
        ]
        for key in keys
    }
    columns["replies"] = [row.replies for row in rows]
    columns["calls"] = [row.tool_calls for row in rows]
    for name in ("input", "cached", "output", "reasoning"):
        always = name in ("input", "output")
        columns[name] = [getattr(row, name) or (0 if always else None) for row in rows]
    columns["model time"] = [_took(row.model_time) for row in rows]
    columns["tool time"] = [_took(row.tool_time) for row in rows]
    columns["cost"] = [_cost(row) for row in rows]
    if found.by == "run" and (most := max(row.largest_input for row in found)):
        bars = ("█" * ceil(_BAR_CELLS * row.largest_input / most) for row in found)
        columns["max input"] = [*(row.largest_input for row in found), None]
        columns[""] = [*(Styled(bar, "cyan") for bar in bars), None]
    print_columns(columns, right=["model time", "tool time", "cost"])
    if found.unpriced and find_spec("genai_prices") is None:
        say(str(missing_extra("prices", "Cost")), "dim")
    elif models := one_line(", ".join(found.unpriced)):
        say(f"No price is known for {models}. Give your own with --prices.", "dim")
    if found.unmetered:
        say(f"Token counts are missing for {found.unmetered:,} of the replies.", "dim")


def _name(row: UsageRow, key: str) -> object:
    value = getattr(row, key)
    return Styled("(none)", "dim") if value is None else value


def _cost(row: UsageRow | UsageReport) -> Styled | None:
    amount = Styled(
        cost(row.known_cost, complete=row.cost is not None), "yellow" * (row.cost is None)
    )
    return amount if row.replies or row.known_cost is not None else None


def show_comparison(found: Comparison, choices: list[str]) -> None:
    """`choices` are the ways to compare these runs, for when `found` has only one version."""
    if not found.rows:
        say("No runs.")
        return
    _show_versions(found)
    if any(row.differs for row in found):
        say("* differs from the version before by more than chance. The rest may be noise.", "dim")
    elif len(found.rows) == 1:
        why = "have no" if found.rows[0].value is None else "do not differ by"
        others = ", ".join(by for by in choices if by != found.by)
        say(one_line(f"These runs {why} {found.by}. Choose another --by: {others}."))
    else:
        say("None of these differs by more than chance explains, with this many runs.")
    if listed := found.differences:
        verdicts = [d.verdict if d.supported else "may be noise" for d in listed]
        columns: dict[str, Sequence[object]] = {
            "versions": [f"{version(d.before)} → {version(d.value)}" for d in listed],
            "share of runs": [f"{percent(d.rate_before)} → {percent(d.rate)}" for d in listed],
            "verdict": [Styled(word, _VERDICT_STYLES.get(word, "dim")) for word in verdicts],
            "kind": [d.kind for d in listed],
            "tool": [d.tool for d in listed],
            "failure": [d.pattern for d in listed],
        }
        say()
        print_columns(columns, right=["share of runs"])


def _show_versions(found: Comparison) -> None:
    from projections.reports.compare import lines

    def cell(text: str, verdict: str | None) -> Styled:
        if verdict is None:
            return Styled(f"{one_line(text)}  ")
        return Styled(f"{verdict} {one_line(text)} *", _VERDICT_STYLES.get(verdict, "bold yellow"))

    names = [one_line(version(row.value)) for row in found]
    table = {one_line(label): [cell(*each) for each in its] for label, its in lines(found.rows)}
    first, headers, figures = names, list(table), list(table.values())
    if len(set(names)) == len(names) <= _COLUMNS:
        first, headers, figures = headers, names, [*map(list, zip(*figures, strict=True))]
    # The headers leave room for the mark, as the figures do.
    columns = [(f"{header}  ", cells) for header, cells in zip(headers, figures, strict=True)]
    for start in range(0, len(columns), _COLUMNS):
        some = dict(columns[start : start + _COLUMNS])
        print_columns({one_line(found.by): first, **some}, right=some)
        say()


def print_csv(fields: Sequence[str], rows: Iterable[object]) -> None:
    """A header, then these attributes of each row. No stored text can act as a formula."""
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


def _status(status: str, undone: bool = False) -> Styled:
    word = f"{status}, undone" if undone else status
    return Styled(word, STATUS_STYLES.get(word, "dim"))


def _took(seconds: float | None) -> str | None:
    return duration(seconds) if seconds else None


def _minute(at: datetime) -> str:
    return at.isoformat(" ", "minutes")[:16]


def _text(text: str, style: str = "") -> Text:
    from rich.text import Text

    return Text.assemble((text, style))
