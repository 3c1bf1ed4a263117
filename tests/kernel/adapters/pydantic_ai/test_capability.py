import dataclasses
from datetime import UTC, datetime
from functools import partial
from types import SimpleNamespace

import pytest
from pydantic import BaseModel
from pydantic_ai import (
    ApprovalRequired,
    BinaryContent,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    ImageUrl,
    ModelRetry,
    RunContext,
    TextOutput,
    Tool,
    ToolApproved,
    ToolReturn,
)
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.messages import (
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    UserPromptPart,
)

import kernel
import projections
from tests.kernel.adapters.pydantic_agent import agent, say
from tests.kernel.adapters.recorded import events, long_past, status

STOCK = [("c1", "stock", {"part": 7})]
PICTURE = BinaryContent(b"\xff\xfe\xfd\x00", media_type="image/png")
streaming = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def chat():
    with kernel.open(":memory:") as log:
        yield log.session("chat")


def stock(part: int):
    if part < 0:
        raise ModelRetry("Use a positive number.")
    if part == 0:
        raise ValueError("no such part")
    return {"left": part}


def parts(messages):
    """Every part, less its time."""
    dumped = ModelMessagesTypeAdapter.dump_python(messages, mode="json")
    return [{**part, "timestamp": None} for message in dumped for part in message["parts"]]


@streaming
def test_a_run_is_recorded_once_and_the_next_one_gets_it(chat, stream):
    calls = [(f"c{n}", "stock", {"part": n}) for n in (1, 2, 3)]
    helper = agent([calls, "Plenty", "Bye"], [stock], instructions="Help.", system_prompt="Shop.")
    first = say(helper, chat, "How many?", stream=stream)
    say(helper, chat, "Thanks", stream=stream)
    assert parts(helper.asked[-1][:-1]) == parts(first.all_messages())
    kinds = kernel.UserTurn, kernel.Reply, kernel.ToolCall, kernel.ToolStarted, kernel.ToolResult
    assert [len(events(chat, kind)) for kind in kinds] == [2, 3, 3, 3, 3]
    assert [event.text for event in events(chat, kernel.Instructions)] == ["Shop.\n\nHelp."]
    assert all(reply.model == "scripted" and reply.usage for reply in events(chat, kernel.Reply))
    assert all(result.duration for result in events(chat, kernel.ToolResult))


def test_media_thinking_and_retries_come_back_as_they_were(chat):
    def photo():
        return ToolReturn(["A photo", PICTURE], content=["Look", PICTURE], metadata={"n": 1})

    thought = ThinkingPart("Hm", signature="sig", provider_name="anthropic")
    script = [
        ModelResponse([thought, ToolCallPart("photo", "{ }", "p"), TextPart("$5")]),
        [("c1", "stock", {"part": -1}), ("c2", "stock", {"part": "x"}), ("c3", "nope", {})],
        "Done",
        "Bye",
    ]
    helper = agent(script, [stock, photo], retries=5)
    first = say(helper, chat, ["See", PICTURE, ImageUrl("https://example.com/a.png")])
    say(helper, chat, "Thanks")
    assert parts(helper.asked[-1][:-1]) == parts(first.all_messages())
    turn, _ = events(chat, kernel.UserTurn)
    assert (turn.text, turn.media[0].data) == ("See", "//79AA==")
    assert sum(result.failed for result in events(chat, kernel.ToolResult)) == 3
    assert projections.history(chat).to("anthropic")["messages"][-1]["role"] == "assistant"


@streaming
def test_structured_output_completes_the_run(chat, stream):
    class Count(BaseModel):
        left: int

    helper = agent([[(id, "final_result", {"left": 3})] for id in "ab"], output_type=Count)
    for _ in "ab":
        say(helper, chat, "How many?", stream=stream)
        assert status(chat) == "completed"
    assert len(events(chat, kernel.UserTurn)) == len(events(chat, kernel.ToolResult)) == 2


