import unicodedata

import pytest

import kernel
import projections
from kernel import Note, NoteRefused, NotFound, approve_note, correct_note, withdraw_note
from tests import processes


def texts(log, scope="project", **which):
    return [note.text for note in projections.notes(log, scope, **which)]


def test_a_note_is_listed_with_when_and_where_it_was_written(log):
    record = log.session("monday", user="kim").note("Likes short answers", scope="user")
    (note,) = projections.notes(log, "user", user="kim")
    assert (note.text, note.session, note.seq) == ("Likes short answers", "monday", 1)
    assert (note.id, note.at) == (record.position, record.at)
    assert texts(log, "user", user="lee") == texts(log) == []


def test_a_session_without_a_user_has_no_user_notes(chat):
    with pytest.raises(NoteRefused, match="user="):
        chat.note("Likes short answers", scope="user")
    with pytest.raises(kernel.InvalidInput, match="user="):
        projections.notes(chat.log, "user")


@pytest.mark.parametrize(
    ("text", "scope"), [("a", "global"), ("a", None), ("", "project"), (" \n", "user"), (7, "user")]
)
def test_a_note_needs_text_and_one_of_two_scopes(text, scope):
    with kernel.open(":memory:") as log, pytest.raises(kernel.InvalidInput):
        log.session(user="kim").note(text, scope=scope)


@pytest.mark.parametrize("redact", [False, True])
@pytest.mark.parametrize(
    "text", ["The password is hunter2", "비번은 hunter2야", "pass\u200bword ＝ hunter2"]
)
def test_a_secret_is_refused_by_every_way_in_without_being_repeated(text, redact):
    with kernel.open(":memory:", redact=redact) as log:
        chat = log.session()
        harmless = chat.note("The password policy needs 12 characters", scope="project")
        for write in (
            lambda: chat.note(text, scope="project"),
            lambda: chat.append(Note(text, "project", held=True)),
            lambda: correct_note(log, harmless.position, text),
        ):
            with pytest.raises(NoteRefused, match="password") as refusal:
                write()
            assert "hunter2" not in str(refusal.value)
        assert list(log.read()) == [harmless]


@pytest.mark.parametrize(("options", "most"), [({}, 500), ({"max_note_chars": 20}, 20)])
def test_a_note_that_is_too_long_to_review_is_refused(options, most):
    with kernel.open(":memory:", **options) as log:
        log.session().note("가" * most, scope="project")
        with pytest.raises(NoteRefused, match=str(most)):
            log.session().note("가" * (most + 1), scope="project")


def test_a_repeat_adds_nothing_however_it_is_typed(log):
    first = log.session("a").note("재고는 uv로 관리", scope="project")
    again = unicodedata.normalize("NFD", " 재고는  UV로 관리.")
    assert log.session("b").note(again, scope="project") == first
    assert list(log.read()) == [first]


def test_the_same_note_from_racing_sessions_is_one_note(path):
    def write(number):
        with kernel.open(path) as log:
            log.session(f"s{number}").append(Note("Uses uv", "project"))

    assert processes.together(3, write) == [0, 0, 0]
    with kernel.open(path) as log:
        (note,) = projections.notes(log, "project")
        withdraw_note(log, note.id)
        assert texts(log) == []


def test_correcting_and_withdrawing_are_new_events(chat):
    log = chat.log
    first = chat.note("Uses pip", scope="project")
    second = correct_note(log, first.position, "Uses uv")
    assert texts(log) == ["Uses uv"]
    withdraw_note(log, second.position)
    assert texts(log) == []
    assert list(chat.events())[::2] == [first, second]
    assert chat.note("Uses uv", scope="project") != second


def test_a_held_note_is_in_force_once_approved(chat):
    (held,) = chat.append(Note("Uses uv", "project", held=True))
    assert (texts(chat.log), texts(chat.log, held=True)) == ([], ["Uses uv"])
    approve_note(chat.log, held.position)
    approve_note(chat.log, held.position)
    assert (texts(chat.log), texts(chat.log, held=True)) == (["Uses uv"], [])
    assert len(list(chat.events())) == 2


def test_the_application_can_state_what_the_model_only_proposed(chat):
    chat.append(Note("Uses uv", "project", held=True))
    chat.note("Uses uv", scope="project")
    assert (texts(chat.log), texts(chat.log, held=True)) == (["Uses uv"], [])


def test_only_a_standing_note_can_be_reviewed(chat):
    turn, note = chat.user("hi"), chat.note("Uses uv", scope="project")
    withdraw_note(chat.log, note.position)
    for id in (turn.position, note.position, 99, 0, -1, 2**70, "2", None):
        with pytest.raises(NotFound):
            approve_note(chat.log, id)


def test_undoing_a_run_leaves_its_notes(chat):
    chat.user("Remember that we use uv")
    chat.note("Uses uv", scope="project")
    chat.undo()
    assert texts(chat.log) == ["Uses uv"]
    assert [hit.kind for hit in projections.search(chat, "uv")] == ["note"]
