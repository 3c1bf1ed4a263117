import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "chat_service.py"


def test_it_answers_a_double_send_once_and_refunds_after_the_approval(
    tmp_path, monkeypatch, capsys, cli
):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out.splitlines() == [
        "A person has to approve this.",
        str(["It is waiting for approval."] * 2),
        "  (refunding A-7)",
        "Your refund is through.",
    ]
    assert cli("usage", "--json").json["replies"] == 3
