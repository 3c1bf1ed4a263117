import signal
import subprocess
import sys
from pathlib import Path

import pytest

import kernel
import projections
from tests.agents import explained, of
from tests.provider import Provider, says

EXAMPLES = Path(__file__).parents[2] / "examples" / "plain"
QUESTIONS = ["Where is order 7?", "And 8?", "고마워요", "Bye"]


@pytest.fixture
def provider(monkeypatch):
    with Provider() as server:
        for name in ("OPENAI", "ANTHROPIC", "GOOGLE_GEMINI"):
            monkeypatch.setenv(f"{name}_BASE_URL", server.url)
            monkeypatch.setenv(f"{name.removeprefix('GOOGLE_')}_API_KEY", "header-only-key")
        monkeypatch.setattr(sys, "path", list(sys.path))
        monkeypatch.setattr(sys, "argv", list(sys.argv))
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "format", "key"),
    [
        ("openai_list", "openai", "messages"),
        ("anthropic_tools", "anthropic", "messages"),
        ("gemini_text", "gemini", "contents"),
    ],
)
def test_a_tutorial_program_is_recorded_with_no_edit(cli, path, provider, name, format, key):
    script, tools = EXAMPLES / f"{name}.py", format == "anthropic"
    assert "kernel" not in script.read_text()
    for number, order in enumerate("78  "):
        provider.will(*[says(None, ("find_order", {"order": order}))] * (tools and number < 2))
        provider.will(f"Answer {number}")

    ran = cli("capture", "--log", path, script, input="\n".join(QUESTIONS) + "\n")

    assert (ran.code, ran.out.count("> Answer")) == (0, 4)
    with kernel.open(path) as log:
        (id,) = {record.session for record in log.read()}
        chat = log.session(id)
        assert [record.event.text for record in of(chat, kernel.UserTurn)] == QUESTIONS
        assert [r[key] for r in explained(chat, format)] == [r[key] for r in provider.requests]
        assert projections.usage(log).input == 10 * len(provider.requests)
        last = of(chat, kernel.Reply)[-1].seq
    assert f"kernel replay {id} --log" in ran.err
    replayed = cli("replay", "--log", path).out
    print(replayed, cli("explain", id, last, "--log", path).out, ran.err)
    assert replayed.count("completed") == replayed.count(" · model ") == 4
    assert ("tools=[find_order]" in replayed) == tools
    assert ("There is no order" in cli("failures", "--log", path).out) == tools
    assert "Settings: model=" in cli("explain", id, last, "--log", path).out


def test_arguments_threads_and_a_crash_are_passed_on(cli, path, provider, tmp_path):
    (script := tmp_path / "agent.py").write_text(
        "import sys, openai, concurrent.futures as f\n"
        "create = openai.OpenAI().chat.completions.create\n"
        "turn = {'role': 'user', 'content': ' '.join(sys.argv[1:])}\n"
        "f.ThreadPoolExecutor().submit(create, model='m', messages=[turn]).result()\n"
        "raise KeyError('order')\n"
    )
    provider.will(says(None, ("find", {})))
    ran = cli("capture", "--log", path, "--session", "s", script, "--log", "x", "-h")
    assert ran.code == 1
    assert "KeyError: 'order'" in ran.err and "runpy" not in ran.err
    with kernel.open(path) as log:
        assert of(log.session("s"), kernel.UserTurn)[0].event.text == "--log x -h"
        assert of(log.session("s"), kernel.Failure)[0].event.error_type == "KeyError"


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_signals_and_the_exit_code_are_the_scripts(path, tmp_path):
    (script := tmp_path / "agent.py").write_text(
        "import signal, sys\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))\n"
        "print('ready', flush=True)\nsys.stdin.read()\n"
    )
    command = [Path(sys.executable).with_name("kernel"), "capture", "--log", path, script]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(signal.SIGTERM)
        assert b"No call" in process.stderr.read()
        assert process.wait() == 7


def test_a_script_that_calls_no_known_sdk_is_pointed_to_the_relay(cli, path, tmp_path):
    (script := tmp_path / "agent.py").write_text("")
    printed = cli("capture", "--log", path, script)
    assert printed.code == 0 and "kernel capture -- COMMAND" in printed.err


def test_a_script_that_records_itself_is_not_said_to_have_left_nothing(cli, path, tmp_path):
    script = tmp_path / "own.py"
    script.write_text(
        "import kernel, sys\nwith kernel.open(sys.argv[1]) as log:\n    log.session().user('Hi.')\n"
    )
    assert "the log has new events" in cli("capture", "--log", path, script, path).err


def test_it_waits_for_a_thread_that_a_thread_of_the_script_starts(cli, path, tmp_path):
    script = tmp_path / "late.py"
    script.write_text(
        "from threading import Timer\n"
        "Timer(0.05, lambda: Timer(0.05, print, ['at last']).start()).start()\n"
    )
    assert cli("capture", "--log", path, script).out == "at last\n"


def test_a_script_knows_its_whole_path_and_its_threads_outlast_its_exit(
    cli, path, provider, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("late.py").write_text(
        "import os, sys, threading, openai\n"
        "os.chdir(os.path.dirname(__file__))\n"
        "request = {'model': 'm', 'messages': [{'role': 'user', 'content': 'Hi'}]}\n"
        "threading.Timer(0.05, openai.OpenAI().chat.completions.create, [], request).start()\n"
        "sys.exit(3)\n"
    )
    with pytest.raises(SystemExit, match="3"):
        cli("capture", "--log", path, "--session", "s", "late.py")
    with kernel.open(path) as log:
        assert of(log.session("s"), kernel.Reply)


def test_it_names_the_user_and_waits_for_a_pools_jobs(cli, path, provider, tmp_path):
    (script := tmp_path / "agent.py").write_text(
        "import time, openai, concurrent.futures as f\n"
        "create = openai.OpenAI().chat.completions.create\n"
        "turn = {'role': 'user', 'content': 'Harbour Lane'}\n"
        "pool = f.ThreadPoolExecutor(1)\n"
        "pool.submit(time.sleep, 0.1)\n"
        "pool.submit(create, model='m', messages=[turn], user='another')\n"
    )
    assert "Recorded 1 conversation" in cli("capture", "--log", path, "--user", "kim", script).err
    with kernel.open(path) as log:
        log.erase(user="kim")
        assert "Harbour Lane" not in repr(list(log.read()))
