from .contexts.assembly import Context
from .contexts.compact import SUMMARY_PROMPT, acompact, compact
from .contexts.context import acontext, context
from .contexts.explain import explain
from .contexts.shorten import ResultTools, result_tools
from .conversation import Conversation, Repair, history
from .derived import Totals, refresh
from .exports import export
from .jobs.scheduler import schedule
from .memory.notes import ListedNote, notes
from .memory.search import Hit, search
from .memory.tools import MemoryTools, memory_tools
from .reports.compare import Comparison, compare
from .reports.failures import FailureGroup, Failures, failures
from .reports.runs import RunInfo, Runs, SessionInfo, runs, sessions
from .reports.usage import UsageReport, usage
from .reruns.rerun import Changes, Rerun, rerun
from .stored import Projection
from .unattended.resume import Resumed, aresume, resume
from .unattended.status import Status, status
from .web.report import report

__all__ = [
    "SUMMARY_PROMPT",
    "Changes",
    "Comparison",
    "Context",
    "Conversation",
    "FailureGroup",
    "Failures",
    "Hit",
    "ListedNote",
    "MemoryTools",
    "Projection",
    "Repair",
    "Rerun",
    "ResultTools",
    "Resumed",
    "RunInfo",
    "Runs",
    "SessionInfo",
    "Status",
    "Totals",
    "UsageReport",
    "acompact",
    "acontext",
    "aresume",
    "compact",
    "compare",
    "context",
    "explain",
    "export",
    "failures",
    "history",
    "memory_tools",
    "notes",
    "refresh",
    "report",
    "rerun",
    "result_tools",
    "resume",
    "runs",
    "schedule",
    "search",
    "sessions",
    "status",
    "usage",
]
