"""`explain` follows the rules of the release that wrote the receipt."""

import json
import shutil
from hashlib import sha256
from pathlib import Path

import pytest
from msgspec.structs import replace

import kernel
from kernel import Reply, ToolCall, ToolResult, UserTurn
from kernel.events import RECEIPT_VERSION
from projections import context, explain
from projections.contexts.window import Prefix

# The first release wrote the log, and the hashes of the requests that it made. Never regenerate.
FROZEN = Path(__file__).parents[2] / "fixtures" / "receipts-1.db"
SENT = json.loads(FROZEN.with_suffix(".json").read_bytes())


@pytest.fixture
def old(tmp_path):
    with kernel.open(shutil.copy(FROZEN, tmp_path)) as log:
        yield log


@pytest.mark.parametrize("place", SENT)
def test_a_reply_of_the_first_release_is_explained_as_it_was_sent(old, place):
    session, seq = place.split()
    sent = explain(old.session(session), int(seq))
    assert sent.exact
    assert sum(part.tokens for part in sent.parts) <= sent.tokens
    for format, expected in SENT[place].items():
        request = json.dumps(sent.to(format), sort_keys=True)
        assert sha256(request.encode()).hexdigest()[:16] == expected, request


def test_a_session_of_the_first_release_goes_on_by_the_new_rules_and_keeps_its_thinking(old):
    chat = old.session("errors")
    chat.user("Once more.")
    made = context(chat)
    assert made.to("openai")["messages"][2]["content"] == "오류: 재고 없음"
    assert str(made.to("anthropic")).count("Look first.") == 2
    (reply,) = chat.record({"role": "assistant", "content": "No."}, context=made)
    again = explain(chat, reply.seq)
    assert again.exact and again.to("openai") == made.to("openai")


def receipt_of(chat):
    chat.append(
        UserTurn("Go."), Reply(""), ToolCall("t", {}), ToolResult(error="[ERROR]", name="t")
    )
    (reply,) = chat.record({"role": "assistant", "content": "No."}, context=context(chat))
    assert explain(chat, reply.seq).exact
    return reply.event.receipt


def test_a_reader_that_passes_over_the_version_does_not_call_a_new_receipt_exact(talk):
    (reply,) = talk.append(Reply("No.", receipt=replace(receipt_of(talk), version=1)))
    assert not explain(talk, reply.seq).exact


def test_a_receipt_of_a_later_release_is_not_exact_even_if_its_digest_matches(talk, monkeypatch):
    receipt = replace(receipt_of(talk), version=RECEIPT_VERSION + 1)
    (reply,) = talk.append(Reply("No.", receipt=receipt))
    monkeypatch.setattr(Prefix, "digest", lambda *_: receipt.digest)
    sent = explain(talk, reply.seq)
    assert not sent.exact and "Go." in sent.transcript()
