"""Which session a request goes to."""

import json

import anthropic
import pytest

import kernel
import projections
from kernel.capture.http import Ending, recognised
from kernel.capture.recorder import Recorder
from kernel.log import journal_of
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


def test_a_title_of_the_very_question_is_a_side_call_only_in_a_named_session(log, provider, client):
    for place, sessions in ((log.session(), 1), (log, 2)):
        with place.capture() as capture:
            ask(client, system("Help with orders."), "환불")
            ask(client, system("Write a title."), "환불")
        assert len(capture.sessions) == sessions
    assert sum(type(record.event) is kernel.Child for record in log.read()) == 1


def test_an_erased_conversation_is_not_stored_again_as_a_side_call(log, provider, client):
    with (chat := log.session("s", user="lee")).capture():
        ask(client, system("Help."), "나는 이순신")
        log.erase(user="lee")
        ask(client, system("Help."), "나는 이순신", says("ok"), "More")
    assert texts(chat, kernel.UserTurn) == ["More"]
    assert "이순신" not in repr(list(log.read()))


def turns(log, capture):
    return [texts(log.session(id), kernel.UserTurn) for id in capture.sessions]


def test_an_exchange_that_several_have_had_proves_nothing(log, provider, client):
    shared = ["Is that everything?", says("ok")]
    with log.capture() as capture:
        for name in ("Ann", "Bob"):
            ask(client, f"I am {name}.")
            ask(client, f"I am {name}.", says("ok"), shared[0])
        ask(client, *shared, "Whose am I?")
        ask(client, "I am Ann.", says("ok"), *shared, "Bye")
        ask(client, "I am Cy.", says("ok"), *shared, "Ciao")
    assert turns(log, capture) == [
        ["I am Ann.", shared[0], "Bye"],
        ["I am Bob.", shared[0]],
        ["Whose am I?"],
        ["Ciao"],
    ]
    assert projections.runs(log).total == 7


def test_a_greeting_goes_on_only_under_the_same_prompt_and_once(log, provider, client):
    with log.capture() as capture:
        ask(client, system("You talk to user1"), "hi")
        for number, text in ((17, "a"), (1, "b"), (1, "c")):
            ask(client, system(f"You talk to user{number}"), "hi", says("ok"), text)
    assert turns(log, capture) == [["hi", "b"], ["a"], ["c"]]


def test_no_request_enters_a_named_session_or_another_users(log, provider, client):
    past = ["Where is my order 7?", says("ok")]
    with log.session("named").capture():
        ask(client, past[0])
    with log.capture() as capture:
        ask(client, *past, "One")
        ask(client, past[0], user="kim")
        ask(client, *past, "Two", safety_identifier="lee")
        ask(client, *past, "Three", metadata={"user_id": "kim"})
    assert turns(log, capture) == [["One"], [past[0], "Three"], ["Two"]]
    assert [log.session(id).user_id for id in capture.sessions] == [None, "kim", "lee"]


def test_a_retry_is_the_same_turn_and_a_branch_is_a_new_session(log, provider, client):
    provider.will(429, "Hello", 500)
    with log.capture() as capture:
        first = client.responses.create(model="m", input="Hi")
        for text in ("Ann", "Bob"):
            client.responses.create(model="m", input=text, previous_response_id=first.id)
    assert turns(log, capture) == [["Hi", "Ann"], ["Bob"]]


@pytest.mark.parametrize("whose", [{}, {"user": "kim"}])
@pytest.mark.parametrize("restarts", [False, True])
def test_an_erased_history_that_is_sent_again_stays_erased(path, provider, client, whose, restarts):
    history = ["나는 이순신입니다"]
    with kernel.open(path) as first, kernel.open(path) as second:
        with first.capture() as capture:
            ask(client, *history, **whose)
        first.erase(**whose or {"session": capture.sessions[0]})
        with (log := second if restarts else first).capture() as capture:
            for text in ("More", "And more"):
                ask(client, *(history := [*history, says("ok"), text]), **whose)
        assert turns(log, capture) == [["More", "And more"]]
        assert "이순신" not in repr(list(log.read()))


def test_a_recorder_needs_no_hook_and_takes_the_names_that_a_request_is_given(log):
    recorder = Recorder(journal_of(log), None, None)
    reply = json.dumps({"choices": [{"message": says("ok"), "finish_reason": "stop"}]}).encode()
    for session, whose, text in (("a", "kim", "1"), ("b", None, "2"), ("a", "kim", "3")):
        call = recognised("/v1/chat/completions", json.dumps({"messages": [user(text)]}).encode())
        call.session, call.user = session, whose
        recorder.model(call)
        call.response.tell(Ending(200, reply, 0.1))
    call.user = "lee"
    with pytest.raises(kernel.WrongUser, match="another user"):
        recorder.model(call)
    assert texts(log.session("a", user="kim"), kernel.UserTurn) == ["1", "3"]
    assert list(recorder.written) == ["a", "b"]


@pytest.mark.parametrize("calls", [0, 6])
def test_long_conversations_that_end_alike_are_told_apart_by_earlier_turns(log, calls):
    recorder, histories = Recorder(journal_of(log), None), {"Ann": [], "Bob": []}

    def send(messages, message):
        body = json.dumps({"messages": messages}).encode()
        recorder.model(call := recognised("/v1/chat/completions", body))
        reply = {"choices": [{"message": message, "finish_reason": "stop"}]}
        call.response.tell(Ending(200, json.dumps(reply).encode(), 0.1))
        messages.append(message)

    script = [*(f"I am {{}}, part {n}." for n in range(5)), "Go on.", "More.", "And?", "Bye, {}."]
    for text in script:
        for name, messages in histories.items():
            messages.append(user(text.format(name)))
            for number in range(calls):
                asking = says(None, ("find", {"page": number}))
                asking["tool_calls"][0]["id"] = "1"
                send(messages, asking)
                messages.append({"role": "tool", "tool_call_id": "1", "content": "Nothing."})
            send(messages, says("ok"))
    stored = [texts(log.session(id), kernel.UserTurn) for id in recorder.written]
    assert stored == [[text.format(name) for text in script] for name in histories]
