import subprocess
import sys


def test_no_summary_of_a_command_is_cut_short(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = cli("--help").out.splitlines()
    assert [line for line in lines if line.startswith("  ") and line.endswith("...")] == []


def test_help_does_not_load_what_only_some_commands_need():
    program = "import sys, kernel_cli.main as m; m.run(['--help']); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()

    slow = {"sqlalchemy", "kernel.capture", "projections.contexts", "projections.reruns"}
    assert "kernel_cli.rerun" in loaded
    assert slow.isdisjoint(loaded)
