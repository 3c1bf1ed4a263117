"""Real programs behind the relay: `kernel proxy`, and `capture` and `rerun` of a command."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

import kernel
import projections
from tests.processes import until
from tests.provider import Provider, says, send_all_to

HERE = Path(__file__).parent
KERNEL = [sys.executable, "-c", "from kernel_cli.main import main; main()"]
# Posts each argument as a turn, or gets it if it is a path. It prints each reply or error.
ASKS = """
import gzip, json, os, sys, urllib.error, urllib.request
url, messages = os.environ["OPENAI_BASE_URL"], []
for text in sys.argv[1:]:
    messages.append({"role": "user", "content": text})
    body = json.dumps({"model": "m", "messages": messages}).encode()
    request = (url + text,) if text[0] == "/" else (url + "/chat/completions", body)
    try:
        got = urllib.request.urlopen(*request).read()
    except urllib.error.HTTPError as error:
        sys.exit(f"{error.code} {json.load(error)['error']['message']}")
    reply = json.loads(got if got[:1] == b"{" else gzip.decompress(got))
    messages += [choice["message"] for choice in reply.get("choices", ())]
    print(messages[-1]["content"])
"""
TURNS = ["Where is order 7?", "And order 8?"]


def python(source, *arguments):
    return ["--", sys.executable, "-S", "-c", source, *arguments]


@pytest.fixture
def provider(monkeypatch, path):
    with Provider() as server:
        send_all_to(server.url, monkeypatch)
        for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
            monkeypatch.setenv(name, "header-only-key")
        monkeypatch.setenv("KERNEL_LOG", str(path))
        yield server
        server.shutdown()


@pytest.fixture
def start(provider):
    """Start `kernel` as a process, apart from any terminal."""
    with ExitStack() as started:

        def start(*arguments):
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            command = [*KERNEL, *map(str, arguments)]
            process = subprocess.Popen(command, **pipes, encoding="utf-8", start_new_session=True)
            started.enter_context(process)
            started.callback(process.terminate)
            return process

        yield start


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def counts(path):
    """Of sessions, completed runs and input tokens."""
    with kernel.open(path) as log:
        sessions = {record.session for record in log.read()}
        return len(sessions), projections.runs(log).completed, projections.usage(log).input


def test_a_commands_input_output_and_exit_code_are_its_own(start):
    source = "import sys; print(sys.argv[1:], input()); print('oh', file=sys.stderr); sys.exit(7)"
    process = start("capture", *python(source, "--log", "--", "a b"))
    out, err = process.communicate("typed\n")
    assert (process.returncode, out, err[:3]) == (7, "['--log', '--', 'a b'] typed\n", "oh\n")
    assert "OPENAI_BASE_URL" in err


@pytest.mark.posix("signals")
@pytest.mark.parametrize(("name", "code"), [("SIGINT", 5), ("SIGTERM", 128 + signal.SIGTERM)])
def test_a_signal_reaches_the_command(start, name, code):
    source = "import signal as s, sys; s.signal(2, lambda *_: sys.exit(5)); print(flush=1); input()"
    process = start("capture", *python(source))
    process.stdout.readline()
    process.send_signal(getattr(signal, name))
    assert process.wait(30) == code


@pytest.mark.posix("terminals")
def test_ctrl_c_reaches_the_command_once(provider):
    source = """if True:
        import os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGUSR1])
        print("ready", flush=True)
        signal.sigwait([signal.SIGINT])
        os.kill(os.getppid(), signal.SIGUSR1)  # It comes back after any second SIGINT would.
        signal.sigwait([signal.SIGUSR1])
        os._exit(11 + len(signal.sigpending()))"""
    keyboard, terminal = os.openpty()
    program = [*KERNEL[:2], f"import os; os.login_tty(0); {KERNEL[2]}", "capture", *python(source)]
    with subprocess.Popen(program, stdin=terminal, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        assert os.read(keyboard, 5) == b"ready"
        os.write(keyboard, b"\x03")
        assert process.wait(30) == 11
    os.close(keyboard)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["capture", "--", "no-such-program"], "no-such-program is not a program"),
        (["rerun", "--", "no-such-program"], "no-such-program is not a program"),
        (["capture", "--tool", "refund", *python("")], "cannot guard"),
        (["capture", "--resume", *python("")], "cannot guard"),
        (["rerun", "--tool", "refund", *python("")], "cannot guard"),
    ],
)
def test_what_a_command_cannot_do_is_refused_before_it_starts(cli, provider, path, arguments, said):
    ran = cli(*arguments)
    assert (ran.code > 0, said in ran.err, path.exists()) == (True, True, False), ran.err


def test_a_command_goes_straight_to_the_relay_past_a_companys_proxy(cli, provider, monkeypatch):
    with Provider() as company:
        monkeypatch.setenv("http_proxy", company.url)
        monkeypatch.setenv("no_proxy", "localhost")
        send_all_to(provider.url.replace("127.0.0.1", "localhost"), monkeypatch)
        assert cli("capture", *python(ASKS, "Hello")).code == 0
        company.shutdown()
    assert (len(provider.requests), company.requests) == (1, [])


@pytest.mark.posix("signals")
def test_the_run_of_a_command_that_was_killed_has_crashed(cli, provider):
    provider.will(says(None, ("trace_parcel", {"order": "7"})))
    assert cli("capture", *python(ASKS + "os.kill(os.getpid(), 9)", TURNS[0])).code == 137
    assert len(cli("status", "--json").json["crashed"]) == 1


def test_a_rerun_takes_all_of_the_last_capture_and_types_its_turns(provider, start):
    each_apart = ASKS.replace("sys.argv[1:]:", "sys.stdin.read().splitlines():\n    messages = []")
    process = start("capture", *python(each_apart))
    assert "Recorded 2 conversations" in process.communicate("\n".join(TURNS))[1]
    again = subprocess.run([*KERNEL, "rerun", *python(each_apart)], stdin=subprocess.DEVNULL)
    assert (again.returncode, len(provider.requests)) == (0, 2)


def test_a_rerun_sends_nothing_upstream(cli, provider, capfd):
    provider.will("In Seoul.", "In Busan.")
    assert cli("capture", "--session", "desk", *python(ASKS, *TURNS)).code == 0
    assert capfd.readouterr().out.splitlines() == ["In Seoul.", "In Busan."]

    again = cli("rerun", "--json", *python(ASKS, *TURNS))
    assert (again.code, again.json["same"]) == (0, 1)
    printed = capfd.readouterr()
    assert (printed.out, printed.err.splitlines()) == ("", ["In Seoul.", "In Busan."])
    for program, field in [
        (python(ASKS, TURNS[0], "And order 9?"), "user"),
        (python(ASKS, TURNS[0]), "unused step"),
        (python(ASKS, "/models"), "outside"),
        (python(ASKS + "sys.exit(4)", *TURNS), "exception"),
    ]:
        again = cli("rerun", "--json", *program)
        assert (again.code, again.json["groups"][0]["field"]) == (1, field)
    assert "400 Diverged at event" in capfd.readouterr().err
    assert len(provider.requests) == 2


def test_a_live_rerun_asks_the_model_from_the_difference_on(cli, provider, monkeypatch, capfd):
    # A host with a name has to be looked up, which the rerun must let out too.
    send_all_to(provider.url.replace("127.0.0.1", "localhost"), monkeypatch)
    provider.will("In Seoul.", "In Busan.", "In Daegu.")
    cli("capture", *python(ASKS, *TURNS))
    again = cli("rerun", "--live", "--json", *python(ASKS, TURNS[0], "And order 9?"))
    assert (again.json["changes"][0]["new"]["answer"], len(provider.requests)) == ("In Daegu.", 3)


def test_a_commands_run_is_stopped_at_its_limit(cli, provider, path, capfd):
    provider.will(*[says(None, ("trace_parcel", {"order": "7"}))] * 3)
    loops = ASKS.replace('{"role": "user", "content": text}', "json.loads(text)")
    result = {"role": "tool", "tool_call_id": provider.script[0]["tool_calls"][0]["id"]}
    turns = [{"role": "user", "content": TURNS[0]}, result | {"content": "Lost."}]

    ran = cli("capture", "--max-steps", 1, *python(loops, *map(json.dumps, turns)))

    assert (ran.code, len(provider.requests)) == (1, 1)
    assert "400 Run 1 of session" in capfd.readouterr().err
    assert "LimitExceeded" in cli("failures").out


def test_the_proxy_keeps_its_urls_and_its_limits_across_a_restart(start, provider, path, cli):
    def post(session, *messages):
        body = json.dumps({"model": "m", "max_tokens": 9, "messages": messages}).encode()
        url = f"{printed[-1]['urls']['anthropic']}/session={session}/v1/messages"
        with urlopen(Request(url, body, {"x-stainless-retry-count": "0"})) as response:
            response.read()  # A proxy that is ended on Windows has no time to finish a reply.
            return response.status

    call = says(None, ("trace_parcel", {}))
    id, asked = call["tool_calls"][0]["id"], {"role": "user", "content": TURNS[0]}
    used = {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": id, "name": "trace_parcel"}],
    }
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id}]}
    used["content"][0]["input"] = {}
    provider.will(call)
    port, printed = free_port(), []
    for restarted in (False, True):
        process = start("proxy", "--port", port, "--json", "--max-tokens", 12)
        printed.append(json.loads(process.stdout.readline()))
        if restarted:
            with pytest.raises(HTTPError) as refused:
                post("one", asked, used, result)
            assert "cannot be used" in cli("proxy", "--port", port).err
        assert post("two" if restarted else "one", asked) == 200
        process.terminate()
        assert (process.wait(30), process.stderr.read()) == (0, "") or os.name == "nt"

    error = json.load(refused.value)["error"]
    assert (refused.value.code, error["type"]) == (400, "invalid_request_error")
    assert "its limit of 12 tokens" in error["message"]
    assert (printed[0], len(provider.requests)) == (printed[1], 2)
    assert list(printed[0]["urls"]) == ["openai", "anthropic", "gemini", "ollama"]


def test_the_proxy_will_not_forward_to_itself(cli, provider, monkeypatch):
    monkeypatch.setenv(
        "ANTHROPIC_BASE_URL", f"http://localhost:{(port := free_port())}/t/anthropic"
    )
    ran = cli("proxy", "--port", port)
    assert (ran.code, "ANTHROPIC_BASE_URL points at the relay itself" in ran.err) == (1, True)


@pytest.mark.posix("a way to pause a process")
def test_a_server_with_two_workers_is_recorded_and_rerun(start, provider, path):
    def talk(*kernel_command):
        port = free_port()
        uvicorn = ["-m", "uvicorn", "--workers", 2, "--port", port, "--lifespan", "off"]
        service = ["--app-dir", HERE, "relayed_service:app"]
        process = start(*kernel_command, "--", sys.executable, *uvicorn, *service)
        ready = (line for line in process.stderr if "Started server process" in line)
        assert next(ready) and next(ready)
        messages, workers = [], []
        with ExitStack() as paused:
            for text in TURNS:
                messages.append({"role": "user", "content": text})
                until(lambda: listens(port))
                with urlopen(f"http://127.0.0.1:{port}", json.dumps(messages).encode()) as response:
                    reply, worker = json.load(response)
                messages.append(reply)
                workers.append(worker)
                os.kill(worker, signal.SIGSTOP)  # So the next turn goes to the other.
                paused.callback(os.kill, worker, signal.SIGCONT)
        process.terminate()
        out, err = process.communicate(timeout=60)
        assert (process.returncode, len({*workers})) == (0, 2), err
        return messages, out

    provider.will("In Seoul.", "In Busan.")
    messages, _ = talk("capture")
    assert counts(path) == (1, 2, 20)
    assert talk("rerun") == (messages, "Reran 1 recording: 1 the same.\n")
    assert len(provider.requests) == 2


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def openai_stream(text=None, call=None):
    delta = {"role": "assistant", "content": text}
    if call:
        function = {"name": "trace_parcel", "arguments": json.dumps(call)}
        delta["tool_calls"] = [{"index": 0, "id": "c1", "type": "function", "function": function}]
    head = {"id": f"id_{bool(call)}", "object": "chat.completion.chunk", "model": "m"}
    end = {"index": 0, "delta": {}, "finish_reason": "tool_calls" if call else "stop"}
    usage = {"prompt_tokens": 10, "completion_tokens": 2}
    return [
        head | {"choices": [{"index": 0, "delta": delta}]},
        head | {"choices": [end], "usage": usage},
    ]


def anthropic_stream(text=None, call=None):
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": text}
    if call:
        block = {"type": "tool_use", "id": "c1", "name": "trace_parcel", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call)}
    message = {"id": f"id_{bool(call)}", "type": "message", "role": "assistant", "model": "m"}
    message |= {"content": [], "usage": {"input_tokens": 10, "output_tokens": 1}}
    stop = {"stop_reason": "tool_use" if call else "end_turn"}
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 2}},
        {"type": "message_stop"},
    ]


@pytest.mark.parametrize("mode", ["plain", "stream"])
@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_nodes_sdks_are_recorded_and_rerun(cli, provider, path, monkeypatch, capfd, sdk, mode):
    if not (folder := os.environ.get("KERNEL_NODE_MODULES")):
        pytest.skip("$KERNEL_NODE_MODULES does not name a folder with Node's SDKs: see .ci/run")
    monkeypatch.setenv("NODE_PATH", folder)
    if mode == "stream":
        stream = {"openai": openai_stream, "anthropic": anthropic_stream}[sdk]
        provider.will(stream(call={"order": "7"}), stream("In Seoul."))
    else:
        provider.will(says(None, ("trace_parcel", {"order": "7"})), "In Seoul.")
    agent = ["--", "node", HERE / "relayed_agent.cjs", sdk, mode, TURNS[0]]

    assert (cli("capture", *agent).code, capfd.readouterr().out) == (0, "In Seoul.\n")
    assert counts(path) == (1, 1, 20)
    assert "Order 7 is in 서울." in cli("replay").out

    again = cli("rerun", "--live-tool", "trace_parcel", *agent)
    assert (again.code, capfd.readouterr().err) == (0, "In Seoul.\n"), again.out
    again = cli("rerun", *agent)
    assert (again.code, "--live-tool" in again.err) == (1, True), again.out
    assert capfd.readouterr().err.startswith("BadRequestError: 400")
    assert len(provider.requests) == 2
