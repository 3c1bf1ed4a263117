"""When a job is due: by interval, or by crontab line."""

from datetime import UTC, datetime, timedelta
from typing import TypeAlias
from zoneinfo import ZoneInfo

from cronsim import CronSim
from msgspec import Struct

_EARLIEST = timedelta(minutes=1)


class Every(Struct, frozen=True, tag="every"):
    """An interval, as it was written and in seconds."""

    text: str
    seconds: float

    def __str__(self) -> str:
        return f"every {self.text}"

    def first(self, scheduled: datetime) -> datetime:
        return scheduled

    def following(self, due: datetime, started: datetime) -> datetime:
        """Counted from when it was due, so that it does not drift, unless it was far too late."""
        interval = timedelta(seconds=self.seconds)
        return (due if started - due < interval / 2 else started) + interval

    @property
    def slack(self) -> timedelta:
        """System cron, on the same interval, comes a moment too soon every other time."""
        return min(timedelta(seconds=self.seconds / 20), _EARLIEST)


class Cron(Struct, frozen=True, tag="cron"):
    """A crontab line. APScheduler's own reading differs in weekdays and when clocks change."""

    line: str
    timezone: str

    def __str__(self) -> str:
        return f"{self.line} ({self.timezone})"

    def first(self, scheduled: datetime) -> datetime:
        zone = UTC if self.timezone == "UTC" else ZoneInfo(self.timezone)
        times = (at.astimezone(UTC) for at in CronSim(self.line, scheduled.astimezone(zone)))
        # In the hour that is repeated, the next time on the clock may have passed already.
        return next(at for at in times if at > scheduled)

    def following(self, due: datetime, started: datetime) -> datetime:
        return self.first(max(due, started))

    @property
    def slack(self) -> timedelta:
        return timedelta(0)


Timing: TypeAlias = Every | Cron
