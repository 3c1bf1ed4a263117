"""Looking after a log: verify, backup, restore, recover, erase and copy."""

import sys
from typing import Annotated

import typer

import kernel
from kernel.log import journal_of
from projections.wording import counted

from .options import (
    JsonOption,
    LogOption,
    argument,
    check_time,
    find_session,
    flag,
    option,
    reading,
    writing,
)
from .output import one_line, say, show, tell

app = typer.Typer()

_SHOWN = 10


@app.command()
def verify(
    against: Annotated[
        str | None, option("DIGEST", "Also check a digest that was printed earlier.")
    ] = None,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check the database and every hash chain. It prints a digest to keep elsewhere."""
    try:
        with reading(target) as log:
            found = log.verify(against=against)
    except kernel.CorruptLog as error:
        if not as_json:
            raise
        problems = [kernel.Problem("database", str(error))]
        found = kernel.Verification(False, 0, 0, 0, None, problems, [])
    show(found, as_json, *(one_line(each.message) for each in found.lost + found.problems))
    if found.ok and not as_json:
        erased = f", {found.erased:,} of them erased" if found.erased else ""
        events, sessions = counted(found.events, "event"), counted(found.sessions, "session")
        say(f"Sound: {events}{erased}; {sessions}.")
        if against:
            say("It still begins with the events of the digest that was given.")
        say(f"Digest: {found.digest}")
    elif not as_json:
        step = "Run `kernel recover`, or `kernel restore BACKUP`."
        if all(problem.kind == "digest" for problem in found.problems):
            step = "Compare a backup."
        say(f"{counted(len(found.problems), 'problem')}. {step}", "bold")
    raise typer.Exit(not found.ok)


@app.command()
def backup(
    path: Annotated[str, argument("A new file, or a folder.")],
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a verified copy of the log while agents write. The copy is a SQLite log."""
    with reading(target) as log:
        made = log.backup(path)
    events = counted(made.events, "event")
    show(made, as_json, f"Backed up and verified {events}: {made.path}", f"Digest: {made.digest}")


@app.command()
def restore(
    backup: Annotated[str, argument("A file that `kernel backup` wrote.")],
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Put a backup in the log's place, safely. The old files are kept.

    What was erased since is erased again, and no call that ran since runs again by itself.
    """
    from kernel.upkeep import restore

    done = restore(backup, target)
    show(
        done,
        as_json,
        f"Restored {counted(done.events, 'event')}.",
        done.erased_again
        and f"Erased again, as in the old log: {counted(done.erased_again, 'event')}.",
        done.uncertain and f"{counted(done.uncertain, 'call')} may have run: see `kernel pending`.",
        done.kept and f"The old log is kept as {done.kept}",
    )
    if not done.old_log_read:
        tell(
            "What came after the backup could not all be read from the old log. Repeat any erasure "
            "since then, and check which tools ran before you start the agents."
        )


@app.command()
def recover(target: LogOption = None, as_json: JsonOption = False) -> None:
    """Carry what a damaged file still holds into a fresh log. The old file is kept."""
    from kernel.upkeep import recover_log

    done = recover_log(target)
    events, ownerless = counted(done.events, "event"), _some(done.ownerless)
    if done.kept is None:
        return show(done, as_json, f"The log is sound, with {events}. Nothing was changed.")
    return show(
        done,
        as_json,
        f"Recovered {events} into a fresh log.",
        *([one_line(lost.message) for lost in done.lost] or ["No event is known to be lost."]),
        ownerless and f"These sessions lost their user, and go to the next: {ownerless}",
        "Any open call is now uncertain: see `kernel pending`.",
        f"The damaged file is kept as {done.kept}",
    )


@app.command()
def erase(
    name: Annotated[str | None, argument("The session to erase.", metavar="session")] = None,
    session: Annotated[
        str | None, option("SESSION", "The same, as an option.", "--session")
    ] = None,
    seq: Annotated[int | None, option("SEQ", "Only this event of it.", "--seq", min=1)] = None,
    user: Annotated[
        str | None, option("USER", "This user's sessions, notes and id.", "--user")
    ] = None,
    before: Annotated[
        str | None,
        option(
            "TIME",
            "Sessions idle since this date or age. Notes in force stay, as do events that an "
            "active fork shares.",
            callback=check_time,
        ),
    ] = None,
    yes: Annotated[bool, flag("--yes", "Do not ask.", "-y")] = False,
    dry_run: Annotated[bool, flag("--dry-run", "Only show what would go.")] = False,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Erase an event, a session, a user or idle sessions, for good.

    If it is blocked or interrupted, run it again to finish.
    """
    if name is not None and session is not None:
        raise typer.BadParameter("name the session once, with or without --session.")
    session = session if name is None else name
    if session is None and (seq is not None or (user is None and before is None)):
        raise typer.BadParameter("name a session (--seq needs one), --user or --before.")
    asks = not (yes or dry_run)
    with (reading if dry_run else writing)(target) as log:
        if session and not journal_of(log).store.head(session):
            session = find_session(log, session).id
        if asks:
            _ask(log.erase(session=session, seq=seq, user=user, before=before, dry_run=True))
        done = log.erase(session=session, seq=seq, user=user, before=before, dry_run=dry_run)
    lines = _describe(done)
    # The question has shown the rest.
    show(done, as_json, *(lines[:1] if asks and done.sessions else lines))


@app.command()
def copy(
    source: Annotated[str, argument("The log: a path or a URL.")],
    target: Annotated[str, argument("A new path or URL, or an earlier copy.")],
    as_json: JsonOption = False,
) -> None:
    """Copy a log between SQLite and PostgreSQL, and verify the copy.

    Agents may go on writing to the source. Run it again to resume, or to bring later events and
    erasures. A target with events of its own is refused.
    """
    done = kernel.copy_log(source, target)
    earlier = f", {done.events - done.added:,} there already" if done.added < done.events else ""
    show(
        done,
        as_json,
        one_line(f"Copied to {done.target}: {counted(done.added, 'new event')}{earlier}."),
        done.erased and f"Erased {done.erased:,} there, as in the source.",
        "The chains are equal.",
        f"Digest: {done.digest}",
    )


def _ask(plan: "kernel.ErasureReport") -> None:
    if not plan.sessions:
        return
    tell("\n".join(_describe(plan)))
    print("This cannot be undone. Erase? [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not sys.stdin.isatty():
        tell("")
    if answer.strip().lower() not in ("y", "yes"):
        raise kernel.KernelError("Nothing was erased. Answer y, or pass --yes.")


def _describe(report: "kernel.ErasureReport") -> list[str]:
    if report.sessions:
        counts = [(report.summaries, "summaries"), (report.notes, "notes")]
        among = ", ".join(f"{kind}: {count:,}" for count, kind in counts if count)
        lines = [
            f"{'Would erase' if report.dry_run else 'Erased'} {counted(report.events, 'event')}"
            f"{among and f' ({among})'} in {counted(len(report.sessions), 'session')}: "
            + _some(report.sessions)
        ]
    else:
        lines = ["Nothing to erase: nothing matches, or it has been erased already."]
        lines += [] if report.dry_run else ["Traces of earlier erasures have been cleared."]
    if report.spared:
        lines.append(f"Spared, as notes in force or for a live fork: {report.spared:,}.")
    if report.quoted:
        places = _some([f"{place.session} #{place.seq}" for place in report.quoted])
        lines.append(f"These events stay and may quote the text; erase them by --seq: {places}")
    return [one_line(line) for line in lines + report.remains]


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN:,} more (see --json)" if len(names) > _SHOWN else ""
    return one_line(", ".join(names[:_SHOWN]) + more)
