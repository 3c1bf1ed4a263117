"""What is read from a log: history, context, reports, memory and jobs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .compaction.receipt import explain as explain
    from .compaction.summary import SUMMARY_PROMPT as SUMMARY_PROMPT
    from .compaction.summary import compact as compact
    from .compaction.window import Context as Context
    from .compaction.window import context as context
    from .conversation import Conversation as Conversation
    from .conversation import history as history
    from .custom import Projection as Projection
    from .exports import export as export
    from .jobs import schedule as schedule
    from .memory.model_tools import MemoryTools as MemoryTools
    from .memory.model_tools import memory_tools as memory_tools
    from .memory.note_list import ListedNote as ListedNote
    from .memory.note_list import notes as notes
    from .memory.recall import Hit as Hit
    from .memory.recall import search as search
    from .refreshing import Totals as Totals
    from .refreshing import refresh as refresh
    from .reports.failure_groups import FailureGroup as FailureGroup
    from .reports.failure_groups import Failures as Failures
    from .reports.failure_groups import failures as failures
    from .reports.run_counts import RunInfo as RunInfo
    from .reports.run_counts import Runs as Runs
    from .reports.run_counts import runs as runs
    from .reports.session_list import SessionInfo as SessionInfo
    from .reports.session_list import sessions as sessions
    from .reports.token_usage import UsageReport as UsageReport
    from .reports.token_usage import usage as usage

# Loaded on first use, so that an agent does not pay at start-up for reports and schedules.
_HOMES = {
    "Context": "compaction.window",
    "Conversation": "conversation",
    "FailureGroup": "reports.failure_groups",
    "Failures": "reports.failure_groups",
    "Hit": "memory.recall",
    "ListedNote": "memory.note_list",
    "MemoryTools": "memory.model_tools",
    "Projection": "custom",
    "RunInfo": "reports.run_counts",
    "Runs": "reports.run_counts",
    "SUMMARY_PROMPT": "compaction.summary",
    "SessionInfo": "reports.session_list",
    "Totals": "refreshing",
    "UsageReport": "reports.token_usage",
    "compact": "compaction.summary",
    "context": "compaction.window",
    "explain": "compaction.receipt",
    "export": "exports",
    "failures": "reports.failure_groups",
    "history": "conversation",
    "memory_tools": "memory.model_tools",
    "notes": "memory.note_list",
    "refresh": "refreshing",
    "runs": "reports.run_counts",
    "schedule": "jobs",
    "search": "memory.recall",
    "sessions": "reports.session_list",
    "usage": "reports.token_usage",
}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
