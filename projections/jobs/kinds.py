"""What a job can do. Each kind checks its settings, and gives the work to be run."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime
from functools import wraps
from typing import TypeAlias

from msgspec import Struct

from kernel.errors import InvalidInput, KernelError
from kernel.inputs import RESERVED, check_name, check_score, moment, seconds_in, zone
from kernel.log import Log, journal_of
from kernel.upkeep.backup import rotate
from kernel.upkeep.erase import expire
from kernel.upkeep.verify import require_sound

from ..contexts.compact import compact
from ..derived import refresh
from ..reports.filters import Filters
from ..reports.patterns import message
from ..unattended.resume import aresume
from ..unattended.status import Alerts
from ..web.report import write_page
from .job_table import JobTable


class Occasion(Struct, frozen=True):
    """`after_failure` says that the job's previous run did not end well."""

    log: Log
    after_failure: bool
    stopping: threading.Event


# Returns a line about what it did.
Work: TypeAlias = Callable[[Occasion], str | None]

# An erasure cannot clean up while a backup or a check is reading.
_upkeep = threading.Lock()


def _refresh(settings: JobTable) -> Work:
    settings.allow()
    return lambda occasion: f"caught up with {refresh(occasion.log).events:,} event(s)"


def _compact(settings: JobTable) -> Work:
    settings.allow("over", "keep", "summarize")
    over = settings.count("over", 8000, least=1)
    keep = settings.count("keep", over // 4, least=0)
    if keep >= over:
        raise settings.wrong("keep", f"it must be less than over ({over}).")
    summarize = settings.function("summarize") if "summarize" in settings.table else None
    if inspect.iscoroutinefunction(summarize):
        raise settings.wrong("summarize", "it must be a plain function, not an async one.")
    # Where each session ended when it was last looked at: an idle one is not read again.
    seen: dict[str, int] = {}

    def work(occasion: Occasion) -> str:
        log, made = occasion.log, 0
        errors: list[Exception] = []
        watched = None if summarize is None else _watched(summarize, errors)
        for head in journal_of(log).store.sessions():
            if occasion.stopping.is_set():
                return f"stopped after compacting {made:,} session(s)"
            if head.id.startswith(RESERVED) or seen.get(head.id) == head.seq:
                continue
            before = len(errors)
            try:
                made += bool(compact(log.session(head.id), over=over, keep=keep, summarize=watched))
            except KernelError as error:
                errors.append(error)
            if len(errors) == before:
                seen[head.id] = head.seq
        if errors:
            cause = message(str(errors[0]), type(errors[0]).__name__)
            raise KernelError(f"Compacted {made:,} session(s); {len(errors):,} failed: {cause}")
        return f"compacted {made:,} session(s)"

    return work


def _watched(summarize: Callable[[str], str], errors: list[Exception]) -> Callable[[str], str]:
    """`compact` keeps quiet about a summariser that raises, and a job must not."""

    @wraps(summarize)
    def watched(text: str) -> str:
        try:
            return summarize(text)
        except Exception as error:
            errors.append(error)
            raise

    return watched


def _report(settings: JobTable) -> Work:
    settings.allow("out", "content", "since", "user", "tags", "scores", "tz")
    out = settings.path("out", "report.html")
    if out.is_dir():
        raise settings.wrong("out", f"{out} is a folder. Name a file in it.")
    if not isinstance(content := settings.table.get("content", False), bool):
        raise settings.wrong("content", f"{content!r} is neither true nor false.")
    filters = _filters(settings)

    def work(occasion: Occasion) -> str:
        return f"wrote {write_page(occasion.log, out, content, **filters).out}"

    return work


def _filters(settings: JobTable) -> Filters:
    given = settings.table.get
    since, user, tags, scores = map(given, ("since", "user", "tags", "scores"))
    with settings.checking("tz"):
        zone(tz := given("tz"))
    if since is not None:
        with settings.checking("since"):
            moment(since)
    if user is not None:
        with settings.checking("user"):
            check_name("user", user)
    if not isinstance(tags, Mapping | None):
        raise settings.wrong("tags", 'it must be a table, such as { prompt = "v7" }.')
    if not isinstance(scores, Mapping | None):
        raise settings.wrong("scores", "it must be a table, such as { thumbs = -1 }.")
    with settings.checking("scores"):
        for name, value in (scores or {}).items():
            check_score(name, value)
    return Filters(since=since, user=user, tags=tags, scores=scores, tz=tz)


def _otlp(settings: JobTable) -> Work:
    from ..otlp.collector import Collector
    from ..otlp.sending import Follower

    settings.allow("endpoint", "content", "since", "user", "tags", "scores", "tz")
    endpoint, content = settings.table.get("endpoint"), settings.table.get("content", False)
    if not isinstance(content, bool):
        raise settings.wrong("content", "it must be true or false.")
    with settings.checking("endpoint"):
        collector = Collector(None if endpoint is None else str(endpoint), content)
    filters = _filters(settings)

    def work(occasion: Occasion) -> str:
        follower = Follower(occasion.log, collector, filters)
        follower.catch_up(occasion.stopping)
        return f"sent {follower.spans:,} span(s)"

    return work


def _backup(settings: JobTable) -> Work:
    settings.allow("path", "keep")
    folder, keep = settings.path("path", "backups"), settings.count("keep", 7, least=1)
    if folder.is_file():
        raise settings.wrong("path", f"{folder} is a file. Name a folder.")

    def work(occasion: Occasion) -> str:
        store = journal_of(occasion.log).store
        files = store.files()
        beside_log = files and "path" not in settings.table
        with _upkeep:
            made = rotate(store, files[0].parent / "backups" if beside_log else folder, keep)
        return f"copied {made.events:,} event(s) to {made.path}"

    return work


def _verify(settings: JobTable) -> Work:
    settings.allow()

    def work(occasion: Occasion) -> str:
        with _upkeep:
            found = require_sound(journal_of(occasion.log).store)
        return f"{found.events:,} event(s) are as written, digest {found.digest}"

    return work


def _retention(settings: JobTable) -> Work:
    settings.allow("before")
    with settings.checking("before"):
        if "before" not in settings.table:
            raise InvalidInput('it is required. before = "90d" erases sessions idle that long.')
        before = settings.table["before"]
        now = datetime.now(UTC)
        if moment(before) >= now:
            raise InvalidInput(f'{before} would erase sessions in use. Give an age such as "90d".')

    def work(occasion: Occasion) -> str:
        with _upkeep:
            done = expire(journal_of(occasion.log), before, unfinished=occasion.after_failure)
        return f"erased {done.events:,} event(s) in {len(done.sessions):,} session(s)"

    return work


def _resume(settings: JobTable) -> Work:
    settings.allow("handler", "tries", "pause", "since")
    if "handler" not in settings.table:
        raise settings.wrong("handler", 'it is required. Give your loop, such as "app:serve".')
    handler, tries = settings.function("handler"), settings.count("tries", 3, least=1)
    pause, since = settings.table.get("pause", "30s"), settings.table.get("since", "1d")
    if (seconds := seconds_in(pause) if isinstance(pause, str) else None) is None:
        raise settings.wrong("pause", f'{pause!r} is not an interval. Give one such as "30s".')
    with settings.checking("since"):
        moment(since)

    def work(occasion: Occasion) -> str:
        done = asyncio.run(aresume(occasion.log, handler, tries=tries, pause=seconds, since=since))
        completed = sum(run.status == "completed" for run in done)
        return f"resumed {len(done):,} run(s), of which {completed:,} completed"

    return work


def _alert(settings: JobTable) -> Work:
    settings.allow("to")
    urls = [given] if isinstance(given := settings.table.get("to"), str) else given
    if not (isinstance(urls, list) and urls and all(isinstance(url, str) for url in urls)):
        raise settings.wrong("to", 'give a list of Apprise\'s URLs, such as ["slack://..."].')
    with settings.checking("to"):
        alerts = Alerts(urls)
    return lambda occasion: f"told of {alerts.send(occasion.log):,} new item(s)"


KINDS: dict[str, Callable[[JobTable], Work]] = {
    "refresh": _refresh,
    "compact": _compact,
    "report": _report,
    "backup": _backup,
    "verify": _verify,
    "retention": _retention,
    "otlp": _otlp,
    "resume": _resume,
    "alert": _alert,
}


def own_function(settings: JobTable) -> Work:
    # First, since a mistyped built-in job would otherwise be blamed on its keys.
    function = settings.function("job")
    settings.allow()
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise settings.wrong("job", "calling a generator runs nothing. Give a plain function.")
    takes_log = _takes_log(function, settings)

    def work(occasion: Occasion) -> str | None:
        result = function(occasion.log) if takes_log else function()
        if inspect.isawaitable(result):
            result = asyncio.run(_awaited(result))
        return result if isinstance(result, str) else None

    return work


def _takes_log(function: Callable[..., object], settings: JobTable) -> bool:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # Some built-in functions have none.
        return False
    for arguments in ((), (None,)):
        try:
            signature.bind(*arguments)
        except TypeError:
            continue
        return bool(arguments) or next(iter(signature.parameters), None) == "log"
    raise settings.wrong("job", f"it takes {signature}, and must take the log or nothing.")


async def _awaited(result: Awaitable[object]) -> object:
    return await result
