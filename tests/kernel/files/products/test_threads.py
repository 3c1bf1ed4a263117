"""The runs of Claude Code and Codex: what begins and ends one, and whose sub-agent it is."""

import pytest
import zstandard

import projections
from kernel import Child, Failure, ToolCall, UserTurn, import_files
from tests.kernel.files.products.samples import (
    CODEX,
    PYDANTIC_AI,
    answer,
    block,
    codex,
    count,
    history,
    ran,
    spoke,
    turn,
    typed,
    use,
)
from tests.kernel.files.samples import as_lines, events, figures, imported, save

GOAL = "<command-name>/goal</command-name>"


def statuses(log):
    return [run.status for run in projections.runs(log)][::-1]


def exchange(text, total):
    return [*turn(text), spoke("assistant", "Done."), count(total)]


def rollout(folder, name, lines, first=0):
    numbered = [{**line, "ordinal": at} for at, line in enumerate(lines, first)]
    return save(folder / f"rollout-2026-03-{name}.jsonl", as_lines(numbered))


def ties(log, session):
    """By child, the id of its call, which is in the run that the link names."""
    records = {record.seq: record for record in log.session(session).events()}
    links = [event for event in events(log, session) if isinstance(event, Child)]
    assert all(isinstance(records[link.call].event, ToolCall) for link in links)
    assert all(records[link.call].run == link.run for link in links)
    return {link.session: records[link.call].event.id for link in links}


@pytest.mark.parametrize("repeated", [False, True])
def test_a_codex_turn_that_ends_with_an_error_fails_once(memory, file, repeated):
    error = {"message": "No more.", "codex_error_info": "usage_limit_exceeded"}
    lines = [CODEX[0], *turn("Go."), *[codex("event_msg", type="error", **error)] * repeated]
    lines += [codex("event_msg", type="task_complete", error=error), *exchange("Again.", 1)]
    import_files(memory, save(file, as_lines(lines)))
    assert statuses(memory) == ["failed", "completed"]
    failures = [event for event in events(memory) if isinstance(event, Failure)]
    assert [failure.error_type for failure in failures] == ["usage_limit_exceeded"]


def test_a_failure_that_an_earlier_import_passed_over_makes_no_second_session(memory, file):
    ending = codex("event_msg", type="task_complete", error={"message": "No more."})
    import_files(memory, save(file, as_lines([CODEX[0], *turn("Go."), *exchange("Again.", 1)])))
    lines = [CODEX[0], *turn("Go."), ending, *exchange("Again.", 1)]
    assert import_files(memory, save(file, as_lines(lines))).events == 0


def test_only_a_message_from_an_agent_that_triggers_a_turn_begins_a_run(memory, file):
    def sent(triggers, *parts):
        about = codex("inter_agent_communication_metadata", trigger_turn=triggers)
        return [about, codex("response_item", type="agent_message", content=parts)]

    lines = [CODEX[0], *sent(True, {"text": "Test it."}, {"encrypted_content": "gAAA"})]
    lines += [*sent(False, {"text": "No hurry."}), spoke("assistant", "Done.")]
    import_files(memory, save(file, as_lines(lines)), strict=True)
    assert [run.text for run in projections.runs(memory)] == ["Test it. [encrypted]"]
    assert "No hurry." in str(history(memory, "s"))


@pytest.mark.parametrize("imported_before", [False, True])
def test_a_reverted_thread_is_one_session_whichever_file_is_named(
    memory, tmp_path, imported_before
):
    kept = [CODEX[0], *exchange("Fix it.", 1)]
    old = rollout(tmp_path / "2026/03/01", "01T09-00-00-s", [*kept, *exchange("Delete it.", 2)])
    if imported_before:
        import_files(memory, old)
    lines = [CODEX[0], *exchange("Test it.", 2)]
    new = rollout(tmp_path / "2026/03/02", "02T09-00-00-s_b", lines, len(kept))
    assert import_files(memory, new, strict=True).names == ["s"]
    assert history(memory, "s") == ["Be brief.", "Fix it.", "Done.", "Test it.", "Done."]
    assert figures(memory)["input_tokens"] == 300
    assert import_files(memory, old).events == import_files(memory, tmp_path).events == 0


def test_an_early_codex_file_has_no_envelopes(memory, file):
    header = {"id": "s", "timestamp": "2025-08-01T10:00:00Z", "instructions": None}
    items = [spoke("user", "Go."), *ran("a", "ok"), spoke("assistant", "Done.")]
    lines = [header, {"record_type": "state"}, *(line["payload"] for line in items)]
    assert import_files(memory, save(file, as_lines(lines)), strict=True).names == ["s"]
    assert history(memory, "s") == ["Go.", None, "ok", "Done."]


