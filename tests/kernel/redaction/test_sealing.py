import base64
import json
import os
import random
import sqlite3
from contextlib import closing

import pytest

import kernel
import projections
from kernel import Custom, Media, Reply, ToolCall, ToolResult, UserTurn
from kernel.redaction import sealing
from kernel.store.chain import SALT_BYTES
from projections.contexts import window
from tests import processes
from tests.kernel.upkeep.samples import overwrite

KEY = "sk-proj-" + "Zq7Xw2Lm9Rt4Vb8Nc3Kd6Hf1"
TURN = f"Deploy with {KEY}"


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    """No key is given, and the user's data folder is an empty one."""
    monkeypatch.delenv("KERNEL_KEY")
    monkeypatch.setattr("platformdirs.user_data_path", lambda name, **_: tmp_path / "home" / name)
    return sealing.key_file()


def bodies(path):
    with closing(sqlite3.connect(path)) as db:
        return [body for (body,) in db.execute("SELECT body FROM events ORDER BY position")]


def texts(path):
    with kernel.open(path) as log:
        return [record.event.text for record in log.read()]


def say(path, text=TURN, session="s"):
    with kernel.open(path) as log:
        log.session(session).user(text)


def test_a_sealed_row_is_the_masked_one_with_one_more_field(path, tmp_path):
    for target, redact in (path, None), (tmp_path / "masked.db", True):
        with kernel.open(target, redact=redact) as log:
            log.session().append(UserTurn("Hi"), ToolCall("log_in", {"pin": 4821}))
    (plain, sealed), masked = map(json.loads, bodies(path)), bodies(tmp_path / "masked.db")
    assert sealed.pop("sealed")
    assert [plain, sealed] == list(map(json.loads, masked))


def test_any_event_comes_back_exactly(path):
    dice = random.Random(5)
    pieces = [f" {KEY} ", "[REDACTED]", '","', '"', "\\", "\ud83d", "\0", "가나다" * 9, "a" * 40]
    pieces += [" password: hunter2\n", '{"sealed":"', '{"pin": 1234}', "$text", "b" * 70_000]
    events = []
    for _ in range(25):
        text = "".join(dice.choices(pieces, k=dice.randrange(1, 12)))
        data = {"sealed": text, text[:40]: 1, "password": dice.choice([123456, text[:99], None])}
        events += [UserTurn(text), Custom("c", data), ToolCall("t", data), Reply("", text)]
    with kernel.open(path) as log:
        log.session().append(*events)
    with kernel.open(path) as log:
        assert [record.event for record in log.session().events()] == events
        assert log.verify().ok
    assert KEY not in "".join(bodies(path))


def test_a_seal_holds_little_more_than_the_secret_and_turns_no_event_away(path):
    picture = Media(
        "image", "image/png", base64.b64encode(random.Random(1).randbytes(60_000)).decode()
    )
    turn = UserTurn(f"{'Some words. ' * 2000}{TURN}{' More words.' * 2000}", media=(picture,))
    with kernel.open(path, redact=False) as log:
        log.session("as given").append(turn)
    size = len(bodies(path)[0])
    with kernel.open(path, max_event_bytes=size) as log:
        log.session("sealed").append(turn)
    assert size < len(bodies(path)[1]) < size + 200


def test_the_key_is_made_at_the_first_secret_and_for_its_owner_alone(path, key_file, monkeypatch):
    say(path, "Which key do I press?")
    assert not key_file.parent.exists()
    say(path)
    assert os.name != "posix" or not key_file.stat().st_mode & 0o077
    monkeypatch.setenv("KERNEL_KEY", key_file.read_text())
    key_file.unlink()
    assert texts(path)[1] == TURN


@pytest.mark.posix("fork, by which the processes share the test's data folder")
def test_processes_that_start_together_make_one_key(path, key_file):
    assert processes.together(4, lambda number: say(path, session=str(number))) == [0] * 4
    assert texts(path) == [TURN] * 4


def test_a_lost_key_costs_only_the_secrets_until_it_is_found(path, key_file):
    say(path)
    lost = key_file.read_text()
    key_file.unlink()
    say(path)
    with pytest.warns(RuntimeWarning, match="KERNEL_KEY"):
        assert texts(path) == ["Deploy with [REDACTED]", TURN]
    key_file.write_text(key_file.read_text() + lost)
    assert texts(path) == [TURN, TURN]


def test_with_no_place_for_a_key_a_secret_is_refused(path, key_file, tmp_path):
    (tmp_path / "home").touch()
    with pytest.raises(kernel.StorageError, match="KERNEL_KEY"):
        say(path)
    assert bodies(path) == []


def test_copy_recovery_and_erasure_need_no_key(path, tmp_path, monkeypatch):
    for session in "kept", "erased":
        say(path, session=session)
    say(path, "To be damaged.", "damaged")
    sealed = bodies(path)[:2]
    overwrite(path, path.read_bytes().index(b"To be damaged"), b"XX")
    with monkeypatch.context() as elsewhere, pytest.warns(Warning):
        elsewhere.setenv("KERNEL_KEY", "another")
        with kernel.open(path, recover=True) as log:
            log.erase(session="erased")
            kernel.copy_log(log, tmp_path / "copy.db")
    assert sealed[1][:60].encode() not in path.read_bytes()
    assert bodies(tmp_path / "copy.db")[:2] == [sealed[0], None]
    with kernel.open(tmp_path / "copy.db") as log:
        assert next(log.read()).event.text == TURN


