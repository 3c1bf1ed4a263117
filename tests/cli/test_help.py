def test_no_summary_of_a_command_is_cut_short(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = cli("--help").out.splitlines()
    assert [line for line in lines if line.startswith("  ") and line.endswith("...")] == []