def test_a_packed_session_is_read_and_a_damaged_one_reported(memory, tmp_path):
    packed = zstandard.compress(as_lines(CODEX).encode())
    save(tmp_path / "a.jsonl.zst", packed)
    save(tmp_path / "b.jsonl.zst", packed[:4] + b"\xff" * 40)
    outcome = import_files(memory, tmp_path)
    assert outcome.names == ["s"] and "cannot be unpacked" in outcome.skipped[0].reason


def test_a_command_begins_a_run_only_if_the_model_answers_it(memory, file):
    said = ["<command-name>/model</command-name>", "<local-command-stdout>Set.", GOAL]
    lines = [typed(at, at - 1, text) for at, text in enumerate([*said, said[1]], 1)]
    lines += [block(5, 4, "m1", "They pass."), typed(6, 5, said[0])]
    import_files(memory, save(file, as_lines(lines)))
    assert [run.text for run in projections.runs(memory)] == [GOAL]


def test_a_command_imported_before_its_answer_stays_in_its_session(memory, file):
    lines = [typed(1, None, "Hi."), block(2, 1, "m1", "Hello."), typed(3, 2, GOAL)]
    import_files(memory, save(file, as_lines(lines)))
    lines.append(block(4, 3, "m2", "They pass."))
    assert import_files(memory, save(file, as_lines(lines))).names == ["s"]


def test_runs_are_tagged_with_their_project_and_branch(memory, tmp_path):
    lines = [
        typed(1, None, "a", cwd="/home/kim/shop/.claude/worktrees/7", gitBranch="main"),
        typed(2, 1, "b", cwd="/home/kim/shop/.claude/worktrees/7/src", gitBranch="fix"),
    ]
    save(tmp_path / "a.jsonl", as_lines(lines))
    header = codex("session_meta", id="t", cwd="C:\\work\\재고", git={"branch": "dev"})
    save(tmp_path / "b.jsonl", as_lines([header, *turn("c")]))
    import_files(memory, tmp_path)
    tags = [event.tags for event in events(memory) if isinstance(event, UserTurn)]
    expected = [("shop", "main"), ("shop", "fix"), ("재고", "dev")]
    assert [(one["project"], one["branch"]) for one in tags] == expected


def test_sub_agents_with_one_task_go_under_their_own_calls_in_any_order_of_files(memory, tmp_path):
    lines = [typed(1, None, "Go."), *(block(2 + n, 1, "m", use(id)) for n, id in enumerate("ab"))]
    for at, (agent, call) in enumerate(["xa", "yb"], 4):
        lines.append(typed(at, 3, answer(call, "ok"), toolUseResult={"agentId": agent}))
        own = [typed(10, None, "Count.", isSidechain=True, agentId=agent)]
        save(tmp_path / f"agent-{agent}.jsonl", as_lines(own))
    save(tmp_path / "s.jsonl", as_lines([*lines, typed(6, 5, "Thanks.")]))
    import_files(memory, tmp_path, strict=True)
    assert ties(memory, "s") == {"s/x": "a", "s/y": "b"}


@pytest.mark.parametrize(
    "spawn",
    [
        {"type": "collab_agent_spawn_end", "call_id": "a", "new_thread_id": "t"},
        {"type": "sub_agent_activity", "kind": "started", "event_id": "a", "agent_thread_id": "t"},
        {"type": "item_completed", "item": {"kind": "started", "id": "a", "agent_thread_id": "t"}},
    ],
)
def test_a_codex_sub_agent_goes_under_its_call(memory, tmp_path, spawn):
    header = codex("session_meta", id="t", parent_thread_id="s")
    save(tmp_path / "a.jsonl", as_lines([header, *exchange("Test it.", 1)]))
    lines = [CODEX[0], *turn("Go."), *ran("a", "ok"), codex("event_msg", **spawn), *ran("b", "ok")]
    save(tmp_path / "b.jsonl", as_lines(lines))
    import_files(memory, tmp_path)
    assert ties(memory, "s") == {"t": "a"}
    assert import_files(memory, tmp_path).events == 0


@pytest.mark.parametrize("given", [7, None, "n/a"])
def test_a_count_of_pydantic_ai_that_is_no_number_is_unknown(file, given):
    reply = {**PYDANTIC_AI[1], "usage": {"input_tokens": given, "output_tokens": 2}}
    assert imported(file, [PYDANTIC_AI[0], reply])[0][2].usage.partial == (given != 7)
