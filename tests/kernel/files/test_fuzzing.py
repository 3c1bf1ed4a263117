"""Whatever a file holds, it is imported or refused clearly. $KERNEL_FUZZ sets the examples."""

import io
import itertools
import json
import os
import sqlite3
from contextlib import closing

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import kernel
import projections
from kernel import export_log, import_files
from kernel.formats import FORMATS
from tests.kernel.files.samples import STOCK, as_json, as_lines, save

EXAMPLES = int(os.environ.get("KERNEL_FUZZ", "60"))
NUMBERS = itertools.count()
WORDS = st.sampled_from(
    [
        *("role", "user", "assistant", "system", "tool", "model", "content", "parts", "text"),
        *("type", "data", "human", "ai", "tool_calls", "function", "name", "arguments", "args"),
        *("id", "messages", "contents", "input", "from", "value", "function_call", "reasoning"),
        *("timestamp", "choices", "candidates", "message", "request", "response", "image_url"),
        *("usage_metadata", "response_metadata", "additional_kwargs", "config", "", "\ud800\0"),
    ]
)
VALUES = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers() | st.floats(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)
SPLINTERS = st.binary(max_size=4) | st.sampled_from([bytes([byte]) for byte in b'"{}[],:\\\n|9'])
EDITS = st.lists(st.tuples(st.integers(0, 30_000), st.integers(0, 20), SPLINTERS), max_size=5)


@pytest.fixture(scope="module")
def shared():
    with kernel.open(":memory:") as log:
        yield log


@pytest.fixture(scope="module")
def documents(shared):
    chat = shared.session("seed")
    chat.record(STOCK)
    calls = [{"name": "a", "args": {}, "id": "c"}]
    return [
        *(projections.history(chat).to(format) for format in FORMATS),
        [{"type": "ai", "data": {"content": [{"type": "text", "text": "a"}], "tool_calls": calls}}],
        [{"id": 1, "user": "a", "assistant": "b"}, {"from": "function_call", "value": calls}],
    ]


@pytest.fixture(scope="module")
def files(shared, documents, tmp_path_factory):
    export_log(shared, export := io.BytesIO())
    database = tmp_path_factory.mktemp("fuzz") / "sessions.db"
    with closing(sqlite3.connect(database)) as raw, raw:
        raw.execute("PRAGMA page_size = 512")
        raw.execute("CREATE TABLE said (id, session_id, message_data, created_at)")
        raw.executemany("INSERT INTO said VALUES (1, 's', ?, 0)", [[as_json(m)] for m in STOCK])
    logs = ["1단계 | a | ok\nstep 2 | b | failed | why\n", "23:59:59 a\n2026-03-01 00:00:01Z b\n"]
    texts = [*(as_json(document, indent=1) for document in documents), as_lines(STOCK), *logs]
    return [
        *(("a.json", text.encode(code)) for text in texts for code in ("utf-8", "cp949", "utf-16")),
        *[("a.jsonl", export.getvalue()), ("a.db", database.read_bytes())] * 6,
        ("user.md", b'<!-- user: "kim" -->\n- one\n  two\n'),
    ]


def survives(log, path):
    """It is refused, or else it can be read back, and importing it again adds nothing."""
    try:
        outcome = import_files(log, path)
    except kernel.InvalidInput as error:
        assert path.name in str(error)
        return
    for name in outcome.names:
        projections.history(log.session(name)).to("anthropic")
    assert import_files(log, path).events == 0


@settings(max_examples=3 * EXAMPLES)
@given(st.integers(0, 999), EDITS)
@example(108, [(4543, 0, b"\x80")])  # inside a database's schema
def test_damaged_bytes(shared, files, tmp_path, which, edits):
    name, data = files[which % len(files)]
    for at, length, splinter in edits:
        at %= len(data) + 1
        data = data[:at] + splinter + data[at + (len(splinter) if name == "a.db" else length) :]
    path = save(tmp_path / name.replace("a.", f"{next(NUMBERS)}."), data)
    if name == "a.jsonl":
        with kernel.open(":memory:") as empty:
            survives(empty, path)
    else:
        survives(shared, path)


@settings(max_examples=2 * EXAMPLES)
@given(st.integers(0, 99), st.lists(st.tuples(st.integers(0, 999), WORDS, VALUES), max_size=3))
def test_fields_of_the_wrong_kind(shared, documents, tmp_path, which, changes):
    objects = []
    text = json.dumps(documents[which % len(documents)])
    document = json.loads(text, object_hook=lambda found: objects.append(found) or found)
    for at, word, value in changes:
        target = objects[at % len(objects)]
        keys = [*target, word]
        target[keys[at // len(objects) % len(keys)]] = value
    survives(shared, save(tmp_path / f"{next(NUMBERS)}.json", json.dumps(document)))


@settings(max_examples=EXAMPLES)
@given(st.lists(VALUES, max_size=4))
def test_any_json(shared, tmp_path, values):
    survives(shared, save(tmp_path / f"{next(NUMBERS)}.json", "\n".join(map(json.dumps, values))))