@streaming
@pytest.mark.parametrize("strategy", ["early", "graceful", "exhaustive"])
def test_a_call_beside_the_final_result_is_claimed_if_it_runs(chat, stream, strategy):
    ran = []

    def stock(part: int):
        ran.append(kernel.idempotency_key())

    script = [
        [*STOCK, ("f", "final_result", {"response": 3})],
        [("g", "final_result", {"response": 4})],
    ]
    helper = agent(script, [stock], output_type=int, end_strategy=strategy)
    say(helper, chat, "Go", stream=stream)
    assert len(events(chat, kernel.ToolStarted)) == len(ran) == (strategy != "early")
    assert len(events(chat, kernel.ToolCall)) == len(events(chat, kernel.ToolResult)) == 2
    assert status(chat) == "completed" and say(helper, chat, "More").output == 4


@streaming
@pytest.mark.parametrize("script", [[STOCK, ValueError("down")], [[("c1", "stock", {"part": 0})]]])
def test_an_exception_fails_the_run_and_the_same_prompt_continues_it(chat, stream, script):
    helper = agent([*script, "Done"], [stock], system_prompt="Shop.")
    with pytest.raises(ValueError):
        say(helper, chat, "Go", stream=stream)
    assert status(chat) == "failed" and chat.pending() == []
    say(helper, chat, "Go", stream=stream)
    kinds = kernel.UserTurn, kernel.ToolStarted, kernel.ToolResult, kernel.Failure
    assert [len(events(chat, kind)) for kind in (*kinds, kernel.Instructions)] == [1] * 5
    assert status(chat) == "completed"


def test_a_first_request_that_failed_is_sent_again_as_it_was(chat):
    helper = agent([ValueError("down"), "Done"], system_prompt="Shop.")
    with pytest.raises(ValueError):
        say(helper, chat, "Go")
    say(helper, chat, "Go")
    assert parts(helper.asked[1]) == parts(helper.asked[0])
    assert projections.history(chat).transcript() == "System: Shop.\nUser: Go\nAssistant: Done"


@pytest.mark.parametrize("asks_itself", [False, True])
@pytest.mark.parametrize("approve", [True, False])
def test_an_approval_that_is_sent_twice_pays_once(chat, approve, asks_itself):
    paid = []

    def pay(ctx: RunContext):
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        paid.append(1)
        return "paid"

    tools = [stock, Tool(pay, requires_approval=not asks_itself)]
    script = [[*STOCK, ("p", "pay", {})], ValueError("down"), "Done"]
    helper = agent(script, tools, output_type=[str, DeferredToolRequests])
    paused = say(helper, chat, "Go")
    assert [call.uncertain for call in chat.pending()] == [False]
    answers = DeferredToolResults(approvals={"p": approve})
    resume = partial(say, helper, chat, None, deferred_tool_results=answers)
    with pytest.raises(ValueError):
        resume(message_history=paused.all_messages())
    assert resume().output == "Done"
    assert len(paid) == approve and len(events(chat, kernel.ToolResult)) == 2


def paused_payment(chat, paid):
    def pay(to: str):
        paid.append(to)

    script = [[("p", "pay", {"to": "김철수"})], "Done", "Done"]
    tools = [Tool(pay, requires_approval=True)]
    helper = agent(script, tools, output_type=[str, DeferredToolRequests])
    history = say(helper, chat, "Go").all_messages()

    def approve(how=True, **options):
        answers = DeferredToolResults(approvals={"p": how})
        return say(helper, chat, None, deferred_tool_results=answers, **options)

    return helper, history, approve


def test_an_approval_that_comes_after_another_prompt_is_refused(chat):
    helper, _, approve = paused_payment(chat, paid := [])
    say(helper, chat, "Any news?")
    with pytest.raises(kernel.InvalidInput, match="no longer waits for approval"):
        approve()
    assert paid == [] and status(chat) == "completed"


