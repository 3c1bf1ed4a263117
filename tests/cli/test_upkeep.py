import pytest

import kernel
from tests.kernel.upkeep.samples import PAGE, overwrite, tamper, varied


@pytest.fixture
def run(cli, path):
    varied(path)
    return lambda *arguments, **options: cli(*arguments, "--log", path, **options)


def test_verify_prints_a_digest_that_it_can_check_later(run):
    digest = run("verify").out.split()[-1]
    assert run("verify", "--against", digest).code == 0
    assert run("verify", "--against", "1-" + "0" * 64).code == 1
    result = run("verify", "--json").json
    assert (result["ok"], result["events"], result["problems"]) == (True, 52, [])


def test_verify_names_the_event_and_recover_says_what_was_lost(run, path):
    assert "Nothing was changed" in run("recover").out
    tamper(path, "UPDATE events SET body = '{}' WHERE position = 2")
    failed = run("verify")
    assert (failed.code, failed.out.split("\n")[0]) == (
        1,
        'Session "kim-1", event 2: not as written.',
    )
    assert run("verify", "--json").json["problems"][0]["seq"] == 2
    recovered = run("recover")
    assert recovered.code == 0
    assert 'Session "kim-1", event 2: lost' in recovered.out
    assert (run("verify").code, "event 2: lost" in run("verify").out) == (0, True)


def test_verify_answers_in_json_for_a_file_that_cannot_be_opened(run, path):
    overwrite(path, 0, bytes(PAGE))
    assert "kernel recover" in run("verify").err
    failed = run("verify", "--json")
    assert (failed.code, failed.json["ok"]) == (1, False)
    assert run("recover", "--json").json["events"] == 52


def test_backup_makes_a_log_and_will_not_replace_it(run, cli, tmp_path):
    assert run("backup", tmp_path / "copy.db", "--json").json["events"] == 52
    assert cli("verify", "--log", tmp_path / "copy.db").code == 0
    assert run("backup", tmp_path / "copy.db").code == 1


@pytest.mark.parametrize("answer", ["", "n\n", "\n"])
def test_erase_shows_what_would_go_and_needs_a_yes(run, answer):
    refused = run("erase", "--user", "kim", input=answer)
    assert refused.code == 1
    assert "Would erase 29 events (summaries: 1, notes: 1) in 2 sessions" in refused.err
    assert run("erase", "--user", "kim", "--dry-run", "--json").json["events"] == 29
    assert "Erased 29 events" in run("erase", "--user", "kim", input="y\n").out
    assert "Nothing to erase" in run("erase", "--user", "kim").out


def test_erase_points_out_quotes_and_backups(run, path):
    printed = run("erase", "--session", "kim-1", "--seq", 2, "--yes").out
    assert "kim-1 #4" in printed
    assert "Backups" in printed
    with kernel.open(path) as log:
        assert log.verify().erased == 3


@pytest.mark.parametrize(
    ("arguments", "code"),
    [((), 2), (("--seq", 1), 2), (("--before", "soon"), 2), (("kim",), 1), (("",), 1)],
)
def test_erase_refuses_what_it_cannot_be_sure_of(run, arguments, code):
    assert run("erase", *arguments, "--yes").code == code
    assert run("verify", "--json").json["erased"] == 1


@pytest.mark.parametrize(
    "command", [["verify"], ["recover"], ["backup", "x"], ["erase", "s", "-y"]]
)
def test_no_command_creates_a_log(cli, path, command):
    assert cli(*command, "--log", path).code == 1
    assert not path.parent.exists()
