"""What a job can do: a struct for each kind, whose fields are the keys of its table."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from msgspec import Meta, Struct

from kernel.errors import InvalidInput, KernelError, LimitExceeded
from kernel.inputs import RESERVED, check_name, check_score, moment, seconds_in, zone
from kernel.log import Log, journal_of
from kernel.upkeep import expire, require_sound, rotate

from ..contexts.compact import compact
from ..derived import refresh
from ..reports.filters import Filters
from ..reports.patterns import message
from ..unattended.resume import aresume
from ..unattended.status import Alerts
from ..web.report import write_page

Function: TypeAlias = Callable[..., Any]
Count: TypeAlias = Annotated[int, Meta(ge=1, le=2**63 - 1)]

# An erasure cannot clean up while a backup or a check is reading.
_upkeep = threading.Lock()


class Occasion(Struct, frozen=True):
    """One run of a job. `after_failure` says that the one before did not end well."""

    log: Log
    after_failure: bool
    stopping: threading.Event


class Kind(Struct, forbid_unknown_fields=True, dict=True):
    """A job's own keys. Those that say when it runs are the same for all, and are read apart."""

    def prepare(self, folder: Path) -> None:
        """Check what the fields' types cannot say. Relative paths start from `folder`."""

    def run(self, occasion: Occasion) -> str | None:
        """Do the work, and give a line about it."""
        raise NotImplementedError


def wrong(key: str, problem: str) -> InvalidInput:
    """The refusal of one key. Whoever reads the table puts the job's name before it."""
    return InvalidInput(f"{key}: {problem}")


@contextmanager
def checking(key: str) -> Iterator[None]:
    """Names the key in the refusal of a check that is made elsewhere."""
    try:
        yield
    except (InvalidInput, LimitExceeded) as error:
        raise wrong(key, str(error)) from None


class Refresh(Kind):
    def run(self, occasion: Occasion) -> str:
        return f"caught up with {refresh(occasion.log).events:,} event(s)"


class Compact(Kind):
    over: Count = 8000
    keep: Annotated[int, Meta(ge=0)] | None = None
    summarize: Function | None = None

    def prepare(self, folder: Path) -> None:
        if self.keep is not None and self.keep >= self.over:
            raise wrong("keep", f"it must be less than over ({self.over}).")
        if inspect.iscoroutinefunction(self.summarize):
            raise wrong("summarize", "it must be a plain function, not an async one.")
        # Where each session ended when it was last looked at: an idle one is not read again.
        self._seen: dict[str, int] = {}

    def run(self, occasion: Occasion) -> str:
        made, errors = 0, list[Exception]()
        summarize = None if self.summarize is None else _watched(self.summarize, errors)
        for head in journal_of(occasion.log).store.sessions():
            if occasion.stopping.is_set():
                return f"stopped after compacting {made:,} session(s)"
            if head.id.startswith(RESERVED) or self._seen.get(head.id) == head.seq:
                continue
            before = len(errors)
            try:
                chat = occasion.log.session(head.id)
                made += bool(compact(chat, over=self.over, keep=self.keep, summarize=summarize))
            except KernelError as error:
                errors.append(error)
            if len(errors) == before:
                self._seen[head.id] = head.seq
        if errors:
            cause = message(str(errors[0]), type(errors[0]).__name__)
            raise KernelError(f"Compacted {made:,} session(s); {len(errors):,} failed: {cause}")
        return f"compacted {made:,} session(s)"


def _watched(summarize: Function, errors: list[Exception]) -> Function:
    """`compact` keeps quiet about a summariser that raises, and a job must not."""

    @wraps(summarize)
    def watched(text: str) -> Any:
        try:
            return summarize(text)
        except Exception as error:
            errors.append(error)
            raise

    return watched


class _OfChosenRuns(Kind):
    content: bool = False
    since: Any = None
    user: str | None = None
    tags: dict[Any, Any] | None = None
    scores: dict[str, Any] | None = None
    tz: Any = None

    def prepare(self, folder: Path) -> None:
        with checking("tz"):
            zone(self.tz)
        if self.since is not None:
            with checking("since"):
                moment(self.since)
        if self.user is not None:
            with checking("user"):
                check_name("user", self.user)
        with checking("scores"):
            for name, value in (self.scores or {}).items():
                check_score(name, value)
        self._filters = Filters(
            since=self.since, user=self.user, tags=self.tags, scores=self.scores, tz=self.tz
        )


