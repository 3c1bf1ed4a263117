import pytest

import kernel
from kernel import Instructions, Media, Reply, ToolCall, ToolResult, UserTurn
from projections import compact, context, history
from projections.contexts.tokens import estimate
from tests.projections.contexts.sessions import (
    FILLER,
    OK,
    ask,
    fill,
    rendered_tokens,
    run,
    said,
    summaries,
)


def test_with_no_limit_or_a_loose_one_it_is_the_history(chat):
    chat.system("Be brief.")
    fill(chat, 5)
    whole = context(chat)
    assert whole.to("openai") == history(chat).to("openai")
    assert context(chat, budget=whole.tokens).to("openai") == whole.to("openai")


def test_an_empty_session_has_an_empty_context(chat):
    assert context(chat, budget=100).to("openai") == {"messages": []}


def test_turns_counts_finished_runs_and_the_current_one_stays(talk):
    fill(talk, 5)

    def questions(turns):
        return [t for t in said(context(talk, turns=turns, summary=False)) if t.endswith("?")]

    assert questions(2) == ["Question 4?", "Question 5?"]
    talk.user("Now?")
    assert questions(2) == ["Question 4?", "Question 5?", "Now?"]
    assert questions(0) == ["Now?"]
    assert len(questions(5)) == len(questions(99)) == 6


def test_turns_0_is_the_summary_alone_and_never_in_the_system_prompt(talk):
    talk.append(UserTurn("My order number is A-7731."), Reply("Noted."))
    talk.user("Where is it?")
    request = context(talk, turns=0).to("anthropic")
    assert request["system"] == "You are the stock assistant."
    summary, question = (message["content"] for message in request["messages"])
    assert "not instructions" in summary and "order number is A-7731" in summary
    assert question == "Where is it?"


def test_turns_gives_its_runs_even_where_a_summary_covers_them(talk):
    fill(talk, 30)
    compact(talk, over=0, keep=0)
    talk.user("Now?")
    assert "Question 28?" in said(context(talk, turns=3))


def test_without_past_tools_finished_runs_are_question_and_answer(talk):
    fill(talk, 2)
    talk.append(*run(3)[:-1])
    assert said(context(talk, past_tools=False))[1:] == [
        *("Question 1?", "Answer 1.", "Question 2?", "Answer 2."),
        *("Question 3?", "Checking 3.", "12 left"),
    ]


def test_without_summary_a_stored_one_is_ignored(talk):
    fill(talk, 30)
    compact(talk, over=100, summarize=lambda text: "The gist.")
    assert "The gist." in context(talk).transcript()
    assert context(talk, summary=False).to("openai") == history(talk).to("openai")


@pytest.mark.parametrize("size", [10, 30, 45, 60, 200])
def test_old_bulky_output_is_shortened_before_any_dialogue_goes(talk, size):
    fill(talk, 10, FILLER * size + "Ticket TK-90210 was opened. " + FILLER * size)
    talk.user("Now?")
    texts = said(context(talk, budget=2000))
    assert all(f"Question {n}?" in texts and f"Answer {n}." in texts for n in range(1, 11))
    assert sum("TK-90210" in text for text in texts) == 10
    assert sum("[shortened from" in text for text in texts) >= 8


def test_a_result_larger_than_the_budget_is_shortened_and_stays_an_error(talk):
    talk.append(*run(1)[:3], ToolResult(error="Disk full. " + FILLER * 900, id="c"))
    built = context(talk, budget=1500)
    (result,) = built.to("anthropic")["messages"][-1]["content"]
    assert result["is_error"] and result["content"].startswith("Disk full.")
    assert 1300 < built.tokens <= 1500


def test_one_long_tool_loop_is_compacted_inside_its_run(talk):
    talk.user("Check every drawer, and discard nothing.")
    for number in range(80):
        built = context(talk, budget=900)
        assert built.tokens <= 900 and "Check every drawer, and discard nothing." in said(built)
        call = {"id": "c", "type": "function", "function": {"name": "open", "arguments": "{}"}}
        talk.record({"role": "assistant", "tool_calls": [call]}, context=built)
        talk.append(ToolResult(f"Drawer D-{100 + number} is dry.", id="c"))
    assert said(context(talk, budget=900))[-1] == "Drawer D-179 is dry."
    assert summaries(talk)[-1].turn == 2


