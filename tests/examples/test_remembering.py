import runpy
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "remembering.py"


def test_it_remembers_across_two_starts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for said in ("Pip or uv?", "Remember that this project uses uv", "Pip or uv?"):
        monkeypatch.setattr(sys, "argv", [EXAMPLE.name, said])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out.splitlines() == [
        "I know nothing yet.",
        "Saved.",
        "I know that this project uses uv.",
    ]
