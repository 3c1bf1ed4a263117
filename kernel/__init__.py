"""A durable, append-only event log for AI agents. Start with `kernel.open()`."""

from typing import TYPE_CHECKING

from .actions.runs import Run
from .errors import (
    BudgetTooSmall,
    Conflict,
    ConnectionLost,
    CorruptLog,
    DamageWarning,
    DiskFull,
    ErasureIncomplete,
    InvalidInput,
    KernelError,
    LimitExceeded,
    LockTimeout,
    MissingExtra,
    NoteRefused,
    NotFound,
    OpenCalls,
    ReadOnlyLog,
    StorageError,
    ToolFailed,
    UncertainCall,
    UnsupportedLog,
    WrongUser,
)
from .events import (
    Custom,
    Decision,
    Erased,
    Erasure,
    Event,
    Failure,
    Fork,
    Import,
    Instructions,
    Job,
    Media,
    Note,
    PendingCall,
    Record,
    Reply,
    Retraction,
    State,
    Summary,
    ToolCall,
    ToolResult,
    ToolStarted,
    Unknown,
    Usage,
    UserTurn,
)
from .log import Log, open
from .session import Session
from .tools.attempts import idempotency_key, repeatable

if TYPE_CHECKING:
    from .actions.notes import approve_note, correct_note, withdraw_note
    from .files import Imported, Skipped, export_log, import_files
    from .upkeep.copying import Copied, copy_log
    from .upkeep.results import Backup, ErasureReport, Problem, Verification
else:
    from .lazy import loader as _loader

    __getattr__ = _loader(
        __name__,
        {
            "Backup": "upkeep.results",
            "Copied": "upkeep.copying",
            "ErasureReport": "upkeep.results",
            "Imported": "files",
            "Problem": "upkeep.results",
            "Skipped": "files",
            "Verification": "upkeep.results",
            "approve_note": "actions.notes",
            "copy_log": "upkeep.copying",
            "correct_note": "actions.notes",
            "export_log": "files",
            "import_files": "files",
            "withdraw_note": "actions.notes",
        },
    )

__all__ = [
    "Backup",
    "BudgetTooSmall",
    "Conflict",
    "ConnectionLost",
    "Copied",
    "CorruptLog",
    "Custom",
    "DamageWarning",
    "Decision",
    "DiskFull",
    "Erased",
    "Erasure",
    "ErasureIncomplete",
    "ErasureReport",
    "Event",
    "Failure",
    "Fork",
    "Import",
    "Imported",
    "Instructions",
    "InvalidInput",
    "Job",
    "KernelError",
    "LimitExceeded",
    "LockTimeout",
    "Log",
    "Media",
    "MissingExtra",
    "NotFound",
    "Note",
    "NoteRefused",
    "OpenCalls",
    "PendingCall",
    "Problem",
    "ReadOnlyLog",
    "Record",
    "Reply",
    "Retraction",
    "Run",
    "Session",
    "Skipped",
    "State",
    "StorageError",
    "Summary",
    "ToolCall",
    "ToolFailed",
    "ToolResult",
    "ToolStarted",
    "UncertainCall",
    "Unknown",
    "UnsupportedLog",
    "Usage",
    "UserTurn",
    "Verification",
    "WrongUser",
    "approve_note",
    "copy_log",
    "correct_note",
    "export_log",
    "idempotency_key",
    "import_files",
    "open",
    "repeatable",
    "withdraw_note",
]


def __dir__() -> list[str]:
    return list(__all__)
