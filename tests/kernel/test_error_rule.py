import json

import pytest

import kernel
import projections
from kernel import ToolResult, import_files
from projections.reports.patterns import result_message

MCP = {"content": [{"type": "text", "text": "The shed is shut"}]}
# Each with the message that the reports give for it.
ERRORS = [
    ("An error occurred while running the tool.", None),
    ("Tool 'find' failed after 2 attempts with ValueError: no B8. Please try again.", None),
    ("No such order\n\nFix the errors and try again.", "No such order"),
    ({**MCP, "isError": True}, "The shed is shut"),
    ({**MCP, "is_error": True}, "The shed is shut"),
    ({"success": False, "message": "No seat"}, "No seat"),
    ({"status": "error", "detail": "No seat"}, "No seat"),
    ({"returncode": -9, "stderr": "Killed"}, "Killed"),
    ({"exit_code": 1, "stdout": "a\nFAILED b\ndone"}, "FAILED b"),
    ({"output": "x: not found", "metadata": {"exit_code": 127}}, "x: not found"),
    ([{"stdout": "", "stderr": "no file", "outcome": {"type": "exit", "exit_code": 2}}], "no file"),
    ("Exit code: 1\nOutput:\nno glue", "no glue"),
    ("building\nno glue\nProcess exited with code 2", "no glue"),
    ("Command failed with exit code 1: no glue", None),
    ("CompletedProcess(args=[PosixPath('x')], returncode=2, stderr=b'no glue')", "no glue"),
    ("[ERROR] no disk", None),
    ("오류: 재고가 없습니다", None),
    ("오류가 발생했습니다", None),
    ("오류: 0으로 나눌 수 없습니다", None),
    ("エラー: 0で割れません", None),
    ("❌ 오류: 연결 실패", None),
    ("错误：无法连接", None),
    ("エラー: 読めません", None),
]
FINE = [
    {**MCP, "isError": False},
    {"success": True, "errors": 0},
    {"order": 7, "status": "failed"},
    {"job": {"status": "error"}},
    [{"job": 1, "exit_code": 2}],
    {"exit_code": 1, "stdout": "", "stderr": "\n", "command": "grep kale"},
    {"exit_code": None, "stdout": "still running"},
    "Exit code: 1\nWall time: 0.1 seconds\nOutput:\n",
    "Exit code: 0\nOutput:\nexit code 2",
    "Exit code 2 means a wrong argument.",
    "Errors: 0",
    "Error count: 0",
    "오류: 0건",
    "오류: 없습니다",
    "エラー：0件",
    "CompletedProcess(args=['grep'], returncode=1, stdout=b'', stderr=b'')",
    "실패: 없음",
    "오류 없이 끝났습니다",
    "실패의 기술",
    "{'success': ",
    "",
]


def spellings(output):
    return [output] if isinstance(output, str) else [output, json.dumps(output)]


@pytest.mark.parametrize(("output", "message"), ERRORS)
def test_an_error_is_counted_with_its_cause(output, message):
    for spelt in spellings(output) + [str(output)] * isinstance(output, dict):
        assert ToolResult(spelt).failed
        assert result_message(ToolResult(spelt)) == (message or output)


def test_an_error_in_colour_is_one():
    assert ToolResult("\x1b[1;31merror\x1b[0m: no glue").failed


@pytest.mark.parametrize("output", FINE)
def test_what_only_mentions_an_error_is_none(output):
    assert not any(ToolResult(spelt).failed for spelt in spellings(output))


@pytest.mark.parametrize("name", ["mcp-is-error", "exit-codes", "errors-in-other-languages"])
def test_the_errors_in_awkward_files(corpus, name):
    folder = corpus / "faults" / "files"
    expected = json.loads((folder / "expected.json").read_bytes())[f"{name}.json"]
    with kernel.open(":memory:") as log:
        import_files(log, folder / f"{name}.json")
        assert (
            sum(run.tool_errors for run in projections.runs(log).latest) == expected["tool_errors"]
        )
