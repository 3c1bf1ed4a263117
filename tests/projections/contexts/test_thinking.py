"""Against a model that, like Claude, binds each thinking block to all that came before it."""

import hashlib
import json

from kernel import ToolResult
from projections import context, explain
from tests.kernel.formats import samples
from tests.projections.contexts.sessions import FILLER, fill


def signature(request, before):
    start = [request.get("system"), request["messages"][:before]]
    return hashlib.sha256(json.dumps(start).encode()).hexdigest()


def checked_thinking(request):
    """The places of the messages with thinking, all of which must be signed for this request."""
    places = []
    for at, message in enumerate(request["messages"]):
        for block in message["content"] if isinstance(message["content"], list) else ():
            if block["type"] == "thinking":
                assert block["signature"] == signature(request, at)
                places.append(at)
    return places


def respond(chat, call, **options):
    built = context(chat, **options)
    request = built.to("anthropic")
    places = checked_thinking(request)
    response = samples.response("anthropic", "Done.", ("stock", "{}", {}) if call else None)
    response["content"][0]["signature"] = signature(request, len(request["messages"]))
    seq = chat.record(response, context=built)[0].seq
    assert explain(chat, seq).to("anthropic") == request
    return len(request["messages"]) - 2 in places, request["messages"]


def test_thinking_goes_back_exactly_while_its_start_holds(talk):
    kept = 0
    for number in range(40):
        if number == 12:
            talk.system("Be brief.")
        if number == 20:
            talk.note("Kim likes short answers.", scope="user")
        if number == 26:
            talk.log.erase(session="talk", seq=next(talk.events(last=2)).seq)
        if number == 30:
            talk.undo()
        talk.user(f"How many of item {number % 7}?")
        options = {"budget": 2500, "recall": number > 33, "past_tools": number != 16}
        _, first = respond(talk, True, **options)
        talk.append(ToolResult(FILLER * (number % 4 * 8), id="call_1"))
        has_thinking, second = respond(talk, False, **options)
        assert has_thinking == (second[: len(first)] == first)
        kept += has_thinking
    assert 25 < kept < 40


def test_thinking_with_no_receipt_stays_only_in_a_whole_history(talk):
    fill(talk, 40)
    talk.user("Now?")
    talk.record(samples.response("anthropic", "Yes."))
    talk.user("Sure?")
    assert "thinking" in json.dumps(context(talk).to("anthropic"))
    assert "thinking" not in json.dumps(context(talk, budget=900).to("anthropic"))


def test_a_cut_leaves_the_signatures_that_are_bound_to_nothing(talk):
    fill(talk, 40)
    for format in "gemini", "openai-responses":
        talk.user("Now?")
        talk.record(samples.response(format, None, ("stock", "{}", {})))
        talk.append(ToolResult("12", name="stock"))
        assert "++//" in json.dumps(context(talk, budget=900).to(format))