def test_a_history_does_not_bring_back_a_call_that_ran_and_was_undone(chat):
    _, history, approve = paused_payment(chat, paid := [])
    approve(message_history=history)
    chat.undo()
    with pytest.raises(kernel.UncertainCall, match="undone"):
        approve(message_history=history)
    assert paid == ["김철수"]


def test_edited_arguments_are_erased_with_their_call(chat):
    *_, approve = paused_payment(chat, paid := [])
    (call,) = chat.pending()
    approve(ToolApproved(override_args={"to": "이영희"}))
    chat.log.erase(session=chat.id, seq=call.seq)
    assert paid == ["이영희"] and "이영희" not in repr(list(chat.events()))


def test_a_deferred_call_takes_its_result_from_outside(chat):
    def order():
        raise CallDeferred

    helper = agent([[("o", "order", {})], "Done"], [order], output_type=[str, DeferredToolRequests])
    say(helper, chat, "Go")
    say(helper, chat, None, deferred_tool_results=DeferredToolResults(calls={"o": "shipped"}))
    assert [result.output for result in events(chat, kernel.ToolResult)] == ["shipped"]


def test_a_message_history_fills_an_empty_session_and_no_other(chat):
    earlier = agent([STOCK, "Plenty"], [stock], system_prompt="Shop.").run_sync("How many?")
    helper = agent(["Bye", "Bye"], system_prompt="Shop.")
    result = say(helper, chat, "Thanks", message_history=earlier.all_messages())
    assert parts(helper.asked[0][:-1]) == parts(earlier.all_messages())
    say(helper, chat, "Again", message_history=result.all_messages())
    assert len(events(chat, kernel.UserTurn)) == 3
    with pytest.raises(kernel.InvalidInput, match="holds another"):
        say(helper, chat, "Hi", message_history=agent(["Hm"]).run_sync("Other").all_messages())
    assert status(chat) == "completed"


def test_a_prompt_may_come_at_the_end_of_the_history(chat):
    helper = agent(["A", "B", "C"])
    history = say(helper, chat, "1").all_messages()
    for past, prompt in [(history, "2"), ([], "3")]:
        say(helper, chat, None, message_history=[*past, ModelRequest([UserPromptPart(prompt)])])
    assert [record.event.text for record in projections.history(chat)] == list("1A2B3C")
    with pytest.raises(kernel.InvalidInput, match="holds another"):
        say(helper, chat, "5", message_history=[ModelRequest([UserPromptPart("4")])])


def test_messages_of_one_tick_of_a_coarse_clock_are_all_kept(chat, monkeypatch):
    clock = SimpleNamespace(now=lambda tz: datetime(2026, 1, 1, tzinfo=UTC))
    monkeypatch.setattr("pydantic_ai._utils.datetime", clock)
    history = []
    for reply in "AB":
        history += [ModelRequest([UserPromptPart("네")]), ModelResponse([TextPart(reply)])]
    say(agent(["C"]), chat, "네", message_history=history)
    assert [record.event.text for record in projections.history(chat)] == list("네A네B네C")


def test_a_history_processor_does_not_change_the_record(chat):
    latest = ProcessHistory(lambda messages: messages[-3:])
    helper = agent(["A", "B", STOCK, "C"], [stock], capabilities=[latest])
    for prompt in "123":
        say(helper, chat, prompt)
    assert [reply.text for reply in events(chat, kernel.Reply)] == ["A", "B", "", "C"]
    assert [turn.text for turn in events(chat, kernel.UserTurn)] == list("123")


@streaming
def test_a_budget_bounds_what_is_sent_and_leaves_a_receipt(chat, stream):
    long_past(chat)
    helper = agent([STOCK, "Done"], [stock], instructions="Help.", system_prompt="Shop.")
    say(helper, chat, "Go", stream=stream, context=partial(projections.context, budget=1500))
    sent = helper.asked[-1]
    assert len(sent) < 30 and sent[-1].parts[0].content == {"left": 7}
    assert (sent[0].parts[0].content, sent[-1].instructions) == ("Shop.", "Help.")
    explained = projections.explain(chat, list(chat.events())[-1].seq)
    assert explained.exact and explained.tokens <= 1500


