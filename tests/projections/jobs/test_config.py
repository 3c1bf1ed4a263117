import re

import pytest

import kernel
import projections

HOURLY = {"every": "1h"}


def two_arguments(one, two):
    raise AssertionError


async def later(text):
    raise AssertionError


@pytest.mark.parametrize(
    ("name", "table", "key"),
    [
        ("refresh", {}, ""),
        ("refresh", {"every": "1h", "cron": "* * * * *"}, ""),
        ("refresh", "1h", ""),
        ("refresh", print, ""),
        ("compcat", HOURLY, ""),
        ("refresh", {"evry": "1h"}, ".evry"),
        *[
            ("refresh", {"every": bad}, ".every")
            for bad in ("soon", "0s", "-1m", 5, "9" * 400 + "d")
        ],
        *[
            ("refresh", {"cron": bad}, ".cron")
            for bad in ("* * *", "61 * * * *", "0 0 30 2 *", "0 0 * * 8", "*/0 * * * *", 5)
        ],
        *[
            ("refresh", {"cron": "@daily", "timezone": bad}, ".timezone")
            for bad in ("Mars/Base", "", "Asia", "../x", 9, [])
        ],
        ("refresh", {**HOURLY, "timezone": "UTC"}, ".timezone"),
        ("refresh", {**HOURLY, "over": 5}, ".over"),
        *[("compact", {**HOURLY, "over": bad}, ".over") for bad in ("8000", True, 0, 1.5)],
        ("compact", {**HOURLY, "over": 100, "keep": 100}, ".keep"),
        ("compact", {**HOURLY, "summarize": later}, ".summarize"),
        ("report", {**HOURLY, "out": "."}, ".out"),
        ("weekly", {**HOURLY, "job": "report.", "out": "week.html"}, ".job"),
        ("report", {**HOURLY, "since": "lately"}, ".since"),
        ("report", {**HOURLY, "user": 7}, ".user"),
        ("report", {**HOURLY, "tags": "v7"}, ".tags"),
        ("backup", {**HOURLY, "keep": 0}, ".keep"),
        ("backup", {**HOURLY, "path": 3}, ".path"),
        ("retention", HOURLY, ".before"),
        *[("retention", {**HOURLY, "before": bad}, ".before") for bad in (90, "0d", "2999-01-01")],
        *[
            ("mine", {**HOURLY, "job": bad}, ".job")
            for bad in ("bakup", "no_such_module:f", "os:nothing", "os:sep", [], two_arguments)
        ],
    ],
)
def test_a_wrong_job_is_refused_by_key_before_anything_is_written(name, table, key):
    with kernel.open(":memory:") as log:
        with pytest.raises(kernel.InvalidInput, match=f"^{re.escape(f'jobs.{name}{key}')}: "):
            projections.schedule(log, {"verify": HOURLY, name: table})
        assert list(log.read()) == []


@pytest.mark.parametrize(
    ("name", "table", "said"),
    [
        ("compact", {"ovr": 1}, 'ovr: this job has no such key. Did you mean "over"?'),
        ("compact", {"over": 0}, "over: Expected `int` >= 1."),
        ("retention", {}, 'before: it is required. before = "90d" erases sessions idle that long.'),
        (
            "backup",
            {"path": "s3://x"},
            "path: 's3://x' is not a path. Give one such as \"backups\".",
        ),
        ("alert", {"to": [7]}, "to: Expected `str`, got `int`. Give a list of Apprise's URLs"),
    ],
)
def test_a_refusal_says_what_is_wanted(name, table, said):
    with kernel.open(":memory:") as log, pytest.raises(kernel.InvalidInput) as refused:
        projections.schedule(log, {name: HOURLY | table})
    assert str(refused.value).startswith(f"jobs.{name}.{said}")


@pytest.mark.parametrize(
    "jobs", [{}, None, ["refresh"], {"": HOURLY}, {"a\0": HOURLY}, {1: HOURLY}]
)
def test_jobs_are_a_table_of_named_tables(jobs):
    with kernel.open(":memory:") as log, pytest.raises(kernel.InvalidInput, match=r"^jobs"):
        projections.schedule(log, jobs)


def test_jobs_need_a_log_that_can_be_written(path):
    with kernel.open(path) as log, pytest.raises(kernel.InvalidInput, match="Session"):
        projections.schedule(log.session(), {"refresh": HOURLY})
    with kernel.open(path, read_only=True) as log, pytest.raises(kernel.ReadOnlyLog):
        projections.schedule(log, {"refresh": HOURLY})
