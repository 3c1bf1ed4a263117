"""The real files of agent tools and chat products."""

import json
import random
import re

import pytest

import kernel
import projections
from kernel import import_files
from kernel.formats import FORMATS
from tests.kernel.files.samples import as_json, as_lines, figures, save

FOLDERS = ["data/agents", "faults/files"]
TEXT_KEYS = {"text", "content", "thinking", "summary", "parts", "output", "instructions"}
# These repeat a message, for a screen or for the tool itself, or are no message.
BOOKKEEPING = re.compile(
    r"event_msg|turn_context|world_state|attachment|queue-operation|system|toolUseResult|history"
)


def samples(corpus, folder):
    expected = json.loads((corpus / folder / "expected.json").read_bytes())
    return [(corpus / folder / name, facts) for name, facts in expected.items()]


@pytest.mark.parametrize("folder", FOLDERS)
def test_every_file_gives_its_counts_and_valid_requests_or_is_refused_by_name(
    corpus, rules, folder
):
    wrong = {}
    for path, expected in samples(corpus, folder):
        with kernel.open(":memory:") as log:
            try:
                outcome = import_files(log, path)
            except kernel.InvalidInput as refusal:
                assert "other" in path.parts, refusal
                assert expected["names"] in str(refusal).replace(str(path), "").lower()
                assert list(log.read()) == []
                continue
            requests = [
                (format, projections.history(log.session(name)).to(format))
                for name in outcome.names
                for format in FORMATS
            ]
            said = repr([record.event for record in log.read()])
            first = next(r for r in log.read() if isinstance(r.event, kernel.UserTurn))
            found = figures(log) | {
                "warns": bool(outcome.skipped),
                "sessions": outcome.sessions,
                "names": outcome.names if folder == "faults/files" else expected.get("names"),
                "first_at": f"{first.at:%Y-%m-%dT%H:%M:%SZ}",
                "keeps": [text for text in expected.get("keeps", ()) if text in said],
                "not_sent": [t for t in expected.get("not_sent", ()) if t not in as_json(requests)],
                "problems": [p for request in requests for p in rules.problems(*request)],
                "again": import_files(log, path).events,
            }
            expected = {"warns": False, "problems": [], "again": 0, **expected}
            expected.pop("why", None)
            wrong |= {(path.name, k): (found[k], v) for k, v in expected.items() if found[k] != v}
    assert wrong == {}


def planted(value, markers, dice, key=""):
    """The value with a marker at the end of each text of its messages."""
    if isinstance(value, list):
        return [planted(one, markers, dice, key) for one in value]
    if isinstance(value, dict) and not BOOKKEEPING.fullmatch(str(value.get("type"))):
        repeats = {"text"} if value.get("sender") and value.get("content") else set()
        return {
            name: one
            if BOOKKEEPING.fullmatch(name) or name in repeats
            else planted(one, markers, dice, name)
            for name, one in value.items()
        }
    if isinstance(value, str) and key in TEXT_KEYS:
        markers.append(f"marker{dice.getrandbits(48):x}")
        return f"{value} {markers[-1]}"
    return value


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_marker_in_any_text_of_a_message_is_in_the_log_or_the_file_is_refused(
    corpus, tmp_path, folder
):
    for path, _ in samples(corpus, folder):
        text, markers, dice = path.read_text("utf-8-sig"), [], random.Random(20)
        lines = text.split("\n") if path.suffix == ".jsonl" else [text]
        values = planted([json.loads(line) for line in lines if line], markers, dice)
        with kernel.open(":memory:") as log:
            try:
                import_files(log, save(tmp_path / path.name, as_lines(values)))
            except kernel.InvalidInput as refusal:
                assert "which is not read" in str(refusal)
                continue
            stored = repr([record.event for record in log.read()])
        assert markers
        assert [marker for marker in markers if marker not in stored] == [], path.name


@pytest.mark.parametrize(
    "name",
    [
        "claude-code/three-subagents.jsonl",
        "claude-code/denial-and-interrupt.jsonl",
        "claude-code/compaction.jsonl",
        "codex/script-failed-open-call.jsonl",
        "codex/failed-command.jsonl",
        "codex/pomodoro.jsonl",
    ],
)
def test_importing_after_every_line_ends_with_the_counts_of_the_whole(corpus, memory, file, name):
    path = corpus / "data/agents" / name
    lines = path.read_bytes().splitlines(keepends=True)[:24]
    for count in range(1, len(lines) + 1):
        try:
            import_files(memory, save(file, b"".join(lines[:count])))
        except kernel.InvalidInput as refusal:
            assert "holds no messages" in str(refusal)
    with kernel.open(":memory:") as whole:
        import_files(whole, file)
        # A reply that was imported before its interruption was written is not marked as cut off.
        assert figures(memory) | {"cut_off": 0} == figures(whole) | {"cut_off": 0}
    assert len({record.session for record in memory.read()}) == 1
