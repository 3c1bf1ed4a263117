import pytest

from kernel import ToolResult
from projections.reports.patterns import pattern, result_message


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("total is $1,305.50, but paid 255.", "total is $<n>, but paid <n>."),
        ("no gift_card_8190333 for HAT139", "no <id> for <id>"),
        ("job 550e8400-e29b-41d4-a716-446655440000 died", "job <id> died"),
        ("reservation ZFAYXY not found in DNS", "reservation <id> not found in DNS"),
        ("can't open /var/x/y.txt: it's gone", "can't open <path>: it's gone"),
        (r"C:\Users\kim\a.txt or notes.md is missing", "<path> or <path> is missing"),
        ("read/write denied", "read/write denied"),
        ("KeyError: 'colour'", "KeyError: <value>"),
        ("품목 4471은 없고 '사과'는 품절", "품목 <n>은 없고 <value>는 품절"),
        ("GET https://a.example/b?c=1 took 2.5s", "GET <url> took <n>s"),
        ("S3Error: kim@example.com lacks [1, 2, 3]", "S3Error: <email> lacks [<n>]"),
    ],
)
def test_what_varies_is_masked(line, expected):
    assert pattern(line) == expected


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (ToolResult('Traceback (most recent call last):\n  File "a"\nOSError: x'), "OSError: x"),
        (ToolResult('{"error": "timer not set"}'), "timer not set"),
        (ToolResult({"error": True, "message": "no stock"}), "no stock"),
        (ToolResult({"error": {"code": 7, "message": "denied"}}), "denied"),
        (ToolResult({"error": {"code": "rate_limited"}}), "rate_limited"),
        (ToolResult("Error:\n  disk full\n  at line 3"), "Error: disk full"),
        (ToolResult(error="no answer", error_type="TimeoutError"), "TimeoutError: no answer"),
        (ToolResult(error=""), "(no message)"),
        (ToolResult(error="x" * 100_000), "x" * 199 + "…"),
    ],
    ids=range(9),
)
def test_the_line_that_says_why_is_found(result, expected):
    assert result_message(result) == expected
