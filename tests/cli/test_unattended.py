import os
import shlex
import signal
import sys

import pytest

import kernel
from cli.main import run
from tests import processes
from tests.processes import noted, until
from tests.projections.unattended.stories import failed, killed, serve


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Writes a config, and a module beside it, away from the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (folder := tmp_path / "etc").mkdir()

    def write(text, module=""):
        (folder / "chores.py").write_text(module)
        (folder / "kernel.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return folder / "kernel.toml"

    yield write
    sys.modules.pop("chores", None)


def test_once_runs_what_is_due_and_list_tells_of_it(cli, config, target):
    file = config(
        '[jobs.broken]\nevery = "1h"\njob = "chores:fail"\n'
        '[jobs.report]\ncron = "0 9 29 2 *"\ntimezone = "Asia/Seoul"\n',
        "def fail(): raise OSError('no \\x1b[31m room')",
    )
    options = "--config", file, "--log", target
    assert [job["status"] for job in cli("jobs", "list", *options, "--json").json] == [None, None]
    first = cli("jobs", "run", "--once", *options, "--json")
    assert (first.code, [line["status"] for line in first.lines]) == (1, ["failed", "ok"])
    assert (file.parent / "report.html").exists()
    again = cli("jobs", "run", "--once", *options)
    assert (again.code, again.out, again.err) == (0, "", "No job is due.\n")
    listed = cli("jobs", "list", *options, "--json").json
    assert listed[1]["next"].endswith("-02-29T00:00:00Z")
    assert cli("jobs", "list", "--log", target, "--json").json == listed
    assert "OSError: no \\x1b[31m room" in cli("jobs", "list", *options).out


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('[jobs.compact]\nevery = "15m"\novr = 1', "jobs.compact.ovr: this job has no such key"),
        ('[job.compact]\nevery = "15m"', "job: there is no such key"),
        ("", "jobs: give a table"),
        ("[jobs.compact", "not TOML"),
        (b"\xff\xfe", "not TOML"),
        pytest.param("a = " + "[" * 5000, "not TOML", id="deep"),
        pytest.param("#" * 2**21, "too large", id="large"),
    ],
)
def test_a_wrong_config_is_one_line_and_creates_no_log(cli, config, path, text, said):
    printed = cli("jobs", "run", "--config", config(text), "--log", path)
    assert (printed.code, printed.err.count("\n")) == (1, 1)
    assert said in printed.err
    assert not path.exists()


def test_a_missing_config_is_named(cli, config):
    assert "There is no kernel.toml" in cli("jobs", "run").err


@pytest.mark.posix("SIGTERM")
@pytest.mark.parametrize("mode", [[], ["--once"]])
def test_sigterm_lets_the_running_job_finish(cli, config, path, tmp_path, mode):
    file = config(
        '[jobs.slow]\nevery = "1h"\njob = "chores:slow"',
        "import os\nfrom tests.processes import note, until\n"
        "def slow(): note('began', 1); until(lambda: os.path.exists('go'))",
    )
    arguments = ["jobs", "run", "--config", str(file), "--log", str(path), *mode]
    pid = processes.start(lambda: os._exit(run(arguments)))
    until(lambda: noted(tmp_path / "began"))
    os.kill(pid, signal.SIGTERM)
    assert cli("jobs", "list", "--log", path, "--json").json[0]["status"] == "running"
    (tmp_path / "go").touch()
    assert processes.wait(pid) == 0
    assert cli("jobs", "list", "--log", path, "--json").json[0]["status"] == "ok"


def test_status_offers_steps_that_work_as_they_are(path, cli):
    with kernel.open(path) as log:
        serve(log.session("done"), "Refund")
        calm = cli("status", "--log", path)
        assert (calm.code, calm.out) == (0, "Nothing needs a person.\n")
        serve(log.session("my chat"), "Refund", hold=["refund"])
        failed(log.session("broken"), ValueError("Oops"))
    killed(path, "dead", "tool")
    assert cli("status", "--log", path, "--json").json["crashed"][0]["session"] == "dead"
    printed = cli("status", "--log", path)
    assert printed.code == 1 and "--output" not in printed.out
    commands = [shlex.split(line)[1:] for line in printed.out.splitlines() if "    kernel " in line]
    assert [words[0] for words in commands] == ["settle", "settle", "pending", "replay", "failures"]
    assert {cli(*words).code for words in commands if "--deny" not in words} == {0}
