"""Looking after a log: verify, backup, restore, recover, erase and copy."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

import kernel
from kernel.log import journal_of
from projections.wording import counted

from .options import JsonOption, LogOption, check_time, find_session, reading, writing
from .output import one_line, print_json, progress, say

if TYPE_CHECKING:
    from kernel.upkeep.erase import ErasureReport
    from kernel.upkeep.verify import Problem

app = typer.Typer()

_SHOWN = 10


@app.command()
def verify(
    against: Annotated[
        str | None,
        typer.Option(metavar="DIGEST", help="Also check a digest that was printed earlier."),
    ] = None,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check the database and every hash chain. It prints a digest to keep elsewhere."""
    from kernel.upkeep.verify import unopenable

    try:
        with reading(target) as log:
            found = log.verify(against=against)
    except kernel.CorruptLog as error:
        if not as_json:
            raise
        found = unopenable(error)
    if as_json:
        print_json(found)
    elif found.ok:
        _list(found.lost)
        erased = f", {found.erased:,} of them erased" if found.erased else ""
        events, sessions = counted(found.events, "event"), counted(found.sessions, "session")
        say(f"Sound: {events}{erased}; {sessions}.")
        if against:
            say("It still begins with the events of the digest that was given.")
        say(f"Digest: {found.digest}")
    else:
        _list(found.lost + found.problems)
        damaged = any(problem.kind != "digest" for problem in found.problems)
        step = (
            "Run `kernel recover`, or `kernel restore BACKUP`." if damaged else "Compare a backup."
        )
        say(f"{counted(len(found.problems), 'problem')}. {step}", "bold")
    raise typer.Exit(not found.ok)


@app.command()
def backup(
    path: Annotated[str, typer.Argument(help="A new file, or a folder.")],
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a verified copy of the log while agents write. The copy is a SQLite log."""
    with reading(target) as log:
        made = log.backup(path)
    if as_json:
        print_json(made)
    else:
        say(f"Backed up and verified {counted(made.events, 'event')}: {made.path}")
        say(f"Digest: {made.digest}")


@app.command()
def restore(
    backup: Annotated[str, typer.Argument(help="A file that `kernel backup` wrote.")],
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Put a backup in the log's place, safely. The old files are kept.

    What was erased since is erased again, and no call that ran since runs again by itself.
    """
    from kernel.upkeep.restore import restore

    done = restore(backup, target)
    if as_json:
        print_json(done)
    else:
        say(f"Restored {counted(done.events, 'event')}.")
        if done.erased_again:
            say(f"Erased again, as in the old log: {counted(done.erased_again, 'event')}.")
        if done.uncertain:
            say(f"{counted(done.uncertain, 'call')} may have run: see `kernel pending`.")
        if done.kept:
            say(f"The old log is kept as {done.kept}")
    if not done.old_log_read:
        print(
            "What came after the backup could not all be read from the old log. Repeat any erasure "
            "since then, and check which tools ran before you start the agents.",
            file=sys.stderr,
        )


@app.command()
def recover(target: LogOption = None, as_json: JsonOption = False) -> None:
    """Carry what a damaged file still holds into a fresh log. The old file is kept."""
    from kernel.upkeep.recover import recover

    done = recover(target)
    if as_json:
        print_json(done)
    elif done.kept is None:
        say(f"The log is sound, with {counted(done.events, 'event')}. Nothing was changed.")
    else:
        say(f"Recovered {counted(done.events, 'event')} into a fresh log.")
        _list(done.lost)
        if not done.lost:
            say("No event is known to be lost.")
        if done.ownerless:
            say(f"These sessions lost their user, and go to the next: {_some(done.ownerless)}")
        say("Any open call is now uncertain: see `kernel pending`.")
        say(f"The damaged file is kept as {done.kept}")


@app.command()
def erase(
    name: Annotated[
        str | None, typer.Argument(metavar="session", help="The session to erase.")
    ] = None,
    session: Annotated[
        str | None, typer.Option("--session", metavar="SESSION", help="The same, as an option.")
    ] = None,
    seq: Annotated[
        int | None, typer.Option("--seq", metavar="SEQ", min=1, help="Only this event of it.")
    ] = None,
    user: Annotated[
        str | None,
        typer.Option("--user", metavar="USER", help="This user's sessions, notes and id."),
    ] = None,
    before: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            callback=check_time,
            help="Sessions idle since this date or age. Notes in force stay, as do events that an "
            "active fork shares.",
        ),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would go.")] = False,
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
    with (reading if dry_run else writing)(target) as log:
        if session and not journal_of(log).store.head(session):
            session = find_session(log, session).id
        if not (yes or dry_run):
            _ask(log.erase(session=session, seq=seq, user=user, before=before, dry_run=True))
        done = log.erase(session=session, seq=seq, user=user, before=before, dry_run=dry_run)
    if as_json:
        print_json(done)
    else:
        for line in _describe(done)[: None if yes or dry_run or not done.sessions else 1]:
            say(line)


@app.command()
def copy(
    source: Annotated[str, typer.Argument(help="The log: a path or a URL.")],
    target: Annotated[str, typer.Argument(help="A new path or URL, or an earlier copy.")],
    as_json: JsonOption = False,
) -> None:
    """Copy a log between SQLite and PostgreSQL, and verify the copy.

    Agents may go on writing to the source. Run it again to resume, or to bring later events and
    erasures. A target with events of its own is refused.
    """
    from kernel.files.whole_log import copy_log

    with progress("Copying") as advance:
        done = copy_log(source, target, progress=advance)
    if as_json:
        print_json(done)
        return
    earlier = f", {done.events - done.added:,} there already" if done.added < done.events else ""
    say(one_line(f"Copied to {done.target}: {counted(done.added, 'new event')}{earlier}."))
    if done.erased:
        say(f"Erased {done.erased:,} there, as in the source.")
    say("The chains are equal.")
    say(f"Digest: {done.digest}")


def _ask(plan: "ErasureReport") -> None:
    if not plan.sessions:
        return
    print("\n".join(_describe(plan)), file=sys.stderr)
    print("This cannot be undone. Erase? [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not sys.stdin.isatty():
        print(file=sys.stderr)
    if answer.strip().lower() not in ("y", "yes"):
        raise kernel.KernelError("Nothing was erased. Answer y, or pass --yes.")


def _describe(report: "ErasureReport") -> list[str]:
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


def _list(problems: "list[Problem]") -> None:
    for problem in problems:
        say(one_line(problem.message))


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN:,} more (see --json)" if len(names) > _SHOWN else ""
    return one_line(", ".join(names[:_SHOWN]) + more)
