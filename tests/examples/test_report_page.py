import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "report_page.py"


def test_the_example_writes_a_page_with_its_outage(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "Payment gateway timed out" in (tmp_path / "report.html").read_text("utf-8")
