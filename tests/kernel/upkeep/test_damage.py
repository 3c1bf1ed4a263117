import random
from collections import Counter
from functools import partial

import pytest

import kernel
import projections
from kernel import ToolCall
from kernel.upkeep.recover import recover
from tests.kernel.upkeep.samples import PAGE, converse, heard, overwrite, varied

SESSIONS = ("kim-1", "lee-1", "branch")


def whole(log):
    return [(r.session, r.seq, r.at, r.run, r.event) for r in log.read()]


def one(id, log):
    chat = log.session(id)
    return chat.user_id, [(r.seq, r.event) for r in chat.events()]


READS = {"log": whole} | {id: partial(one, id) for id in SESSIONS}


def outcome(path, expected):
    """What became of one changed byte. Any error but ours, or a silent difference, fails."""
    try:
        log = kernel.open(path, read_only=True)
    except (kernel.CorruptLog, kernel.UnsupportedLog):
        return "refused"
    with log:
        sound = log.verify().ok
        for name, read in READS.items():
            with heard() as warnings:
                try:
                    same = read(log) == expected[name]
                except kernel.CorruptLog:
                    assert not sound
                    continue
            assert (same and not warnings) or not sound, name
            assert same or warnings, name
    return "same" if sound else "named"


def changes(original, seed, count):
    """Half go anywhere, and half to bytes that are in use, since much of a small file is free."""
    chance = random.Random(seed)
    used = [offset for offset, byte in enumerate(original) if byte]
    for number in range(count):
        offset = chance.choice(used) if number % 2 else chance.randrange(len(original))
        changed = bytearray(original)
        changed[offset] ^= chance.randrange(1, 256)
        yield offset, changed


def test_each_of_500_changed_bytes_gives_the_same_events_or_a_named_problem(path):
    varied(path)
    with kernel.open(path) as log:
        expected = {name: read(log) for name, read in READS.items()}
    outcomes = Counter()
    for _, changed in changes(path.read_bytes(), seed=1, count=500):
        path.write_bytes(changed)
        outcomes[outcome(path, expected)] += 1
    assert outcomes["named"] > 200


def test_recovery_from_a_changed_byte_invents_nothing(path, tmp_path):
    written = {(r.session, r.seq): r.event for r in varied(path)}
    for offset, changed in changes(path.read_bytes(), seed=2, count=10):
        copy = tmp_path / f"{offset}.db"
        copy.write_bytes(changed)
        recover(copy)
        with kernel.open(copy, read_only=True) as log:
            assert log.verify().ok
            # Recovery adds these to say which calls are in doubt, and which keys were lost.
            kept = [r for r in log.read() if not isinstance(r.event, kernel.Import | kernel.State)]
        assert all(written[r.session, r.seq] == r.event for r in kept)
        assert len(kept) > len(written) // 2


@pytest.mark.parametrize("text", [b"question 1", b'"about":"question 1', b"answer to question 1"])
def test_the_agent_goes_on_past_a_damaged_event(path, text):
    with kernel.open(path) as log:
        converse(log.session("chat"), 3)
    overwrite(path, path.read_bytes().index(text) + 2, b"#")
    with kernel.open(path) as log, pytest.warns(kernel.DamageWarning, match='of session "chat"'):
        chat = log.session("chat")
        chat.user("still there?")
        for conversation in projections.history(chat), projections.context(chat, budget=2000):
            messages = conversation.to("openai")["messages"]
            calls = [call["id"] for m in messages for call in m.get("tool_calls", ())]
            assert calls == [m["tool_call_id"] for m in messages if m["role"] == "tool"]
            assert messages[-1]["content"] == "still there?"
            assert "#" not in str(messages)


def test_a_call_whose_result_is_damaged_does_not_run_again(path):
    with kernel.open(path) as log:
        chat = log.session("chat")
        chat.append(kernel.UserTurn("pay"), ToolCall("pay", {}))
        chat.run_tools({"pay": lambda: "receipt 7"})
    overwrite(path, path.read_bytes().index(b"receipt 7"), b"#")
    with kernel.open(path) as log, heard(), pytest.raises(kernel.UncertainCall):
        log.session("chat").run_tools({"pay": pytest.fail})


@pytest.mark.parametrize(
    ("offset", "data"), [(0, bytes(PAGE)), (68, b"X"), (60, b"X"), (100, b"X")]
)
@pytest.mark.parametrize("copied", [False, True])
def test_a_file_that_cannot_be_opened_names_the_remedy(path, tmp_path, offset, data, copied):
    varied(path)
    overwrite(path, offset, data)
    if copied:
        path = path.rename(tmp_path / "copy.db")
    with pytest.raises(kernel.CorruptLog, match="kernel recover"):
        kernel.open(path)
