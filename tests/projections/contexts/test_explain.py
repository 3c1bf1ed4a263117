import msgspec
import pytest

import kernel
from kernel import Reply, ToolCall, ToolResult, UserTurn
from kernel.formats import FORMATS
from projections import compact, context, explain
from tests.kernel.upkeep.samples import tamper
from tests.projections.contexts.sessions import FILLER, ask, fill, said


def test_it_rebuilds_what_was_sent_whatever_came_since(chat):
    chat.system("Be brief.")
    note = chat.note("Prices are in won.", scope="project")
    fill(chat, 40, FILLER * 12)
    sent, seq = ask(chat, "Question 3?", budget=4000, recall=True, count=len)
    chat.system("Be long.")
    kernel.withdraw_note(chat.log, note.position)
    branch = chat.fork()
    chat.undo(30)
    fill(chat, 20)
    compact(chat, over=100)
    for session in chat, branch:
        rebuilt = explain(session, seq)
        assert rebuilt.exact and rebuilt.tokens == sent.tokens
        assert all(rebuilt.to(format) == sent.to(format) for format in FORMATS)
    assert {part.kind for part in rebuilt.parts} >= {"notes", "history", "recalled"}


def test_it_lists_what_became_of_every_event(talk):
    fill(talk, 6, FILLER * 40)
    parts = explain(talk, ask(talk, budget=1000, turns=3, summary=False)[1]).parts
    fates = [(part.first, part.last, part.fate) for part in parts]
    assert fates[:3] == [(1, 1, "kept"), (1, 16, "dropped"), (17, 17, "kept")]
    assert [first for first, _, fate in fates if fate == "shortened"] == [20, 25, 30]
    assert all(part.why for part in parts)


def test_a_receipt_is_small_and_holds_no_text(talk):
    fill(talk, 150)
    ask(talk, budget=8000)
    (reply,) = talk.events(last=1)
    assert len(msgspec.json.encode(reply.event.receipt)) < 160


@pytest.mark.parametrize("place", ["summarised", "recent", "note", "recalled"])
def test_after_an_erasure_it_is_not_exact_and_the_text_is_gone(memory, talk, place):
    other = memory.session("other", user="kim")
    secret = UserTurn("The locker is number 4471.")
    if place == "note":
        record = other.note(secret.text, scope="user")
    elif place != "recent":
        record, _ = (talk if place == "summarised" else other).append(secret, Reply("Noted."))
    fill(talk, 60)
    if place == "recent":
        record, _ = talk.append(secret, Reply("Noted."))
    sent, seq = ask(talk, "Which locker?", budget=1500, recall=True)
    assert "4471" in sent.transcript()
    memory.erase(session=record.session, seq=record.seq)
    assert not explain(talk, seq).exact
    assert "4471" not in explain(talk, seq).transcript()
    assert "4471" not in ask(talk, "Which locker?", budget=1500, recall=True)[0].transcript()


def test_the_digest_cannot_be_had_from_the_text_alone(memory):
    digests = set()
    for name in "ab":
        ask(chat := memory.session(name), "The PIN is 1234.")
        digests.add(next(chat.events(last=1)).event.receipt.digest)
    assert len(digests) == 2


def test_it_is_exact_in_a_log_that_redacts():
    with kernel.open(":memory:", redact=True) as log:
        chat = log.session()
        call = ToolCall("reset_password", {"user_id": "kim_4471", "token": "9f8e7d6c5b4a3928"})
        chat.append(UserTurn("Reset it."), call, ToolResult({"password": "x7!pq2"}, call=2))
        fill(chat, 60)
        sent, seq = ask(chat, budget=1500)
        assert "user_id=kim_4471" in said(sent)[0]
        assert said(explain(chat, seq)) == said(sent)


def test_damage_is_passed_over_and_makes_it_inexact(path):
    with kernel.open(path) as log:
        fill(chat := log.session(), 3)
        _, seq = ask(chat)
    tamper(path, "UPDATE events SET body = CAST('{}' AS BLOB) WHERE seq IN (3, 9)")
    with kernel.open(path) as log, pytest.warns(kernel.DamageWarning):
        assert not explain(log.session(), seq).exact
        built = context(log.session(), budget=1000)
    assert [part.first for part in built.parts if part.why == "damaged"] == [3, 9]
    assert {repair.kind for repair in built.repairs()} == {
        "damaged",
        "orphan_result",
        "unanswered_call",
    }
    assert "Question 3?" in said(built)


@pytest.mark.parametrize(
    ("seq", "words"), [(0, "not exist"), (99, "not exist"), (2, "not a reply"), (3, "no receipt")]
)
def test_it_says_why_an_event_cannot_be_explained(talk, seq, words):
    fill(talk, 1)
    with pytest.raises(kernel.NotFound, match=words):
        explain(talk, seq)
