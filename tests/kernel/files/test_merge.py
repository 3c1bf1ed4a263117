from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import kernel
import projections
from kernel import Import, InvalidInput, Reply, ToolCall, ToolResult, UserTurn, import_files
from kernel.files import merge
from kernel.log import journal_of
from tests.kernel.files.samples import STOCK, as_json, call, events, result, said, save, talk, texts


def test_importing_again_adds_nothing_and_a_grown_file_adds_its_new_part(log, file):
    assert import_files(log, save(file, STOCK[:3])).events == 5
    again = import_files(log, file)
    assert (again.sessions, again.events, again.known) == (0, 0, 1)
    assert import_files(log, save(file, STOCK)).events == 3
    assert events(log)[4].call == 4
    assert import_files(log, save(file, STOCK[:2])).events == 0
    marks = [r.event for r in log.read() if isinstance(r.event, Import)]
    assert marks == [Import(str(file), "openai", 4), Import(str(file), "openai", 2)]


@pytest.mark.parametrize("format", ["openai", "openai-responses", "anthropic", "gemini"])
def test_an_export_of_a_session_that_went_on_adds_nothing_to_it(memory, file, format):
    import_files(memory, save(file, talk(1)))
    chat = memory.session("history")
    chat.user("undone")
    chat.undo()
    chat.append(UserTurn("재고?"), Reply(""), ToolCall("stock", {"item": 7}))
    chat.run_tools({"stock": lambda item: {"left": 3}})
    chat.reply("3개")
    exported = projections.history(chat).to(format)
    chat.user("later")
    assert import_files(memory, save(file, exported)).events == 0


def test_only_the_new_part_of_an_export_that_grew_is_added(log, file):
    import_files(log, save(file, talk(1)))
    log.session("history").append(UserTurn("question 1"), Reply("answer 1"))
    assert [import_files(log, save(file, talk(3))).events for _ in range(2)] == [3, 0]
    assert texts(log, "history") == [message["content"] for message in talk(3)]


def test_a_run_that_only_begins_like_the_sessions_own_is_added(memory, file):
    import_files(memory, save(file, talk(1)))
    memory.session("history").user("question 1")
    import_files(memory, save(file, talk(2)))
    assert texts(memory, "history")[2:] == ["question 1", "question 1", "answer 1"]


def test_a_file_that_was_cut_off_is_completed_by_the_whole_one(memory, file):
    import_files(memory, save(file, as_json(talk(2))[:-20]))
    assert import_files(memory, save(file, talk(2))).events == 2
    assert texts(memory, "history") == ["question 0", "answer 0", "question 1", "answer 1"]


def test_a_file_that_ended_on_reasoning_is_recognised_once_the_reply_is_there(memory, file):
    items = [said("user", "a"), {"type": "reasoning", "id": "rs", "summary": []}]
    import_files(memory, save(file, items))
    assert import_files(memory, save(file, [*items, said("assistant", "b")])).names == ["history"]
    assert import_files(memory, file).events == 0


def test_a_different_conversation_under_a_taken_name_gets_a_new_session(memory, file):
    import_files(memory, save(file, talk(2)))
    outcome = import_files(memory, save(file, talk(1) + talk(1, "other")))
    assert outcome.names == ["history~2"]
    assert "different conversation" in outcome.warnings[0]
    assert import_files(memory, file).events == 0
    assert texts(memory, "history")[2] == "question 1"


def test_a_live_session_is_never_imported_into(memory, file):
    memory.session("history").user("question 0")
    assert import_files(memory, save(file, talk(1))).names == ["history~2"]


def test_another_users_session_is_never_imported_into(memory, file):
    import_files(memory, save(file, talk(1)), user="kim")
    assert import_files(memory, save(file, talk(2)), user="lee").names == ["history~2"]
    assert [memory.session(id).user_id for id in ("history", "history~2")] == ["kim", "lee"]


def test_a_session_that_was_continued_or_undone_since_is_still_recognised(memory, file):
    import_files(memory, save(file, talk(1)))
    chat = memory.session("history")
    chat.undo()
    chat.user("live")
    assert import_files(memory, save(file, talk(2))).events == 3
    assert import_files(memory, file).events == 0
    assert texts(memory)[3:] == ["live", "question 1", "answer 1"]


def test_a_redacted_session_is_recognised(path, file):
    key = "sk-" + "a1B2c3D4" * 6
    save(file, [said("user", f"My key is {key}"), call("c", "login", as_json({"key": key}))])
    with kernel.open(path, redact=True) as log:
        import_files(log, file)
        assert key not in repr(events(log))
    with kernel.open(path) as log:
        assert import_files(log, file).events == 0


@pytest.mark.parametrize("seq", [1, 2, 3], ids=["turn", "reply", "mark"])
def test_an_erased_event_is_not_brought_back(log, file, seq):
    import_files(log, save(file, talk(1)))
    log.erase(session="history", seq=seq)
    assert import_files(log, file).events == 0
    assert import_files(log, save(file, talk(2))).events == 3


def test_a_wholly_erased_session_does_not_swallow_another_conversation(memory, file):
    import_files(memory, save(file, talk(1)))
    memory.erase(session="history")
    assert import_files(memory, save(file, talk(1, "new"))).names == ["history~2"]


