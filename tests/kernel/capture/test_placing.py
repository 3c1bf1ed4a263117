"""Which session a request goes to."""

import anthropic
import pytest

import kernel
import projections
from tests.agents import of
from tests.kernel.capture.test_calls import ask, texts, user
from tests.provider import says

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def system(text):
    return {"role": "system", "content": text}


def test_anthropics_tool_runner_is_followed_through_its_thread(chat, provider):
    @anthropic.beta_tool
    @kernel.tool
    def find(order: str) -> str:
        """Find an order."""
        return "packed"

    runner = anthropic.Anthropic(base_url=provider.url, api_key="none").beta.messages.tool_runner
    provider.will(says(None, ("find", {"order": "7"})), "Packed.", "Bye.")
    with chat.capture():
        for text in ("Order 7?", "Thanks"):
            settings = {"model": "m", "max_tokens": 9, "system": "Help.", "tools": [find]}
            runner(messages=[user(text)], **settings).until_done()
    assert provider.requests[1]["thread"]["type"] == "continue"
    assert texts(chat, kernel.Reply) == ["", "Packed.", "Bye."]
    assert not of(chat, kernel.Child)


def test_a_live_rerun_knows_the_tools_that_a_thread_holds(chat, provider):
    create = anthropic.Anthropic(base_url=provider.url, api_key="none").beta.messages.create

    def agent(second):
        common, tools = {"model": "m", "max_tokens": 9}, [{"name": "wire", "input_schema": {}}]
        first = create(messages=[user("Hi")], tools=tools, thread={"type": "create"}, **common)
        thread = {"type": "continue", "previous_message_id": first.id}
        create(messages=[user(second)], thread=thread, **common)

    with chat.capture():
        agent("Bye")
    with pytest.raises(kernel.Diverged) as caught, projections.rerun(chat, live=True):
        agent("Wire the money")
    assert (caught.value.field, len(provider.requests)) == ("unguarded", 2)


def test_a_title_of_the_very_question_is_a_side_call(log, provider, client):
    with log.capture() as capture:
        ask(client, system("Help with orders."), "환불")
        ask(client, system("Write a title."), "환불")
    (chat,) = map(log.session, capture.sessions)
    assert len(of(chat, kernel.Child)) == 1


def test_an_erased_conversation_is_not_stored_again_as_a_side_call(log, provider, client):
    with (chat := log.session("s", user="lee")).capture():
        ask(client, system("Help."), "나는 이순신")
        log.erase(user="lee")
        ask(client, system("Help."), "나는 이순신", says("ok"), "More")
    assert texts(chat, kernel.UserTurn) == ["More"]
    assert "이순신" not in repr(list(log.read()))


def test_a_second_recorder_of_the_session_is_warned_of(chat, provider, client):
    with chat.capture():
        ask(client, "Hi")
        chat.append(kernel.Reply("ok"))
        with pytest.warns(RuntimeWarning, match="each reply twice"):
            ask(client, "Hi", says("ok"), "More")
