from projections.wording import command_line, duration, percent


def test_a_share_that_is_nearly_all_or_none_does_not_read_as_that():
    shares = [0, 0.0001, 0.9996, 1]
    assert [*map(percent, shares)] == ["0.0%", "<0.1%", ">99.9%", "100.0%"]


def test_a_duration_that_rounds_up_changes_its_unit():
    assert [duration(0.9994), duration(0.9996)] == ["999 ms", "1.0 s"]


def test_korean_is_not_quoted_since_cmd_would_keep_the_quotes():
    assert command_line("replay", "상담/1", "--run", 2, log=None) == "kernel replay 상담/1 --run 2"
