"""What Pydantic AI blocks, rewrites or edits, and what its delegates spend."""

import pytest
from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, Tool, ToolApproved
from pydantic_ai import messages as m
from pydantic_ai.capabilities import ProcessHistory

import kernel
import projections
from kernel.adapters.pydantic_ai import KernelCapability
from tests.kernel.adapters.pydantic_agent import agent, say
from tests.kernel.adapters.recorded import events, status

streaming = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def chat():
    with kernel.open(":memory:", redact=True) as log:
        yield log.session("chat", user="u")


def said(messages):
    return [part.content for message in messages for part in message.parts]


def gist(messages):
    if len(messages) < 5:
        return messages
    return [m.ModelRequest([m.UserPromptPart(f"Gist of {said(messages)[0]}")]), messages[-1]]


@streaming
def test_a_summary_is_kept_until_it_is_undone_or_what_it_repeats_is_erased(chat, stream):
    helper = agent(["Ok"] * 6, capabilities=[ProcessHistory(gist)])
    for prompt in ("HIDDEN", "2", "3", "4"):
        say(helper, chat, prompt, stream=stream)
    assert said(helper.asked[-1]) == ["Gist of HIDDEN", "3", "Ok", "4"]
    assert len(events(chat, kernel.events.State)) == 1 and projections.runs(chat).completed == 4
    chat.undo()
    chat.undo()
    say(plain := agent(["Ok"]), chat, "5")
    assert said(plain.asked[0]) == ["HIDDEN", "Ok", "2", "Ok", "5"]
    chat.log.erase(session="chat", seq=1)
    assert "HIDDEN" not in str(list(chat.events()))


@streaming
def test_a_run_that_no_processor_changes_stores_no_rewrite(chat, stream):
    def echo(password: str):
        return password

    secret = "sk-" + "aB3x" * 10
    say(
        agent([[("c", "echo", {"password": secret})], "Ok"], [echo], system_prompt="Shop."),
        chat,
        secret,
        stream=stream,
    )
    assert not events(chat, kernel.events.State)


@streaming
@pytest.mark.parametrize("kind", [str, list[str]])
def test_an_answer_that_a_validator_blocks_leaves_only_its_cost(chat, stream, kind):
    line = "HIDDEN" if kind is str else [("f", "final_result", {"response": ["HIDDEN"]})]
    helper = agent([line], output_type=kind)

    @helper.output_validator
    def block(output):
        raise PermissionError

    with pytest.raises(PermissionError):
        say(helper, chat, "Go", stream=stream)
    assert not [r for r in chat.events() if "HIDDEN" in repr(r.event)]
    assert status(chat) == "failed" and projections.usage(chat).replies == 1


@streaming
def test_structured_output_is_one_reply_with_settings_and_time(chat, stream):
    helper = agent([[("f", "final_result", {"response": 3})]], output_type=int)
    say(helper, chat, "Go", stream=stream, model_settings={"temperature": 0.5, "timeout": 9})
    used = projections.usage(chat)
    assert (used.replies, used.unmetered, status(chat)) == (1, 0, "completed")
    assert set(events(chat, kernel.events.Settings)[0].data) == {"model", "temperature", "tools"}
    assert events(chat, kernel.Reply)[0].duration > 0


def test_a_cached_response_is_recorded_each_time(chat):
    cached = m.ModelResponse([m.TextPart("Same")], run_id="earlier")
    for prompt in "12":
        say(agent([cached]), chat, prompt)
    assert [reply.text for reply in events(chat, kernel.Reply)] == ["Same"] * 2


def test_edited_arguments_are_shown_and_masked(chat):
    shown, secret = [], "sk-" + "aB3x" * 10

    def pay(to: str):
        shown.extend([to, chat.pending()[0].arguments["to"]])

    tools = [Tool(pay, requires_approval=True)]
    helper = agent(
        [[("p", "pay", {"to": "A"})], "Ok"], tools, output_type=[str, DeferredToolRequests]
    )
    say(helper, chat, "Go")
    edit = ToolApproved(override_args={"to": f"B {secret}"})
    say(helper, chat, None, deferred_tool_results=DeferredToolResults(approvals={"p": edit}))
    assert shown[0] == f"B {secret}" and shown[1].startswith("B ")
    assert events(chat, kernel.ToolStarted)[-1].arguments == {"to": shown[1]}
    assert secret not in str(list(chat.events()))


@streaming
@pytest.mark.parametrize("where", [None, "child", "own"])
def test_delegates_are_children_whose_tokens_count_once(chat, stream, where):
    async def ask(ctx: RunContext, records: bool):
        own = where and records and (chat.child("c") if where == "child" else chat.log.session("o"))
        capabilities = [KernelCapability(own)] if own else []
        return (await agent(["Found"]).run("?", usage=ctx.usage, capabilities=capabilities)).output

    calls = [("a", "ask", {"records": True}), ("b", "ask", {"records": False})]
    result = say(agent([calls, "Done"], [ask]), chat, "Go", stream=stream)
    assert len(events(chat, kernel.events.Child)) >= (2 if where else 1)
    spent = result.usage.input_tokens
    assert projections.usage(chat).input == projections.usage(chat.log).input == spent


def test_a_version_that_lacks_a_private_detail_is_refused(chat, monkeypatch):
    monkeypatch.delattr(m, "_DEFERRED_PAUSE_KEY")
    with pytest.raises(kernel.MissingExtra, match="Install a version"):
        KernelCapability(chat)
