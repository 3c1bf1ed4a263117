"""Every error that the kernel raises on purpose, and its logger.

An error says its cause and the next step. A log line never holds message text.
"""

from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .events import PendingCall


class KernelError(Exception):
    """The root of all our errors."""

    def __init__(self, message: str, **fields: object) -> None:
        super().__init__(message)
        self.__dict__.update(fields)


class InvalidInput(KernelError, ValueError):
    """An argument, event, payload or file that cannot be used. Nothing was written."""


class LimitExceeded(KernelError):
    """A run has reached one of its `Limits`, or an event or a name is too large to be written."""

    limit: float


class NotFound(KernelError):
    """The log, session or event that was asked for does not exist."""


class WrongUser(KernelError):
    """The session does not belong to the user who was named."""

    session: str


class Conflict(KernelError):
    """The session moved on since it was read. Nothing was added to its history."""

    session: str
    expected: int
    actual: int


class Busy(Conflict):
    """Another live worker is in a run of the session, or runs the call. Nothing was written."""


class OpenCalls(KernelError):
    """Tool calls have no result yet, so the model must not be called."""

    session: str
    calls: "list[PendingCall]"


class UncertainCall(KernelError):
    """A tool may have run, and nobody knows its outcome."""

    session: str
    calls: "list[PendingCall]"


class ToolFailed(KernelError):
    """`Session.call` found that this call has already ended in an error, or was denied."""

    session: str
    seq: int


class Diverged(KernelError, AssertionError):
    """A rerun left its recording at event `seq`. `field` names what differs, and `diff` how."""

    session: str
    seq: int
    field: str
    diff: str


class BudgetTooSmall(KernelError):
    """What a context must hold does not fit in its budget."""

    needed: int
    budget: int


class NoteRefused(KernelError):
    """A note holds a secret, is too long, or has no user to belong to."""


class MissingExtra(KernelError, ImportError):
    """A feature needs an optional dependency that is not installed."""

    extra: str


class StorageError(KernelError):
    """The database or the file system failed."""


class UnsupportedLog(StorageError):
    """The target is not one of our logs, or has a newer format. It was left untouched."""


class CorruptLog(StorageError):
    """The database is too damaged to use until it is recovered."""


class DiskFull(StorageError):
    """There is no room to write. The log is whole."""


class ReadOnlyLog(StorageError):
    """The log was opened read-only, or its file or folder cannot be written."""


class LockTimeout(StorageError):
    """Another writer held the log for longer than the timeout. Nothing was written."""


class ConnectionLost(StorageError):
    """The database server could not be reached."""


class ErasureIncomplete(StorageError):
    """Erased content may still be on the disk. Erasing again finishes the job."""


class DamageWarning(UserWarning):
    """A read met a damaged or missing event and went on without it."""


def missing_extra(extra: str, feature: str) -> MissingExtra:
    return MissingExtra(
        f'{feature} needs the "{extra}" extra. In a clone of agent-event-kernel, run: '
        f'pip install ".[{extra}]"',
        extra=extra,
    )


@cache
def logger() -> Any:
    # Importing structlog takes longer than opening a log, and most programs never need it.
    import logging

    import structlog

    standard = logging.getLogger("kernel")
    standard.addHandler(logging.NullHandler())
    return structlog.wrap_logger(
        standard,
        processors=[
            structlog.stdlib.filter_by_level,
            structlog.processors.KeyValueRenderer(key_order=["event"]),
        ],
        wrapper_class=structlog.stdlib.BoundLogger,
    )
