import csv
import io
import shlex

import pytest
from rich.cells import cell_len

import kernel
from kernel import Reply, ToolCall, ToolResult, Usage, UserTurn
from tests.projections.reports.stories import day, used


@pytest.fixture
def ask(cli, path):
    with kernel.open(path) as log:
        priced = Reply("없습니다", model="gpt-4o", usage=Usage(1000, 100))
        log.session("재고 문의", user="kim").append(
            UserTurn("4471 있어?", {"prompt": "v7"}), *used("재고", "Error: 4471 없음"), priced
        )
        log.session("-odd").append(
            UserTurn("=HYPERLINK(1);+2 \x1b[31m[bold]"),
            Reply("", model="our-own", usage=Usage(5, 5)),
            *used("@cmd", "Error: \x1b[2Jgone"),
            *used("lookup", "not found"),
            at=day(1),
        )
        log.session("steps").append(ToolCall("read", {}), ToolResult(error="x", origin="run.log:3"))
    return lambda *arguments: cli(*arguments, "--log", path)


def test_json_has_the_promised_keys(ask):
    assert ask("sessions", "--json").json[0].keys() >= {
        "session",
        "user",
        "events",
        "runs",
        "status",
    }
    runs = ask("runs", "--json").json
    counts = [runs[key] for key in ("total", "completed", "failed", "unfinished", "tool_calls")]
    assert counts == [2, 1, 0, 1, 4]
    failures = ask("failures", "--json", "--tag", "prompt=v7").json
    (group,) = failures["groups"]
    assert failures["by_kind"]["tool_error"] == group["count"] == 1
    assert (group["kind"], group["tool"], group["pattern"]) == (
        "tool_error",
        "재고",
        "Error: <n> 없음",
    )
    assert (group["examples"][0]["session"], group["examples"][0]["seq"]) == ("재고 문의", 3)
    usage = ask("usage", "--json", "--user", "kim").json
    totals = [usage[key] for key in ("input", "output", "cached", "reasoning", "cost")]
    assert totals == [1000, 100, 0, 0, 0.0035]


def test_each_example_pastes_into_a_shell(ask, cli):
    printed = ask("failures").out
    commands = [line for line in printed.splitlines() if "kernel replay" in line]
    assert len(commands) == 3
    assert "at run.log:3" in printed
    for command in commands:
        assert "✗" in cli(*shlex.split(command)[1:]).out


def test_korean_lines_up(ask):
    header, *rows = ask("sessions").out.splitlines()
    starts = {cell_len(row[: row.index(" 20") + 1]) for row in rows}
    assert starts == {header.index("last active")}


@pytest.mark.parametrize("report", ["runs", "failures", "usage"])
def test_stored_text_acts_on_no_terminal_and_no_spreadsheet(ask, report):
    text = ask(report, "--csv").out
    assert "\x1b" not in text + ask(report).out
    header, *rows = csv.reader(io.StringIO(text))
    assert rows
    assert all(len(row) == len(header) for row in rows)
    cells = [part for row in rows for cell in row for part in cell.split(";")]
    assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]


def test_unknown_cost_is_said_to_be_unknown(ask):
    printed = ask("usage", "--by", "run").out
    assert "$0.0035 + unknown" in printed
    assert "No price is known for our-own." in printed


def test_a_pattern_adds_to_what_counts_as_an_error(ask):
    assert ask("failures", "--json", "--error-pattern", "^not found").json["total"] == 4


def test_a_report_can_be_of_one_session_or_of_those_to_resume(ask):
    assert ask("runs", "재고 문의", "--json").json["total"] == 1
    assert "Did you mean steps?" in ask("runs", "stepz").err
    assert [row["session"] for row in ask("sessions", "--unfinished", "--json").json] == ["-odd"]


@pytest.mark.parametrize(
    "wrong",
    ["runs --csv --json", "failures --error-pattern (", "usage --by week", "runs --since soon"],
)
def test_wrong_usage_is_one_line_and_exit_2(cli, wrong):
    printed = cli(*wrong.split())
    assert (printed.code, printed.err.count("\n")) == (2, 1)


@pytest.mark.parametrize("report", ["sessions", "runs", "failures", "usage"])
def test_an_empty_log_is_reported_and_a_missing_one_is_not_made(cli, path, report):
    assert cli(report, "--log", path).code == 1
    assert not path.exists()
    kernel.open(path).close()
    assert cli(report, "--log", path).out.startswith(("No ", "0 runs"))


def test_usage_can_begin_with_the_dearest_run(ask):
    def first(*options):
        return ask("usage", "--by", "run", "--json", *options).json["rows"][0]["session"]

    assert (first(), first("--sort", "cost")) == ("-odd", "재고 문의")


def test_report_writes_the_page_and_gives_its_totals(cli, log, target, tmp_path):
    for name in ("kim", "lee"):
        log.session(name, user=name).user("안녕하세요")
        log.session(name).reply("네", usage={"input": 10, "output": 2})
    out = tmp_path / "new" / "page.html"
    totals = cli("report", "--out", out, "--user", "kim", "--log", target, "--json").json
    assert [totals[key] for key in ("runs", "input", "output", "cost")] == [1, 10, 2, None]
    assert "user kim" in out.read_text("utf-8")
    assert "session lee" in cli("report", "lee", "--out", "-", "--log", target).out


def test_report_neither_creates_nor_overwrites_a_log(cli, path, tmp_path):
    assert cli("report", "--out", tmp_path / "page.html", "--log", path).code == 1
    assert list(tmp_path.iterdir()) == []
    kernel.open(path).close()
    assert "the log itself" in cli("report", "--out", path, "--log", path).err
