import pytest

from projections.reports.figures import mentioned, stated


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("200,000 or 20만 or $1.2k", [200_000, 200_000, 1200]),
        ("1억 2천만 원, 3만5천원, 13만 3,096원", [120_000_000, 35_000, 133_096]),
        ("만 원짜리 한 장, 1.5 million, $3m", [10_000, 1_500_000, 3_000_000]),
        ("56478.5 일본 엔, 2.5%, $5", [56478.5, 2.5, 5]),
        ("3 bags on HAT139, May 20, 2024 at 10:30; 2026-03-01; 3월 15일", []),
        ("11. first\n12. second", []),
    ],
)
def test_quantities_are_read_as_people_write_them(text, values):
    assert [figure.value for figure in stated(text)] == values


def test_compact_json_backs_each_of_its_numbers():
    assert mentioned("[100,200]") >= {100, 200}