def test_a_receipt_is_exact_with_the_key_and_no_help_in_guessing_without(path, monkeypatch):
    with kernel.open(path) as log:
        chat = log.session()
        chat.user("My password is hunter2")
        chat.record({"role": "assistant", "content": "Ok."}, context=projections.context(chat))
    monkeypatch.setenv("KERNEL_KEY", f"a newer key\n{os.environ['KERNEL_KEY']}")
    with kernel.open(path) as log:
        assert projections.explain(log.session(), 2).exact
    for guess in (lambda salt: salt), (lambda salt: salt[:SALT_BYTES]):
        # Someone who has the log and guesses the password right, but lacks the key.
        with monkeypatch.context() as guessing, kernel.open(path) as log:
            guessing.setattr(window, "keyed", guess)
            assert not projections.explain(log.session(), 2).exact


def test_a_captured_request_is_not_called_exact_without_the_key(path, monkeypatch):
    with kernel.open(path) as log:
        request = kernel.Request("openai", (1,))
        log.session().append(UserTurn(TURN), request, Reply("Ok.", request=2))
        assert projections.explain(log.session(), 3).exact
    monkeypatch.setenv("KERNEL_KEY", "another")
    with kernel.open(path) as log, pytest.warns(RuntimeWarning):
        assert not projections.explain(log.session(), 3).exact


def test_without_the_key_a_call_is_not_run(path, monkeypatch):
    with kernel.open(path) as log:
        log.session().append(UserTurn("Go."), ToolCall("deploy", {"command": TURN}))
    monkeypatch.setenv("KERNEL_KEY", "another")
    with kernel.open(path) as log, pytest.warns(RuntimeWarning):
        (result,) = log.session().run_tools({"deploy": lambda command: "Ran."})
    assert result.event.error_type == "MaskedArguments"


@pytest.mark.parametrize("redact", [None, True, False])
@pytest.mark.parametrize(
    ("value", "runs"),
    [
        ("[REDACTED]", False),
        ({"headers": ["Authorization: Bearer [REDACTED]"]}, False),
        ("psql postgres://app:[REDACTED]@db/shop", False),
        (f"export API_KEY=[REDACTED] OTHER={KEY}", False),
        ("The witness, [REDACTED], saw nothing.", True),
    ],
)
def test_a_tool_is_not_run_with_the_mask_for_a_secret(redact, value, runs):
    ran = []

    def send(value):
        ran.append(value)

    with kernel.open(":memory:", redact=redact) as log:
        chat = log.session()
        chat.append(UserTurn("Go."), ToolCall("send", {"value": value}))
        assert chat.run_tools([send])[0].event.failed != runs
        if runs:
            log.session("direct").call(send, {"value": value})
        else:
            with pytest.raises(kernel.KernelError, match="secret"):
                log.session("direct").call(send, {"value": value})
    assert ran == [value] * 2 * runs


def test_a_secret_that_read_result_would_cut_from_its_label_is_not_stored_bare(path):
    pem = f"-----BEGIN PRIVATE KEY-----\n{'MIIEvQIBADANBgkq' * 4}\n-----END PRIVATE KEY-----"
    with kernel.open(path) as log:
        chat = log.session()
        for output in pem, f"a\n{TURN}":
            chat.append(ToolCall("cat", {}), ToolResult(output, name="cat"))
        read = projections.result_tools(chat).read_result
        assert "MIIE" not in read(2, start=2) and TURN in read(4)


def test_commands_show_secrets_when_asked_and_an_export_counts_what_it_masked(path, cli):
    with kernel.open(path) as log:
        chat = log.session("s")
        chat.user(f"{TURN}. My password is hunter2")
        chat.record({"role": "assistant", "content": "Ok."}, context=projections.context(chat))
        chat.append(ToolCall("deploy", {"key": KEY}))
        chat.user("Go on.")
    for command in "replay", "tail", "context --text", "explain --text", "pending", "export s":
        for form in [], ["--json"]:
            assert KEY in cli(*command.split(), *form, "--secrets", "--log", path).out, command
    done = cli("export", "s", "-o", path.with_name("s.json"), "--json", "--log", path)
    assert done.json["masked"] == 2 and "masked 2 values" in done.err and "--secrets" in done.err
    assert cli("export", "s", "--secrets", "--log", path).err == ""
    assert cli("export", "s", "--to", "fixture", "--secrets", "--log", path).code == 2


def test_only_a_folder_that_we_make_is_hidden_from_git(path, tmp_path):
    say(tmp_path / "beside.db")
    say(path)
    with kernel.open(path) as log:
        projections.export(log.session("s"), "fixture", file=tmp_path / "fixtures" / "s.jsonl")
    assert [file.read_text() for file in tmp_path.rglob(".gitignore")] == ["*\n"]
    assert (path.parent / ".gitignore").exists()


@pytest.mark.posix("file modes")
def test_an_empty_file_that_becomes_a_log_becomes_private(tmp_path):
    (file := tmp_path / "log.db").touch()
    file.chmod(0o644)
    with kernel.open(file) as log:
        log.session().user("Hello.")
        assert {each.stat().st_mode & 0o077 for each in tmp_path.iterdir()} == {0}


@pytest.mark.parametrize("redact", [None, True])
def test_the_model_gets_the_signed_link_of_a_picture(redact):
    link = "https://files.example/a.png?sig=Zq7Xw2Lm9Rt4Vb8Nc3Kd6Hf1"
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": link}}]}
    with kernel.open(":memory:", redact=redact) as log:
        log.session().record(message)
        assert projections.history(log.session()).to("openai")["messages"] == [message]
        assert "Zq7X" not in projections.export(log.session(), "openai")
