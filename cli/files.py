"""`kernel import` and `kernel export`."""

import sys
from contextlib import nullcontext
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import kernel
from kernel.log import journal_of
from kernel.redaction.masking import MASK
from projections.reports.filters import Filters
from projections.wording import counted

from .options import (
    JsonOption,
    LogOption,
    SecretsOption,
    StatusOption,
    filtered,
    find_session,
    find_source,
    reading,
)
from .output import print_json, progress, say, warn

if TYPE_CHECKING:
    from kernel import Imported, Skipped

app = typer.Typer()

_MOST_SHOWN = 50


@app.command("import")
def import_(
    paths: Annotated[list[str], typer.Argument(help="Files, folders, or - for stdin.")],
    target: LogOption = None,
    user: Annotated[
        str | None, typer.Option("--user", metavar="USER", help="Whose sessions or notes they are.")
    ] = None,
    session: Annotated[
        str | None,
        typer.Option("--session", metavar="ID", help="The session's id, in place of the file's."),
    ] = None,
    date: Annotated[
        datetime | None,
        typer.Option(
            "--date",
            formats=["%Y-%m-%d"],
            metavar="DATE",
            help="The day on which an event log begins, as 2026-03-01. By default, the file's own.",
        ),
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option("--encoding", metavar="NAME", help="In place of the one that is detected."),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Import nothing if anything would be skipped.")
    ] = False,
    erased: Annotated[
        bool, typer.Option("--erased", help="Also import what has been erased from the log.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Import chat histories, run logs, event logs, notes and exports.

    The kind of each file is detected. That includes the sessions of Claude Code and Codex, and the
    exports of ChatGPT and Claude.ai. Importing again adds only what is new. If anything had to be
    skipped, the rest is imported and the exit code is 1.
    """
    from kernel import import_files
    from kernel.files.sources import require_present

    require_present(paths)
    try:
        with kernel.open(target) as log, progress("Importing") as advance:
            result = import_files(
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
    if as_json:
        print_json(result)
    else:
        say(_summary(result))
    if result.skipped:
        raise typer.Exit(1)


@app.command()
@filtered
def export(
    session: Annotated[
        str | None, typer.Argument(help="The session's id. Without one, the whole log.")
    ] = None,
    target: LogOption = None,
    format: Annotated[
        str | None,
        typer.Option(
            "--to",
            "--format",
            metavar="FORMAT",
            help="For a session: history ([{role, content}], the default), markdown (the default "
            "for a .md file), fixture (for a rerun), openai, openai-responses, anthropic or "
            "gemini. For the runs that the filters choose: dataset, or fixture.",
        ),
    ] = None,
    output: Annotated[
        str,
        typer.Option(
            "--out", "-o", metavar="FILE", help="The file to write, a folder for fixtures, or -."
        ),
    ] = "-",
    status: StatusOption = None,
    secrets: SecretsOption = False,
    *,
    filters: Filters,
    as_json: JsonOption = False,
) -> None:
    """Write out a session, a dataset of runs, or the whole log. `import` can restore a log."""
    from kernel import export_log
    from kernel.inputs import RESERVED
    from projections import exports

    file = None if output == "-" else output
    if secrets and (session is None or format in ("dataset", "fixture")):
        raise typer.BadParameter(
            "it goes with one session, and not with a fixture or a dataset.", param_hint="--secrets"
        )
    if format == "dataset":
        with reading(target) as log:
            _export_dataset(log, session, file, status, filters, as_json)
        return
    to_folder = Path(output).expanduser().is_dir() or output.endswith(("/", "\\"))
    if format == "fixture" and (session is None or filters or status or to_folder):
        with reading(target) as log:
            _export_fixtures(log, session, file, status, filters, as_json)
        return
    if filters or status:
        raise typer.BadParameter("filters choose runs. Add --to dataset, or --to fixture.")
    if format is not None and format not in exports.FORMATS:
        known = ", ".join([*exports.FORMATS, "dataset"])
        raise typer.BadParameter(f"use one of {known}.", param_hint="--to")
    if format is not None and session is None:
        raise typer.BadParameter("name the session to export.", param_hint="--to")
    with reading(target) as log:
        if session is None:
            masked = 0
            events = export_log(log, file or sys.stdout.buffer)
            sessions = sum(
                not head.id.startswith(RESERVED) for head in journal_of(log).store.sessions()
            )
        else:
            chat = find_session(log, session)
            usual = "markdown" if Path(output).suffix.lower() in (".md", ".markdown") else "history"
            text = exports.export(chat, format or usual, file=file, secrets=secrets)
            masked = text.count(MASK)
            sessions, events = 1, sum(1 for _ in chat.events())
            if file is None:
                quoted = as_json and format in ("markdown", "fixture")
                print_json(text, secrets=True) if quoted else print(text, end="")
    _say_masked(masked, " --secrets keeps them." * (not secrets and format != "fixture"))
    if file and as_json:
        print_json(
            {"sessions": sessions, "events": events, "skipped": [], "masked": masked, "file": file}
        )
    elif file:
        say(f"Wrote {counted(sessions, 'session')} to {file}.")


def _export_dataset(
    log: kernel.Log,
    session: str | None,
    file: str | None,
    status: StatusOption,
    filters: Filters,
    as_json: bool,
) -> None:
    from kernel.files.output import replacing
    from projections import dataset, runs

    chosen = runs(find_source(log, session), **filters, status=status, limit=None).latest
    with replacing(journal_of(log), file) if file else nullcontext(sys.stdout.buffer) as out:
        written, masked = dataset.write(log, chosen, out)
    _say_masked(masked)
    if left_out := len(chosen) - written:
        warn(f"left out {counted(left_out, 'run')}: undone, erased, damaged or with no reply.")
    if file and as_json:
        print_json({"runs": written, "left_out": left_out, "masked": masked, "file": file})
    elif file:
        say(f"Wrote {counted(written, 'run')} to {file}.")


def _export_fixtures(
    log: kernel.Log,
    session: str | None,
    folder: str | None,
    status: StatusOption,
    filters: Filters,
    as_json: bool,
) -> None:
    from projections import exports
    from projections.reruns import batch, fixtures

    if folder is None or folder.endswith(fixtures.SUFFIX) or Path(folder).expanduser().is_file():
        raise typer.BadParameter("name a folder, or one session and no filter.", param_hint="--out")
    chats = batch.chosen(find_source(log, session), status, filters)
    files = {str(Path(folder, fixtures.file_name(chat.id))): chat for chat in chats}
    masked = sum(exports.export(chat, "fixture", file=at).count(MASK) for at, chat in files.items())
    _say_masked(masked)
    if as_json:
        print_json({"sessions": len(files), "masked": masked, "files": list(files)})
    else:
        say(f"Wrote {counted(len(files), 'session')} to {folder}.")


def _say_masked(count: int, advice: str = "") -> None:
    if count:
        warn(f"masked {counted(count, 'value')} as {MASK}.{advice}")


def _list_skipped(skipped: "list[Skipped]", advice: str) -> None:
    for loss in skipped[:_MOST_SHOWN]:
        warn(f"skipped {loss}")
    if skipped[_MOST_SHOWN:]:
        warn(f"skipped {len(skipped) - _MOST_SHOWN:,} more.{advice}")


def _summary(result: "Imported") -> str:
    said = []
    if result.sessions:
        where = f'session "{result.names[0]}"' if result.sessions == 1 else None
        events = counted(result.events - result.notes, "event")
        said.append(f"Imported {events} into {where or counted(result.sessions, 'session')}.")
    if result.notes:
        said.append(f"Imported {counted(result.notes, 'note')}; `kernel notes` lists them.")
    if not said:
        said.append(
            f"Imported {counted(result.events, 'event')}." if result.events else "Nothing new."
        )
    if result.known:
        said.append(f"The log already had {counted(result.known, 'conversation')}.")
    if result.skipped:
        said.append(f"Skipped {len(result.skipped):,}.")
    return " ".join(said)
