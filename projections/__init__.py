"""What is read from a log: history, context, reports, memory and jobs."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .compaction.explaining import explain
    from .compaction.summary import SUMMARY_PROMPT, compact
    from .compaction.window import Context, context
    from .conversation import Conversation, Repair, history
    from .custom import Projection
    from .exports import export
    from .jobs import schedule
    from .memory.model_tools import MemoryTools, memory_tools
    from .memory.note_list import ListedNote, notes
    from .memory.recall import Hit, search
    from .refreshing import Totals, refresh
    from .reports.failure_groups import FailureGroup, Failures, failures
    from .reports.page import report
    from .reports.run_counts import RunInfo, Runs, runs
    from .reports.session_list import SessionInfo, sessions
    from .reports.token_usage import UsageReport, usage
else:
    from kernel.lazy import loader as _loader

    __getattr__ = _loader(
        __name__,
        {
            "Context": "compaction.window",
            "Conversation": "conversation",
            "FailureGroup": "reports.failure_groups",
            "Failures": "reports.failure_groups",
            "Hit": "memory.recall",
            "ListedNote": "memory.note_list",
            "MemoryTools": "memory.model_tools",
            "Projection": "custom",
            "Repair": "conversation",
            "RunInfo": "reports.run_counts",
            "Runs": "reports.run_counts",
            "SUMMARY_PROMPT": "compaction.summary",
            "SessionInfo": "reports.session_list",
            "Totals": "refreshing",
            "UsageReport": "reports.token_usage",
            "compact": "compaction.summary",
            "context": "compaction.window",
            "explain": "compaction.explaining",
            "export": "exports",
            "failures": "reports.failure_groups",
            "history": "conversation",
            "memory_tools": "memory.model_tools",
            "notes": "memory.note_list",
            "refresh": "refreshing",
            "report": "reports.page",
            "runs": "reports.run_counts",
            "schedule": "jobs",
            "search": "memory.recall",
            "sessions": "reports.session_list",
            "usage": "reports.token_usage",
        },
    )

__all__ = [
    "SUMMARY_PROMPT",
    "Context",
    "Conversation",
    "FailureGroup",
    "Failures",
    "Hit",
    "ListedNote",
    "MemoryTools",
    "Projection",
    "Repair",
    "RunInfo",
    "Runs",
    "SessionInfo",
    "Totals",
    "UsageReport",
    "compact",
    "context",
    "explain",
    "export",
    "failures",
    "history",
    "memory_tools",
    "notes",
    "refresh",
    "report",
    "runs",
    "schedule",
    "search",
    "sessions",
    "usage",
]


def __dir__() -> list[str]:
    return list(__all__)