def test_a_repeatable_tool_runs_again_under_the_same_key(chat):
    keys = []

    @kernel.repeatable
    def stock(part: int):
        keys.append(kernel.idempotency_key())
        return "12"

    chat.user("Go")
    _, call = chat.append(kernel.Reply(""), kernel.ToolCall("stock", {"part": 7}))
    chat.append(kernel.ToolStarted(call.seq, "first-key"))
    assert say(agent(["Done"], [stock]), chat, "Go").output == "Done"
    assert keys == ["first-key"] and len(events(chat, kernel.ToolResult)) == 1


def test_text_that_pydantic_cannot_encode_does_not_block_a_session(chat):
    chat.append(kernel.UserTurn("Half \ud800"), kernel.Reply("Yes"))
    helper = agent(["Done"])
    say(helper, chat, "Go")
    assert helper.asked[0][0].parts[0].content == "Half \ufffd"


def test_a_repeated_result_keeps_its_metadata(chat):
    def pay():
        return ToolReturn("paid", metadata={"receipt": 7})

    say(agent([[("a", "pay", {})], "Done"], [pay]), chat, "Pay")
    chat.undo()
    result = say(agent([[("b", "pay", {})], "Done"], [pay]), chat, "Pay")
    (part,) = result.all_messages()[-2].parts
    assert (part.tool_call_id, part.content, part.metadata) == ("b", "paid", {"receipt": 7})
    assert len(events(chat, kernel.ToolStarted)) == 1


@dataclasses.dataclass
class Receipt:
    order: str


def paying(paid, *mishaps, id="a"):
    mishaps = list(mishaps)

    def refund(order: str) -> Receipt:
        paid.append(kernel.idempotency_key())
        if mishaps:
            raise mishaps.pop()
        return Receipt(order)

    lines = [[(f"{id}{n}", "final_result", {"order": "A"})] for n in range(2)]
    return agent(lines, output_type=refund)


@pytest.mark.parametrize("stream", [False, True])
def test_an_output_function_runs_once_for_a_request(chat, stream):
    paid = []
    say(paying(paid), chat, "Refund A", stream=stream)
    assert status(chat) == "completed"
    chat.undo()
    assert say(paying(paid, id="b"), chat, "Refund A").output == Receipt("A") and len(paid) == 1
    say(later := agent(["Welcome"]), chat, "Thanks")
    assert "Final result processed." in str(later.asked) and "Receipt" not in str(later.asked)


def test_an_output_function_that_may_have_run_waits_to_be_settled(chat):
    paid = []
    with pytest.raises(KeyboardInterrupt):
        say(paying(paid, KeyboardInterrupt()), chat, "Refund A")
    with pytest.raises(kernel.UncertainCall) as doubt:
        say(paying(paid, id="b"), chat, "Refund A")
    chat.settle(doubt.value.calls[0].seq, output={"order": "A"})
    assert say(paying(paid, id="c"), chat, "Refund A").output == Receipt("A") and len(paid) == 1


def test_chat_call_guards_a_side_effect_in_an_output_function_that_is_given_text(chat):
    sent = []

    def send(text: str):
        sent.append(text)
        raise KeyboardInterrupt

    def mail(text: str):
        return chat.call(send, {"text": text})

    helper = agent(["Dear Kim"] * 2, output_type=TextOutput(mail))
    with pytest.raises(KeyboardInterrupt):
        say(helper, chat, "Write to Kim")
    with pytest.raises(kernel.UncertainCall):
        say(helper, chat, "Write to Kim")
    assert sent == ["Dear Kim"]


def test_an_output_function_may_ask_for_another_try(chat):
    paid = []
    assert say(paying(paid, ModelRetry("Again")), chat, "Refund A").output == Receipt("A")
    assert paid == paid[:1] * 2 and status(chat) == "completed" and chat.pending() == []
