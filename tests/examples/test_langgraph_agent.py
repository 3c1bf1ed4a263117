import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "langgraph_agent.py"


def test_a_second_start_goes_on_with_the_thread(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for turns in (1, 2):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        assert capsys.readouterr().out.count("Assistant: The warehouse says") == turns
