import pytest

from kernel import Reply, ToolCall, ToolResult, UserTurn
from projections import context
from tests.projections.contexts.sessions import ask, fill, said, summaries


def test_notes_reach_their_own_user_only(memory, talk):
    talk.note("Prices are in won.", scope="project")
    talk.note("Kim likes short answers.", scope="user")
    assert "Kim likes" in said(ask(talk)[0])[1]
    assert "Prices" not in ask(talk, notes=False)[0].transcript()
    other = ask(memory.session("other", user="lee"))[0].transcript()
    assert "Prices are in won." in other and "Kim" not in other


def test_notes_keep_to_their_share_and_the_rest_are_reported(talk):
    for number in range(40):
        talk.note(f"Shelf {number} is kept for the spare parts of the old mill.", scope="project")
    built, _ = ask(talk, budget=600)
    assert built.tokens < 350 and "Shelf 39" in built.transcript()
    assert [part.fate for part in built.parts if part.kind == "notes"] == ["added", "dropped"]


@pytest.mark.parametrize(
    ("fact", "question"),
    [
        ("The spare key hangs behind the boiler.", "Where is the spare key?"),
        ("여분 열쇠는 보일러 뒤에 있습니다.", "열쇠 어디 있지?"),
    ],
)
def test_recall_brings_back_run_3_of_500_and_leaves_the_start_alone(talk, fact, question):
    fill(talk, 2)
    said_at = talk.append(UserTurn("Hm."), Reply(fact))[1].at
    fill(talk, 496, start=4)
    ask(talk, budget=4000)
    talk.user(question)
    built = context(talk, budget=4000, recall=True)
    *start, recalled, last = said(built)
    assert f"{said_at:%Y-%m-%d} Assistant: {fact}" in recalled and built.tokens <= 4000
    assert [*start, last] == said(context(talk, budget=4000))


def test_a_summary_absorbs_no_note_and_nothing_of_another_session(memory, talk):
    memory.session("other", user="kim").append(UserTurn("Locker L-4471 is mine."), Reply("Yes."))
    talk.note("The gate code is kept in G-9001.", scope="user")
    talk.append(UserTurn("Look."), ToolCall("search_memory", {}), ToolResult("L-4471", call=4))
    fill(talk, 60)
    sent = ask(talk, "Which locker?", budget=1500, recall=True)[0].transcript()
    assert "L-4471" in sent and "G-9001" in sent
    (summary,) = summaries(talk)
    assert "L-4471" not in summary.text and "G-9001" not in summary.text
