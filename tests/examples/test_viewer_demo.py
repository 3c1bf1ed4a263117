import runpy
from pathlib import Path

import kernel
import projections


def test_the_demo_has_a_shortened_result_and_a_held_call(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    demo = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "viewer_demo.py"))
    with kernel.open(":memory:") as log:
        demo["past_weeks"](log)
        demo["support"](log)
        chat = log.session("support-42")
        assert "shortened" in {part.fate for part in projections.explain(chat, 10).parts}
        assert [call.held for call in chat.pending()] == [True]
