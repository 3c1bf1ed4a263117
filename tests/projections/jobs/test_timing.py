from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from projections.jobs.config import specs_of
from projections.jobs.ledger import JobRun, Schedule

NOON = datetime(2026, 3, 2, 12, tzinfo=UTC)  # a Monday


def timing(**table):
    return specs_of({"refresh": table}, Path())[0].timing


def times(cron, start, count, zone="UTC"):
    rule, found = timing(cron=cron, timezone=zone), []
    at = datetime.fromisoformat(start).astimezone(UTC)
    for _ in range(count):
        at = rule.following(at, at)
        found.append(f"{at.astimezone(ZoneInfo(zone)):%a %d %H:%M %Z}")
    return found


@pytest.mark.parametrize(
    ("weekday", "days"),
    [
        ("0", "Sun Sun Sun"),
        ("7", "Sun Sun Sun"),
        ("1", "Mon Mon Mon"),
        ("5-7", "Fri Sat Sun"),
        ("mon-wed", "Tue Wed Mon"),
        ("*/3", "Wed Sat Sun"),
    ],
)
def test_weekdays_are_those_of_crontab(weekday, days):
    assert [at[:3] for at in times(f"0 9 * * {weekday}", NOON.isoformat(), 3)] == days.split()


def test_a_day_of_the_month_or_a_weekday_is_enough():
    found = times("0 0 4 * 5", NOON.isoformat(), 3)
    assert [at[:6] for at in found] == ["Wed 04", "Fri 06", "Fri 13"]


def test_a_time_is_in_its_zone():
    assert timing(cron="0 9 * * *", timezone="Asia/Seoul").first(NOON) == NOON + timedelta(hours=12)


def test_a_time_that_the_clocks_skip_comes_just_after():
    found = times("30 2 * * *", "2026-03-07T12:00Z", 2, "America/New_York")
    assert found == ["Sun 08 03:00 EDT", "Mon 09 02:30 EDT"]


def test_a_time_that_the_clocks_repeat_comes_once():
    found = times("30 1 * * *", "2026-10-31T12:00Z", 2, "America/New_York")
    assert found == ["Sun 01 01:30 EDT", "Mon 02 01:30 EST"]
    assert times("30 1 * * *", "2026-11-01T01:10-05:00", 1, "America/New_York") == found[1:]


def test_an_hourly_job_runs_in_both_of_the_repeated_hours():
    found = times("0 * * * *", "2026-11-01T00:30-04:00", 3, "America/New_York")
    assert [at[7:] for at in found] == ["01:00 EDT", "01:00 EST", "02:00 EST"]


def test_an_interval_does_not_drift_but_starts_afresh_after_a_long_delay():
    rule, hour = timing(every="1h"), timedelta(hours=1)
    assert rule.following(NOON, NOON + hour / 10) == NOON + hour
    assert rule.following(NOON, NOON + 5.9 * hour) == NOON + 6.9 * hour


def test_a_clock_that_was_far_ahead_does_not_hold_a_job_back():
    future = NOON + timedelta(days=400)
    assert Schedule(timing(every="1h"), NOON).next_due(JobRun(1, future, future), NOON) == NOON
