import json

import pytest

import kernel
import projections
from tests.kernel.files.samples import STOCK, as_lines, save, talk


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_import_says_what_it_added_and_then_that_nothing_is_new(cli, tmp_path):
    save(tmp_path / "history.json", STOCK)
    assert cli("import", "history.json").out == 'Imported 7 events into session "history".\n'
    assert cli("import", "history.json").out.startswith("Nothing new.")


def test_standard_input_under_a_chosen_session_and_user(cli):
    data = as_lines(STOCK).encode("utf-16")
    done = cli("import", "-", "--session", "s", "--user", "kim", "--json", input=data)
    assert (done.json["sessions"], done.json["events"], done.json["skipped"]) == (1, 7, [])
    assert [(row["session"], row["user"]) for row in cli("sessions", "--json").json] == [
        ("s", "kim")
    ]


def test_a_loss_fails_the_command_and_under_strict_nothing_is_imported(cli, tmp_path):
    save(tmp_path / "a.jsonl", as_lines([*talk(1), 7, 8]))
    refused = cli("import", "a.jsonl", "--strict")
    assert (refused.code, refused.out) == (1, "")
    assert "a.jsonl, line 3" in refused.err and "a.jsonl, line 4" in refused.err
    done = cli("import", "a.jsonl", "--json")
    assert (done.code, done.json["events"], done.json["skipped"][0]["line"]) == (1, 3, 3)
    assert done.err.startswith("warning: skipped a.jsonl, line 3")


def test_a_missing_file_is_one_line_and_makes_no_log(cli, tmp_path):
    done = cli("import", "gone.json")
    assert (done.code, done.err.count("\n"), list(tmp_path.iterdir())) == (1, 1, [])


def test_the_failure_report_cites_the_file_and_line_of_a_run_log(cli, tmp_path):
    save(tmp_path / "run.log", "1단계 | list_dir | ok\n2단계 | read_file | failed\n")
    cli("import", "run.log")
    assert "run.log:2" in cli("failures").out
    assert cli("runs", "--json").json["tool_calls"] == 2


def test_date_places_an_event_log(cli):
    assert cli("import", "-", "--date", "1 March", input="21:35:12 user turn 1").code == 2
    cli("import", "-", "--date", "2026-03-01", input="21:35:12 user turn 1")
    assert cli("replay", "--json").lines[0]["at"].startswith("2026-03-01T21:35:12")


def test_export_of_a_session_and_of_the_whole_log(cli, tmp_path):
    cli("import", "-", "--session", "stock", input=as_lines(STOCK))
    assert cli("export", "stock", "--to", "openai").json == {"messages": STOCK}
    assert cli("export", "stock", "-o", "a.md", "--json").json["sessions"] == 1
    assert "## User" in (tmp_path / "a.md").read_text("utf-8")
    assert cli("import", "-", "--log", "new.db", input=cli("export").out).code == 0
    assert cli("export", "--log", "new.db").out == cli("export").out


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["stok"], 1, "Did you mean stock"),
        (["stock", "--to", "csv"], 2, "markdown"),
        (["--to", "openai"], 2, "name the session"),
        (["-o", "agent_data/log.db"], 1, "log itself"),
        (["stock", "-o", "agent_data"], 1, "is a folder"),
    ],
)
def test_a_wrong_export_says_why(cli, arguments, code, cause):
    cli("import", "-", "--session", "stock", input=as_lines(STOCK))
    done = cli("export", *arguments)
    assert (done.code, cause in done.err) == (code, True)


def test_every_awkward_file_of_the_corpus_gives_what_is_expected(cli, corpus):
    for name, expected in json.loads((corpus / "cases" / "expected.json").read_bytes()).items():
        log = ("--log", f"{name}.db")
        skipped = cli("import", corpus / "cases" / name, "--json", *log).json["skipped"]
        runs, shown = cli("runs", "--json", *log).json, cli("replay", "--full", *log).out
        kinds = cli("failures", "--json", *log).json["by_kind"]
        assert expected == {
            "why": expected["why"],
            "user_turns": runs["total"],
            "tool_calls": runs["tool_calls"],
            "tool_errors": kinds.get("tool_error", 0),
            "unanswered_calls": kinds.get("unanswered_call", 0),
            "keeps": [text for text in expected["keeps"] if text in shown],
            "warns": bool(skipped),
        }


@pytest.mark.parametrize("name", ["airline.jsonl", "korean.jsonl"])
def test_real_transcripts_give_their_counts_and_come_back_equal(cli, corpus, name):
    expected = json.loads((corpus / "data" / "expected.json").read_bytes())[name]
    done = cli("import", corpus / "data" / name, "--strict", "--json")
    assert done.json["sessions"] == expected["conversations"]
    runs, kinds = cli("runs", "--json").json, cli("failures", "--json").json["by_kind"]
    assert (runs["total"], runs["tool_calls"]) == (expected["user_turns"], expected["tool_calls"])
    assert kinds.get("tool_error", 0) == expected["error_results"]
    with kernel.open() as log:
        for original in map(json.loads, (corpus / "data" / name).read_bytes().splitlines()):
            conversation = projections.history(log.session(original["id"]))
            assert conversation.to("openai")["messages"] == original["messages"]
