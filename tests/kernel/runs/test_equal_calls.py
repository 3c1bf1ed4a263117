"""A new call for something that an earlier one may have done."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pytest

import kernel
from kernel import Reply, ToolCall
from kernel.log import journal_of


class Crash(BaseException):
    pass


class Bank:
    """Its `refund` ends in each of `endings` in turn, after the money has gone."""

    def __init__(self, *endings, **options):
        self.keys, endings = [], list(endings)

        @kernel.tool(**options)
        def refund(order, reason="", currency="KRW"):
            self.keys.append(kernel.idempotency_key())
            if endings and (ending := endings.pop(0)):
                raise ending
            return f"receipt {len(self.keys)}"

        self.refund = refund

    def ask(self, chat, *calls, uncertain="raise", hold=None):
        """The model makes these calls. Gives what it is told."""
        chat.append(Reply(""), *(ToolCall("refund", call) for call in calls or [A]))
        with suppress(Crash):
            results = chat.run_tools([self.refund], uncertain=uncertain, hold=hold)
            return [record.event.text for record in results]


A = {"order": "7"}


def crashed(chat, **options):
    chat.user("Refund 7")
    (bank := Bank(Crash, **options)).ask(chat)
    return bank


@pytest.mark.parametrize("settled", ["first", "second"])
@pytest.mark.parametrize("how", [{"output": "by hand"}, {"allow": True}, {"error": "No."}])
def test_it_waits_until_either_call_is_settled(target, chat, settled, how):
    bank = crashed(chat)
    with kernel.open(target) as restarted:
        chat = restarted.session(chat.id)
        chat.user("Did that work?")
        with pytest.raises(kernel.UncertainCall, match="repeats an earlier call"):
            bank.ask(chat)
        first, second = chat.pending()
        assert (second.reason, second.equals.seq) == ("equal", first.seq)
        assert second.idempotency_key == first.idempotency_key == bank.keys[0]
        chat.settle((first if settled == "first" else second).seq, **how)
        chat.run_tools([bank.refund])
        assert chat.pending() == []
    runs_again = "allow" in how or ("error" in how and settled == "first")
    assert bank.keys == bank.keys[:1] * (1 + runs_again)


def test_a_model_is_told_unknown_once_and_gets_what_a_person_finds_out_later(chat):
    bank = crashed(chat)
    (told,) = chat.run_tools([bank.refund], uncertain="report")
    with pytest.raises(kernel.UncertainCall):
        bank.ask(chat, uncertain="report")
    chat.undo()
    chat.user("Something else")
    chat.reply("Fine.")
    assert chat.settle(told.event.call, output="by hand").event.late
    chat.user("And my refund?")
    assert bank.ask(chat) == ["by hand"]
    assert bank.ask(chat) == ["receipt 2"]  # It has seen that result, and asks knowing it.


@pytest.mark.parametrize("ending", ["crashed", "failed", "undone", "edited"])
def test_another_try_gets_each_result_by_occurrence(target, chat, ending):
    bank = Bank()
    with suppress(ValueError), chat.run("Refund 7, twice"):
        assert bank.ask(chat, A, A) == ["receipt 1", "receipt 2"]
        if ending == "failed":
            raise ValueError
    if ending in ("undone", "edited"):
        chat.reply("Done.")
        chat.undo()
    with kernel.open(target) as restarted:
        chat = restarted.session(chat.id)
        chat.user("Refund 7, twice" + "!" * (ending == "edited"))
        assert bank.ask(chat, A, A, A) == ["receipt 1", "receipt 2", "receipt 3"]
        assert bank.ask(chat) == ["receipt 4"]
    assert len(set(bank.keys)) == 4


def test_a_request_that_was_answered_is_a_new_one_when_it_comes_again(chat):
    bank = Bank()
    for number in (1, 2):
        chat.user("Refund 7")
        assert bank.ask(chat) == [f"receipt {number}"]
        chat.reply("Done.")


def test_runs_that_were_undone_together_are_matched_in_their_places(chat):
    bank = Bank()
    for _ in range(2):
        for number, text in enumerate(["Refund 7", "Once more"], 1):
            chat.user(text)
            assert bank.ask(chat) == [f"receipt {number}"]
            chat.reply("Done.")
        chat.undo(2)
    chat.user("A new conversation")
    assert bank.ask(chat) == ["receipt 3"]


def test_a_retry_after_a_failure_has_its_key_and_a_knowing_repeat_has_a_new_one(chat):
    chat.user("Refund 7")
    bank = Bank(TimeoutError, TimeoutError)
    for _ in range(4):
        bank.ask(chat)
    assert bank.keys[0] == bank.keys[1] == bank.keys[2] != bank.keys[3]


@pytest.mark.parametrize(
    ("identity", "arguments", "equal"),
    [
        (None, {"order": 7}, True),
        (None, {"currency": "KRW", "order": "7"}, True),
        (None, {"order": "7", "currency": "USD"}, False),
        (None, {"order": "7", "reason": "늦은 배송"}, False),
        (["order"], {"order": "7", "reason": "늦은 배송"}, True),
        (["order"], {"order": "8"}, False),
    ],
)
def test_which_calls_are_equal(chat, identity, arguments, equal):
    bank = crashed(chat, identity=identity)
    chat.user("Again")
    with suppress(kernel.UncertainCall):
        bank.ask(chat, arguments)
    assert len(bank.keys) == (1 if equal else 2)


def test_another_conversation_is_not_held_back(log, chat):
    bank = crashed(chat)
    (other := log.session("other")).user("Refund 7")
    assert bank.ask(other) == ["receipt 2"]


@pytest.mark.parametrize("mark", ["repeatable", "readOnlyHint", "idempotent_hint"])
def test_a_repeatable_tool_is_exempt(chat, mark):
    bank = crashed(chat)
    if mark == "repeatable":
        kernel.repeatable(bank.refund)
    else:
        bank.refund.annotations = SimpleNamespace(**{mark: True})
    chat.user("Refund 7")
    assert bank.ask(chat) == ["receipt 2"]


@pytest.mark.parametrize("crashes_in", ["parent", "child"])
def test_a_session_and_its_children_are_one(chat, crashes_in):
    chat.user("Go")
    first, second = chat, chat.child("clerk")
    bank = crashed(first if crashes_in == "parent" else second)
    for _ in range(3):
        chat.user("Later")
        chat.reply("Fine.")
    (asker := second if crashes_in == "parent" else first).user("Refund it")
    with pytest.raises(kernel.UncertainCall):
        bank.ask(asker)
    asker.settle(asker.pending()[-1].seq, output="by hand")
    assert (first.pending(), second.pending(), len(bank.keys)) == ([], [], 1)


def test_what_a_failed_tool_had_done_inside_is_not_done_again(chat):
    bank, mails = Bank(), [ConnectionError, None]

    def close_ticket():
        receipt = chat.call(bank.refund, A)
        if error := mails.pop(0):
            raise error
        return receipt

    chat.user("Close it")
    for _ in range(2):
        chat.append(Reply(""), ToolCall("close_ticket", {}))
        (result,) = chat.run_tools([close_ticket])
    assert (result.event.output, len(bank.keys)) == ("receipt 1", 1)


def test_a_call_of_the_program_is_held_against_an_earlier_try(chat):
    bank = Bank()
    for _ in range(2):
        with suppress(ValueError), chat.run("Refund 7"):
            assert [chat.call(bank.refund, A) for _ in "ab"] == ["receipt 1", "receipt 2"]
            raise ValueError


def test_two_approvals_of_one_request_pay_once(chat):
    bank = Bank()
    for _ in range(2):
        chat.user("Refund 7")
        bank.ask(chat, hold=["refund"])
    for call in chat.pending():
        chat.settle(call.seq, allow=True)
        assert chat.run_tools([bank.refund])[0].event.output == "receipt 1"


@pytest.mark.parametrize("told", [False, True])
@pytest.mark.parametrize("style", ["plain", "async"])
@pytest.mark.parametrize("answer", ["found", kernel.NotFound("No."), ConnectionError()])
def test_check_settles_a_call_with_nobody_watching(chat, answer, style, told):
    asked = []

    def find(call):
        asked.append((call.arguments, call.idempotency_key))
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def afind(call):
        return find(call)

    bank = crashed(chat, check=find if style == "plain" else afind)
    if told:
        chat.run_tools({"refund": Bank().refund}, uncertain="report")
        chat.append(Reply(""), ToolCall("refund", A))
    run = partial(chat.run_tools, [bank.refund])
    if isinstance(answer, ConnectionError):
        with pytest.warns(RuntimeWarning, match="check"), pytest.raises(kernel.UncertainCall):
            run()
    else:
        (result,) = run() if told else asyncio.run(chat.arun_tools([bank.refund]))
        assert result.event.output == ("found" if answer == "found" else "receipt 2")
    assert asked == [(A, bank.keys[0])] and len(set(bank.keys)) == 1


def test_a_check_that_finds_nothing_proves_nothing_about_a_call_with_no_key(chat):
    def find(call):
        raise kernel.NotFound("No.")

    bank = Bank(check=find)
    chat.append(kernel.UserTurn("Go"), Reply(""), ToolCall("refund", A), kernel.Import("f", "x"))
    with pytest.raises(kernel.UncertainCall):
        chat.run_tools([bank.refund])


@pytest.mark.parametrize("options", [{"identity": ["oder"]}, {"identity": []}, {"check": "find"}])
def test_a_mistyped_option_is_refused(options):
    with pytest.raises(kernel.InvalidInput, match=next(iter(options))):
        Bank(**options)


def test_a_running_call_is_waited_for_and_never_checked_or_settled(target, chat):
    began, go_on, asked = threading.Event(), threading.Event(), []

    @kernel.tool(check=asked.append)
    def refund(order):
        began.set()
        go_on.wait(30)
        return "paid"

    chat.append(kernel.UserTurn("Refund 7"), Reply(""), ToolCall("refund", A))
    with ThreadPoolExecutor() as pool, kernel.open(target) as log:
        pool.submit(chat.run_tools, [refund])
        began.wait(30)
        (call,) = (other := log.session(chat.id)).pending()
        assert (call.running, call.uncertain) == (True, False)
        for step in (other.undo, partial(other.settle, call.seq, error="Lost.")):
            with pytest.raises(kernel.Busy, match="is running"):
                step()
        other.append(kernel.UserTurn("Hello?"), Reply(""), ToolCall("refund", A))
        second = pool.submit(other.run_tools, [refund])
        assert not wait([second], timeout=0.1).done
        go_on.set()
        assert second.result()[0].event.repeats.seq == call.seq
    assert asked == []


@pytest.mark.parametrize("style", ["plain", "async"])
def test_a_cancelled_caller_returns_at_once_and_its_tool_is_recorded(chat, style):
    began, go_on = threading.Event(), threading.Event()

    def plain():
        began.set()
        return go_on.wait(30)

    async def awaited():
        return await asyncio.to_thread(plain)

    async def main():
        tools = {"pay": plain if style == "plain" else awaited}
        caller = asyncio.create_task(chat.arun_tools(tools))
        await asyncio.to_thread(began.wait, 30)
        caller.cancel()
        await asyncio.wait([caller])
        assert chat.pending()[0].running
        go_on.set()
        assert await chat.arun_tools(tools) == []

    chat.append(kernel.UserTurn("Pay"), Reply(""), ToolCall("pay", {}))
    asyncio.run(main())
    assert next(chat.events(last=1)).event.output is True


def test_a_thread_does_not_wait_for_itself(log, chat):
    async def request():
        with chat.run("Hello"):
            await asyncio.sleep(0.01)

    async def main():
        await asyncio.gather(request(), request())

    with pytest.raises(kernel.Busy, match="async with"):
        asyncio.run(main())


def test_the_model_is_told_once_of_an_erased_call_however_it_words_the_next(log, chat):
    chat.append(kernel.UserTurn("Refund 7"), Reply(""), ToolCall("refund", A))
    log.erase(session=chat.id, seq=3)
    chat, bank = chat.fork(), Bank()
    chat.user("Any news?")
    with pytest.raises(kernel.UncertainCall):
        bank.ask(chat)
    chat.undo()
    chat.user("Did that work?")
    (told,) = bank.ask(chat, {"order": "7", "reason": "late"}, uncertain="report")
    assert "unknown" in told
    with pytest.raises(kernel.UncertainCall):
        bank.ask(chat, {"order": "7", "reason": "delayed"}, uncertain="report")
    assert not bank.keys


def test_a_key_is_refused_for_other_content_and_after_an_erasure(log, chat):
    for tags in ({"prompt": "v1"}, {"prompt": "v2"}):
        with chat.run("Refund 7", key="ticket", tags=tags) as run:
            assert run.number == 1
    with pytest.raises(kernel.InvalidInput, match="other content"), chat.run("Bye", key="ticket"):
        pass
    log.erase(session=chat.id)
    chat.user("Hello again")
    with pytest.raises(kernel.Conflict, match="erased"), chat.run("Refund 7", key="ticket"):
        pass
    with pytest.raises(kernel.Conflict, match="erased"):
        chat.append(kernel.UserTurn("Refund 7"), key="ticket")


def test_a_new_process_does_not_read_a_long_past_to_look_for_equal_calls(path, monkeypatch):
    bank = Bank()
    with kernel.open(path, durability="normal") as log:
        for number in range(100):
            (chat := log.session()).user(f"Refund {number}")
            bank.ask(chat, {"order": number})
            chat.reply("Done.")
    with kernel.open(path) as log:
        store, rows = journal_of(log).store, []
        fetch = store.fetch
        monkeypatch.setattr(store, "fetch", lambda *a: rows.extend(found := fetch(*a)) or found)
        log.session().user("Refund 7")
        assert bank.ask(log.session()) == ["receipt 101"]
    assert len(rows) < 150