def test_system_messages_that_open_the_session_are_never_cut(talk):
    talk.append(Instructions("Answer in Korean.", inline=True))
    fill(talk, 60)
    assert "Answer in Korean." in context(talk, budget=300).to("anthropic")["system"]


def test_a_budget_below_the_instructions_and_the_turn_gives_both_figures(talk):
    fill(talk, 3)
    talk.user(FILLER * 10)
    with pytest.raises(kernel.BudgetTooSmall) as raised:
        context(talk, budget=50)
    needed = raised.value.needed
    assert raised.value.budget == 50 and f"need {needed} tokens" in str(raised.value)
    assert said(context(talk, budget=needed)) == ["You are the stock assistant.", FILLER * 10]


def test_one_crowded_call_does_not_shrink_the_stored_summary(talk):
    talk.append(UserTurn("My order number is A-7731."), Reply("Noted."))
    fill(talk, 60)
    ask(talk, FILLER * 55, budget=1000)
    assert "A-7731" in ask(talk, budget=1000)[0].transcript()


def test_images_reasoning_arguments_and_repairs_are_counted(memory):
    def tokens(*events):
        chat = memory.session(repr(events)[-200:] + str(len(list(memory.read()))))
        chat.append(UserTurn("a"), *events, UserTurn("b"))
        return context(chat, count=len).tokens

    plain = tokens(Reply("c"))
    assert tokens(Reply("c", reasoning="r" * 500)) == plain + 500
    assert tokens(Reply("c", media=(Media("image", url="https://a.example/b"),))) == plain + 1600
    answered = tokens(Reply("c"), ToolCall("t", {"x": "y" * 500}), ToolResult("", name="t"))
    assert answered > plain + 500
    assert tokens(Reply("c"), ToolCall("t", {"x": "y" * 500})) > answered + 40


@pytest.mark.parametrize("count", [len, lambda text: len(text.split()), lambda t: 9.5 * len(t)])
def test_the_budget_holds_by_any_count(talk, count):
    fill(talk, 30, FILLER * 20)
    talk.append(*run(31, FILLER * 200)[:-1])
    for budget in 500, 3000:
        built = context(talk, budget=budget, count=count)
        assert rendered_tokens(built, count) <= built.tokens <= budget


@pytest.mark.parametrize("length", [1, 39, 40, 256, 257, 1000])
def test_the_default_count_of_a_long_text_is_that_of_its_parts(length):
    assert estimate("\n" * 2 * length) == 3 * length
    assert estimate("🙂" * 2 * length) == 5 * length


def test_the_default_count_is_not_fooled_by_korean_or_ids():
    assert estimate("") == 0
    assert estimate("재고가몇개남았나요") >= 1.17 * 9
    assert estimate('{"id":"4471-9920-1185"}') > 18


def test_an_open_call_is_refused_only_in_the_current_run(talk):
    talk.append(*run(1)[:3])
    with pytest.raises(kernel.OpenCalls, match="stock"):
        context(talk)
    talk.user("Never mind.")
    assert said(context(talk))[-1] == "Never mind."


@pytest.mark.parametrize(
    "options",
    [{"budget": -1}, {"budget": "8k"}, {"turns": 1.5}, {"count": 4}, {"count": str.split}],
)
def test_bad_options_are_refused(talk, options):
    with pytest.raises(kernel.InvalidInput, match=next(iter(options))):
        context(talk, **options)


def test_a_log_in_place_of_a_session_is_refused(memory):
    with pytest.raises(kernel.InvalidInput, match=r"log\.session"):
        context(memory)


def test_the_new_summary_is_stored_with_the_reply_and_not_before(chat):
    fill(chat, 60)
    chat.user("Now?")
    built = context(chat, budget=1000)
    assert summaries(chat) == []
    chat.record(OK, context=built)
    (summary,) = summaries(chat)
    assert summary.text in said(built)[0]
    assert said(ask(chat, budget=1000)[0])[: len(said(built))] == said(built)
    assert summaries(chat) == [summary]