class Report(_OfChosenRuns):
    out: Path = Path("report.html")

    def prepare(self, folder: Path) -> None:
        super().prepare(folder)
        self.out = folder / self.out
        if self.out.is_dir():
            raise wrong("out", f"{self.out} is a folder. Name a file in it.")

    def run(self, occasion: Occasion) -> str:
        return f"wrote {write_page(occasion.log, self.out, self.content, **self._filters).out}"


class Otlp(_OfChosenRuns):
    endpoint: Any = None

    def prepare(self, folder: Path) -> None:
        from ..otlp.collector import Collector

        super().prepare(folder)
        with checking("endpoint"):
            endpoint = None if self.endpoint is None else str(self.endpoint)
            self._collector = Collector(endpoint, self.content)

    def run(self, occasion: Occasion) -> str:
        from ..otlp.sending import Follower

        follower = Follower(occasion.log, self._collector, self._filters)
        follower.catch_up(occasion.stopping)
        return f"sent {follower.spans:,} span(s)"


class Backup(Kind):
    path: Path | None = None
    keep: Count = 7

    def prepare(self, folder: Path) -> None:
        self._folder = folder / (self.path or "backups")
        if self._folder.is_file():
            raise wrong("path", f"{self._folder} is a file. Name a folder.")

    def run(self, occasion: Occasion) -> str:
        store = journal_of(occasion.log).store
        files = store.files()
        folder = files[0].parent / "backups" if files and self.path is None else self._folder
        with _upkeep:
            made = rotate(store, folder, self.keep)
        return f"copied {made.events:,} event(s) to {made.path}"


class Verify(Kind):
    def run(self, occasion: Occasion) -> str:
        with _upkeep:
            found = require_sound(journal_of(occasion.log).store)
        return f"{found.events:,} event(s) are as written, digest {found.digest}"


class Retention(Kind):
    before: Any

    def prepare(self, folder: Path) -> None:
        now = datetime.now(UTC)
        with checking("before"):
            if moment(self.before) >= now:
                raise InvalidInput(
                    f'{self.before} would erase sessions in use. Give an age such as "90d".'
                )

    def run(self, occasion: Occasion) -> str:
        with _upkeep:
            done = expire(journal_of(occasion.log), self.before, unfinished=occasion.after_failure)
        return f"erased {done.events:,} event(s) in {len(done.sessions):,} session(s)"


class Resume(Kind):
    handler: Function
    tries: Count = 3
    pause: str = "30s"
    since: Any = "1d"

    def prepare(self, folder: Path) -> None:
        if (seconds := seconds_in(self.pause)) is None:
            raise wrong("pause", f'{self.pause!r} is not an interval. Give one such as "30s".')
        self._seconds = seconds
        with checking("since"):
            moment(self.since)

    def run(self, occasion: Occasion) -> str:
        resuming = aresume(
            occasion.log, self.handler, tries=self.tries, pause=self._seconds, since=self.since
        )
        done = asyncio.run(resuming)
        completed = sum(run.status == "completed" for run in done)
        return f"resumed {len(done):,} run(s), of which {completed:,} completed"


class Alert(Kind):
    to: str | Annotated[list[str], Meta(min_length=1)]

    def prepare(self, folder: Path) -> None:
        with checking("to"):
            self._alerts = Alerts([self.to] if isinstance(self.to, str) else self.to)

    def run(self, occasion: Occasion) -> str:
        return f"told of {self._alerts.send(occasion.log):,} new item(s)"


class OwnFunction(Kind):
    job: Function

    def prepare(self, folder: Path) -> None:
        if inspect.isgeneratorfunction(self.job) or inspect.isasyncgenfunction(self.job):
            raise wrong("job", "calling a generator runs nothing. Give a plain function.")
        self._takes_log = _takes_log(self.job)

    def run(self, occasion: Occasion) -> str | None:
        result = self.job(occasion.log) if self._takes_log else self.job()
        if inspect.isawaitable(result):
            # `wait_for` makes a coroutine of any awaitable.
            result = asyncio.run(asyncio.wait_for(result, None))
        return result if isinstance(result, str) else None


def _takes_log(function: Function) -> bool:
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
    raise wrong("job", f"it takes {signature}, and must take the log or nothing.")


KINDS: dict[str, type[Kind]] = {
    kind.__name__.lower(): kind
    for kind in (Refresh, Compact, Report, Backup, Verify, Retention, Otlp, Resume, Alert)
}
