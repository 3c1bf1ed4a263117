from contextlib import suppress

import pytest

import kernel
import projections
from kernel import import_files
from tests.kernel.files.products.samples import (
    CLAUDE_CODE,
    CODEX,
    SUB_AGENT,
    block,
    codex,
    count,
    history,
    spoke,
    turn,
    typed,
)
from tests.kernel.files.samples import as_lines, events, figures, save


def counts(log):
    return {name: count for name, count in figures(log).items() if count}


def of_type(log, kind, session=None):
    return [event for event in events(log, session) if isinstance(event, kind)]


def test_the_lines_of_one_claude_code_response_are_one_reply(memory, file):
    outcome = import_files(memory, save(file, as_lines(CLAUDE_CODE)), strict=True)
    assert outcome.names == ["s"]
    assert history(memory, "s") == [
        "Count the bins.",
        "Asking.",
        "Error log: clean",
        "Error: locked",
        "Four.",
    ]
    tokens = {"input_tokens": 200, "cached_tokens": 180, "output_tokens": 35}
    assert counts(memory) == {"user_turns": 1, "tool_calls": 2, "tool_errors": 1, **tokens}


def test_codex_gives_its_turns_errors_and_each_count_once(memory, file):
    assert import_files(memory, save(file, as_lines(CODEX)), strict=True).names == ["s"]
    assert counts(memory) == {
        "user_turns": 1,
        "tool_calls": 2,
        "tool_errors": 1,
        "input_tokens": 300,
    }
    assert [(r.model, r.usage.input) for r in of_type(memory, kernel.Reply)] == [("gpt", 100)] * 3


REWOUND = [*CLAUDE_CODE, typed(20, 8, "Wrong."), block(21, 20, "m4", "Oh."), typed(22, 8, "Right.")]
ROLLED_BACK = [
    *[*CODEX, *turn("Wrong."), spoke("assistant", "Oh."), count(4)],
    *[codex("event_msg", type="thread_rolled_back", num_turns=1), *turn("Right.")],
]


@pytest.mark.parametrize(("lines", "tokens"), [(REWOUND, 300), (ROLLED_BACK, 400)])
def test_an_abandoned_branch_is_out_of_the_history_and_its_tokens_count(
    memory, file, lines, tokens
):
    import_files(memory, save(file, as_lines(lines)))
    assert not {"Wrong.", "Oh."} & set(history(memory, "s"))
    assert (counts(memory)["user_turns"], counts(memory)["input_tokens"]) == (2, tokens)
    assert import_files(memory, file).events == 0


def test_the_tokens_of_an_abandoned_first_prompt_count(memory, file):
    lines = [typed(1, None, "Wrong."), block(2, 1, "m", "Oh."), typed(3, None, "Right.")]
    import_files(memory, save(file, as_lines(lines)))
    assert (history(memory, "s"), counts(memory)["input_tokens"]) == (["Right."], 100)
    assert import_files(memory, file).events == 0


@pytest.mark.parametrize("lines", [REWOUND, ROLLED_BACK], ids=["claude-code", "codex"])
def test_importing_while_a_file_grows_adds_each_thing_once(log, memory, file, lines):
    for length in range(2, len(lines) + 1):
        with suppress(kernel.InvalidInput):
            assert import_files(log, save(file, as_lines(lines[:length]))).names in ([], ["s"])
    import_files(memory, file)
    assert counts(log) == counts(memory) | {"user_turns": 3}  # An undone run still counts.
    assert set(history(log, "s")) - {None, ""} == set(history(memory, "s")) - {None, ""}
    assert import_files(log, file).events == 0
    assert log.verify().ok


def test_a_sub_agents_file_is_a_child_of_the_call_that_gave_it_its_task(log, tmp_path):
    save(tmp_path / "p/s.jsonl", as_lines(CLAUDE_CODE))
    save(tmp_path / "p/s/subagents/agent-x.jsonl", as_lines(SUB_AGENT))
    save(tmp_path / "p/s/subagents/agent-x.meta.json", {"agentType": "Explore"})
    save(tmp_path / "p/unused.jsonl", as_lines(CLAUDE_CODE[:1]))
    assert import_files(log, tmp_path / "p", user="kim", strict=True).names == ["s", "s/x"]
    assert of_type(log, kernel.Child) == [kernel.Child("s/x", "agent", 1, 4)]
    assert projections.usage(log.session("s")).input == 300
    assert import_files(log, tmp_path / "p").events == 0
    log.erase(session="s")
    assert "locked" not in repr(events(log))


def test_a_sub_agent_may_be_imported_before_its_parent(memory, file):
    import_files(memory, save(file, as_lines(SUB_AGENT)))
    assert import_files(memory, save(file, as_lines(CLAUDE_CODE))).names == ["s"]
    assert projections.usage(memory.session("s")).input == 300


def test_the_sub_agents_inside_a_stream_of_the_sdk_are_children(memory, file):
    def streamed(line, call=None):
        return {
            "type": line["type"],
            "message": line["message"],
            "session_id": "s",
            "parent_tool_use_id": call,
        }

    lines = [*map(streamed, CLAUDE_CODE[1:])]
    lines[4:4] = [streamed(line, "a") for line in SUB_AGENT]
    assert import_files(memory, save(file, as_lines(lines)), strict=True).names == ["s", "s/a"]
    assert [child.call for child in of_type(memory, kernel.Child)] == [3]


def test_errors_interruptions_and_compactions_are_kept_and_are_no_turns(memory, file):
    boundary = {"type": "system", "subtype": "compact_boundary", "uuid": "u7", "parentUuid": None}
    lines = [
        typed(1, None, "Go."),
        block(2, 1, "m1", "API Error: 529", isApiErrorMessage=True),
        typed(3, 2, "Again."),
        block(4, 3, "m2", "Once upon"),
        typed(5, 4, "[Request interrupted by user]"),
        boundary,
        typed(8, 7, "A tale was begun.", isCompactSummary=True),
        typed(9, 8, "Go on."),
    ]
    import_files(memory, save(file, as_lines(lines)))
    assert [counts(memory)[name] for name in ("user_turns", "failed_runs", "cut_off")] == [3, 1, 1]
    sent = repr(projections.context(memory.session("s"), budget=2000).to("openai"))
    assert ("A tale was begun." in sent, "Once upon" in sent) == (True, False)


@pytest.mark.parametrize(
    "lines",
    [
        [*CLAUDE_CODE, {**typed(9, 8, "a"), "type": "memo"}],
        [*CODEX, {**spoke("user", "a"), "type": "memo"}],
    ],
)
def test_a_message_on_a_line_of_an_unknown_type_is_reported(memory, file, lines):
    (loss,) = import_files(memory, save(file, as_lines(lines))).skipped
    assert "memo" in loss.reason


def test_a_redacted_session_with_an_abandoned_branch_is_recognised(path, file):
    key = "sk-" + "a1B2c3D4" * 6
    lines = [*CLAUDE_CODE, typed(20, 8, key), block(21, 20, "m4", key), typed(22, 8, key)]
    with kernel.open(path, redact=True) as log:
        import_files(log, save(file, as_lines([*lines, block(23, 22, "m5", key)])))
        assert key not in repr(events(log))
        assert import_files(log, file).events == 0
