"""`kernel import` and `kernel export`."""

import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

import kernel
import projections
from kernel.log import journal_of
from kernel.progress import stage
from kernel.redaction import MASK
from projections.reports.filters import Filters
from projections.wording import counted

from .options import (
    JsonOption,
    LogOption,
    SecretsOption,
    StatusOption,
    argument,
    filtered,
    find_session,
    find_source,
    flag,
    option,
    reading,
)
from .output import print_json, show, warn

app = typer.Typer()

_MOST_SHOWN = 50
# What an export wrote, as --json prints it.
_Report = dict[str, Any]


@app.command("import")
def import_(
    paths: Annotated[list[str], argument("Files, folders, or - for stdin.")],
    target: LogOption = None,
    user: Annotated[
        str | None, option("USER", "Whose sessions or notes they are.", "--user")
    ] = None,
    session: Annotated[
        str | None, option("ID", "The session's id, in place of the file's.")
    ] = None,
    date: Annotated[
        datetime | None,
        option(
            "DATE",
            "The day on which an event log begins, as 2026-03-01. By default, the file's own.",
            "--date",
            formats=["%Y-%m-%d"],
        ),
    ] = None,
    encoding: Annotated[str | None, option("NAME", "In place of the one that is detected.")] = None,
    strict: Annotated[
        bool, flag("--strict", "Import nothing if anything would be skipped.")
    ] = False,
    erased: Annotated[
        bool, flag("--erased", "Also import what has been erased from the log.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Import chat histories, run logs, event logs, notes and exports.

    The kind of each file is detected. That includes the sessions of Claude Code and Codex, and the
    exports of ChatGPT and Claude.ai. Importing again adds only what is new. If anything had to be
    skipped, the rest is imported and the exit code is 1.
    """
    from kernel.files import require_present

    require_present(paths)  # Before a log is created for nothing.
    try:
        with kernel.open(target) as log, stage("Importing") as advance:
            result = kernel.import_files(
                log,
                *paths,
                user=user,
                session=session,
                date=date and date.date(),
                encoding=encoding,
                strict=strict,
                erased=erased,
                progress=advance,
            )
    except kernel.InvalidInput as error:
        # The error itself names the first.
        _list_skipped(getattr(error, "skipped", [])[1:], "")
        raise
    _list_skipped(result.skipped, " --json lists them all.")
    for warning in result.warnings:
        warn(warning)
    show(result, as_json, _summary(result))
    if result.skipped:
        raise typer.Exit(1)


@app.command()
@filtered
def export(
    session: Annotated[
        str | None, argument("The session's id. Without one, the whole log.")
    ] = None,
    target: LogOption = None,
    format: Annotated[
        str | None,
        option(
            "FORMAT",
            "For a session: history ([{role, content}], the default), markdown (the default "
            "for a .md file), fixture (for a rerun), openai, openai-responses, anthropic or "
            "gemini. For the runs that the filters choose: dataset, or fixture.",
            "--to",
            "--format",
        ),
    ] = None,
    output: Annotated[
        str, option("FILE", "The file to write, a folder for fixtures, or -.", "--out", "-o")
    ] = "-",
    status: StatusOption = None,
    secrets: SecretsOption = False,
    *,
    filters: Filters,
    as_json: JsonOption = False,
) -> None:
    """Write out a session, a dataset of runs, or the whole log. `import` can restore a log."""
    from projections.exports import FORMATS

    file = None if output == "-" else output
    to_folder = Path(output).expanduser().is_dir() or output.endswith(("/", "\\"))
    many_fixtures = format == "fixture" and (session is None or filters or status or to_folder)
    if secrets and (session is None or format in ("dataset", "fixture")):
        why = "it goes with one session, and not with a fixture or a dataset."
        raise typer.BadParameter(why, param_hint="--secrets")
    if format != "dataset" and not many_fixtures:
        if filters or status:
            raise typer.BadParameter("filters choose runs. Add --to dataset, or --to fixture.")
        if format not in (None, *FORMATS):
            raise typer.BadParameter(
                f"use one of {', '.join(FORMATS)}, dataset.", param_hint="--to"
            )
        if format is not None and session is None:
            raise typer.BadParameter("name the session to export.", param_hint="--to")
    with reading(target) as log:
        if format == "dataset":
            report = _export_dataset(log, session, file, status, filters)
        elif many_fixtures:
            report = _export_fixtures(log, session, file, status, filters)
        elif session is None:
            report = _export_log(log, file)
        else:
            report = _export_session(find_session(log, session), format, file, secrets, as_json)
    if report["masked"]:
        advice = "" if secrets or format in ("dataset", "fixture") else " --secrets keeps them."
        warn(f"masked {counted(report['masked'], 'value')} as {MASK}.{advice}")
    if left_out := report.get("left_out"):
        warn(f"left out {counted(left_out, 'run')}: undone, erased, damaged or with no reply.")
    if file:
        unit = "run" if format == "dataset" else "session"
        show(report, as_json, f"Wrote {counted(report[unit + 's'], unit)} to {file}.")


def _export_log(log: kernel.Log, file: str | None) -> _Report:
    from kernel.inputs import RESERVED

    events = kernel.export_log(log, file or sys.stdout.buffer)
    sessions = sum(not head.id.startswith(RESERVED) for head in journal_of(log).store.sessions())
    return {"sessions": sessions, "events": events, "skipped": [], "masked": 0, "file": file}


def _export_session(
    chat: kernel.Session, format: str | None, file: str | None, secrets: bool, as_json: bool
) -> _Report:
    usual = "markdown" if Path(file or "").suffix.lower() in (".md", ".markdown") else "history"
    text = projections.export(chat, format or usual, file=file, secrets=secrets)
    if file is None and as_json and format in ("markdown", "fixture"):
        print_json(text, secrets=True)
    elif file is None:
        print(text, end="")
    events, masked = sum(1 for _ in chat.events()), text.count(MASK)
    return {"sessions": 1, "events": events, "skipped": [], "masked": masked, "file": file}


def _export_dataset(
    log: kernel.Log, session: str | None, file: str | None, status: StatusOption, filters: Filters
) -> _Report:
    from projections import dataset

    runs = projections.runs(find_source(log, session), **filters, status=status, limit=None).latest
    written, masked = dataset.write(log, runs, file or sys.stdout.buffer)
    return {"runs": written, "left_out": len(runs) - written, "masked": masked, "file": file}


def _export_fixtures(
    log: kernel.Log, session: str | None, folder: str | None, status: StatusOption, filters: Filters
) -> _Report:
    from projections.reruns import batch, fixtures

    if folder is None or folder.endswith(fixtures.SUFFIX) or Path(folder).expanduser().is_file():
        raise typer.BadParameter("name a folder, or one session and no filter.", param_hint="--out")
    chats = batch.chosen(find_source(log, session), status, filters)
    files = {str(Path(folder, fixtures.file_name(chat.id))): chat for chat in chats}
    texts = (projections.export(chat, "fixture", file=path) for path, chat in files.items())
    masked = sum(text.count(MASK) for text in texts)
    return {"sessions": len(files), "masked": masked, "files": list(files)}


def _list_skipped(skipped: "list[kernel.Skipped]", advice: str) -> None:
    for loss in skipped[:_MOST_SHOWN]:
        warn(f"skipped {loss}")
    if skipped[_MOST_SHOWN:]:
        warn(f"skipped {len(skipped) - _MOST_SHOWN:,} more.{advice}")


def _summary(result: "kernel.Imported") -> str:
    said = []
    if result.sessions:
        where = f'session "{result.names[0]}"' if result.sessions == 1 else None
        events = counted(result.events - result.notes, "event")
        said.append(f"Imported {events} into {where or counted(result.sessions, 'session')}.")
    if result.notes:
        said.append(f"Imported {counted(result.notes, 'note')}; `kernel notes` lists them.")
    if not said:
        events = counted(result.events, "event")
        said.append(f"Imported {events}." if result.events else "Nothing new.")
    if result.known:
        said.append(f"The log already had {counted(result.known, 'conversation')}.")
    if result.skipped:
        said.append(f"Skipped {len(result.skipped):,}.")
    return " ".join(said)