def test_an_open_call_of_an_imported_file_may_have_run(memory, file):
    import_files(memory, save(file, STOCK[:3]))
    assert [call.uncertain for call in memory.session("history").pending()] == [True]


@pytest.fixture
def long_file(file, monkeypatch):
    monkeypatch.setattr(merge, "_PART_EVENTS", 5)
    rounds = [message for n in range(9) for message in (call("c"), result("c", str(n)))]
    return save(file, talk(6) + rounds + talk(4))


def test_a_crash_at_any_commit_then_importing_again_ends_in_the_same_log(long_file, monkeypatch):
    def contents(crash_at):
        with kernel.open(":memory:") as log:
            insert, commits = journal_of(log).store.insert, iter(range(crash_at))

            def dying(*arguments):
                if next(commits, None) is None:
                    raise KeyboardInterrupt
                return insert(*arguments)

            with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
                patch.setattr(journal_of(log).store, "insert", dying)
                import_files(log, long_file)
            resumed = import_files(log, long_file).events
            return [(r.session, r.seq, r.run, r.event) for r in log.read()], resumed

    whole, _ = contents(100)
    parts = sum(isinstance(row[3], Import) for row in whole)
    assert parts > 4
    for crash_at in range(parts):
        found, resumed = contents(crash_at)
        assert found == whole
        assert resumed > 0


def test_importers_that_race_add_each_event_once(log, long_file):
    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(lambda _: import_files(log, long_file), range(4)))
    assert len(events(log)) == len(events(log, "history")) == 47
    assert sum(outcome.events for outcome in outcomes) == len(list(log.read()))


def test_strict_imports_nothing_from_any_file(memory, tmp_path):
    good, bad = save(tmp_path / "a.json", talk(1)), save(tmp_path / "b.json", [*talk(1), 7])
    with pytest.raises(InvalidInput, match=r"b\.json, line 10") as refusal:
        import_files(memory, good, bad, strict=True)
    assert (len(refusal.value.skipped), events(memory)) == (1, [])
    assert import_files(memory, good, strict=True).events == 3


@pytest.mark.parametrize(
    ("text", "cut", "added"),
    [
        ("step 1 | a | ok\nstep 2 | a | failed | 없는 파일\nstep 3 | a | ok\n", " | 없는", 3),
        ("21:35:12 user turn 1\n21:35:13 user turn 2\n21:35:14 done\n", "rn 2", 3),
    ],
)
def test_a_log_that_was_imported_in_the_middle_of_a_line_goes_on(memory, file, text, cut, added):
    import_files(memory, save(file, text.partition(cut)[0]))
    grown = import_files(memory, save(file, text))
    assert (grown.names, grown.events, grown.warnings) == (["history"], added, [])
    assert import_files(memory, file).events == 0


def test_conversations_of_one_name_are_each_compared_with_few_sessions(memory, file, monkeypatch):
    compared, compare = [], merge._compare  # noqa: SLF001
    monkeypatch.setattr(merge, "_compare", lambda *given: compared.append(1) or compare(*given))
    save(file, [{"log": talk(1) + talk(1, f"own {number}")} for number in range(30)])
    assert import_files(memory, file).sessions == 30
    assert import_files(memory, file).known == 30
    assert len(compared) <= 2 * 2 * 30


def test_a_result_that_an_earlier_release_stored_twice_is_passed_over(memory, file):
    done = ToolResult("ok", id="c")
    stored = [Reply(""), ToolCall("stock", {"item": 4471}, "c"), done, done, Reply("Done.")]
    memory.session("history").append(*stored, Import("history.json", "openai", 5))
    save(file, [call("c"), result("c", "ok"), result("c", "ok"), said("assistant", "Done.")])
    assert import_files(memory, file).events == 0


@pytest.mark.parametrize("wanted", [{"user": "kim"}, {"before": "0s"}])
@pytest.mark.parametrize("keyed", [True, False])
def test_an_erased_folder_comes_back_only_on_purpose(memory, tmp_path, monkeypatch, wanted, keyed):
    if not keyed:
        monkeypatch.setattr(merge, "_opening_key", lambda _: None)
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        save(tmp_path / name / "history.json", talk(1, name))
    assert import_files(memory, tmp_path, user="kim").sessions == 2
    memory.erase(**wanted)
    save(tmp_path / "a" / "history.json", talk(2, "a"))
    again = import_files(memory, tmp_path, user="kim")
    assert (again.events, ["--erased" in line for line in again.warnings]) == (0, [True, True])
    assert import_files(memory, tmp_path, user="kim", erased=True).sessions == 2
    save(tmp_path / "a" / "history.json", talk(3, "a"))
    assert import_files(memory, tmp_path, user="kim").events == 3


@pytest.mark.parametrize("whole", [True, False])
def test_erased_notes_come_back_only_on_purpose(memory, tmp_path, whole):
    (file := tmp_path / "user.md").write_text("- Lives in Busan\n- Likes tea\n")
    assert import_files(memory, file, user="kim").notes == 2
    first = next(memory.read())
    memory.erase(**{"user": "kim"} if whole else {"session": first.session, "seq": first.seq})
    assert import_files(memory, file, user="kim").notes == 0
    assert import_files(memory, file, user="kim", erased=True).notes == 1 + whole
