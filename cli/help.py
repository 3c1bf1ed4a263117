"""`kernel --help`, with the commands grouped by job."""

from typing import Any

from typer.core import TyperGroup

JOBS = {
    "Record": "capture proxy import",
    "See what happened": "view replay tail sessions search context explain",
    "Ask how it is going": "status runs failures usage compare score report",
    "Resume and steer": "pending settle fork compact notes mcp",
    "Test, and send elsewhere": "rerun export otlp",
    "Look after the log": "verify backup restore recover erase copy jobs",
}


class ByJob(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return " ".join(JOBS.values()).split()

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        room = formatter.width - width - 4
        for job, names in JOBS.items():
            rows = [(name, self.commands[name]) for name in names.split()]
            with formatter.section(job):
                formatter.write_dl([(n.ljust(width), c.get_short_help_str(room)) for n, c in rows])
