"""Work on a schedule, claimed and recorded in the log itself."""

from .scheduler import schedule

__all__ = ["schedule"]
