import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pydantic
import pytest

import kernel
import projections
from kernel import Import, Reply, ToolCall, ToolResult, ToolStarted, UserTurn
from tests import processes


def ask(chat, *calls, stop=None):
    """A run in which the model has made these calls. Gives their seqs."""
    made = [ToolCall(name, arguments, id=f"c{n}") for n, (name, arguments) in enumerate(calls)]
    return [record.seq for record in chat.append(UserTurn("go"), Reply("", stop=stop), *made)[2:]]


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay(order: str):
        paid.append(order)
        return f"paid {order}"

    return pay


def test_open_calls_are_claimed_run_and_answered_once(chat, pay, paid):
    seqs = ask(chat, ("pay", {"order": "A"}), ("send", {"order": "B"}))
    results = chat.run_tools([pay, {"send": pay}])
    assert [(r.event.call, r.event.output) for r in results] == [(3, "paid A"), (4, "paid B")]
    assert [r.event.call for r in chat.events() if type(r.event) is ToolStarted] == seqs
    assert (chat.run_tools([pay]), chat.pending(), paid) == ([], [], ["A", "B"])


def test_tools_that_are_made_by_one_def_each_keep_their_own_types_and_defaults(chat):
    def tool_for(kind, *defaults):
        def show(value: kind):
            return repr(value)

        show.__defaults__ = defaults
        return show

    def shown(tool, **arguments):
        ask(chat, ("show", arguments))
        result = chat.run_tools([tool])[0].event
        chat.reply("Done.")
        return result.error_type or result.output

    assert [shown(tool_for(kind), value="7") for kind in (int, str)] == ["7", "'7'"]
    assert [shown(tool_for(int, 5)), shown(tool_for(int))] == ["5", "InvalidArguments"]


@pytest.mark.parametrize(
    ("name", "arguments", "kind", "says"),
    [
        ("divide", {"by": 0}, "ZeroDivisionError", "ZeroDivisionError: division by zero"),
        ("multiply", {}, "UnknownTool", "Tools: divide"),
        ("divide", {}, "InvalidArguments", "it takes (by)"),
        ("divide", {"by": 1, "also": 2}, "InvalidArguments", "'also'"),
        ("divide", {"by": "two"}, "InvalidArguments", "by: Expected `int`"),
        ("divide", '{"by": ', "InvalidArguments", "not a JSON object"),
    ],
)
def test_what_goes_wrong_becomes_a_result_that_the_model_can_read(
    chat, name, arguments, kind, says
):
    def divide(by: int):
        return 1 / by

    ask(chat, (name, arguments))
    result = chat.run_tools([divide])[0].event
    assert result.error_type == kind
    assert says in projections.context(chat).to("openai")["messages"][-1]["content"]
    assert (result.traceback is not None) == (kind == "ZeroDivisionError")


def test_arguments_are_converted_to_the_annotated_types(chat):
    class Seat(pydantic.BaseModel):
        row: int

    def book(day: date, seats: list[Seat], count: int, note=None):
        return [day.month, seats[0].row, count + 1]

    ask(chat, ("book", {"day": "2026-03-01", "seats": [{"row": 4}], "count": "2"}))
    assert chat.run_tools([book])[0].event.output == [3, 4, 3]


def test_the_last_call_of_a_reply_that_was_cut_off_is_not_run(chat, pay, paid):
    ask(chat, ("pay", {"order": "A"}), ("pay", {"order": "B-par"}), stop="length")
    assert [r.event.error_type for r in chat.run_tools([pay])] == [None, "CutOff"]
    assert paid == ["A"]


@pytest.mark.parametrize("doubt", [ToolStarted(3), Import("history.json", "openai")])
def test_a_call_that_may_have_run_is_raised_or_reported(chat, pay, paid, doubt):
    ask(chat, ("pay", {"order": "B"}))
    chat.append(doubt, ToolCall("pay", {"order": "C"}))
    with (
        pytest.raises(kernel.UncertainCall, match=r"pay \(event 3\).*settle") as caught,
        chat.run(),
    ):
        chat.run_tools([pay])
    assert caught.value.calls == chat.pending()
    with pytest.raises(kernel.OpenCalls):
        projections.context(chat)
    assert "unknown" in chat.run_tools([pay], uncertain="report")[0].event.error
    assert (paid, projections.runs(chat).failed) == (["C"], 0)


def test_a_repeatable_tool_runs_again_with_the_same_key(chat):
    keys = []

    @kernel.repeatable
    def pay():
        keys.append(kernel.idempotency_key())
        if len(keys) == 1:
            raise KeyboardInterrupt

    ask(chat, ("pay", {}), ("pay", {}))
    with pytest.raises(KeyboardInterrupt):
        chat.run_tools([pay])
    assert chat.pending()[0].idempotency_key == keys[0]
    chat.run_tools([pay])
    assert keys[0] == keys[1] != keys[2]
    with pytest.raises(kernel.InvalidInput):
        kernel.idempotency_key()


def test_a_repeatable_tool_is_not_run_beside_a_live_worker(path, tmp_path):
    @kernel.repeatable
    def slow():
        processes.note(tmp_path / "ran", "once")
        processes.until((tmp_path / "go").exists)

    with kernel.open(path) as log:
        chat = log.session()
        ask(chat, ("slow", {}))
        worker = processes.start(chat.run_tools, [slow])
        processes.until((tmp_path / "ran").exists)
        with ThreadPoolExecutor() as pool:
            second = pool.submit(chat.run_tools, [slow])
            assert not wait([second], timeout=0.2).done
            assert processes.noted(tmp_path / "ran") == ["once"]
            processes.kill(worker)
            (tmp_path / "go").touch()
            assert len(second.result()) == 1


def test_a_late_result_is_kept_and_is_no_second_answer(log, chat):
    def slow():
        log.session("chat").append(ToolResult(error="gave up", call=seq))
        return "the slow answer"

    (seq,) = ask(chat, ("slow", {}))
    assert chat.run_tools([slow])[0].event.late
    messages = projections.history(chat).to("openai")["messages"]
    assert [m["content"] for m in messages[2:]] == ["Error: gave up"]


def test_a_masked_argument_reaches_its_tool_or_the_call_is_refused(path):
    secret = {"password": "hunter2-Xk29"}
    tools = {"login": lambda password: password == secret["password"]}
    with kernel.open(path, redact=True) as log:
        ask(log.session(), ("login", secret))
        assert log.session().run_tools(tools)[0].event.output is True
        ask(log.session(), ("login", secret))
    with kernel.open(path, redact=True) as log:
        assert log.session().run_tools(tools)[0].event.error_type == "MaskedArguments"


def test_an_edit_that_was_masked_is_never_run_with_its_mask(path):
    with kernel.open(path, redact=True) as log:
        ask(chat := log.session(), ("login", {"password": ""}))
        (call,) = chat.pending()
        edit = kernel.ToolStarted(call.seq, name="login", arguments={"password": "hunter2-Xk29"})
        chat.append(kernel.ToolStarted(call.seq), edit)
        chat.settle(call.seq, allow=True)
        (result,) = chat.run_tools({"login": lambda password: password})
    assert result.event.error_type == "MaskedArguments"


def test_async_and_plain_tools_run_at_once_and_are_recorded_as_they_end(chat):
    both = threading.Barrier(2, timeout=60)

    def plain():
        both.wait()
        processes.until(lambda: len(chat.pending()) == 1)
        return kernel.idempotency_key()

    async def awaited():
        await asyncio.to_thread(both.wait)
        return "first"

    ask(chat, ("plain", {}), ("awaited", {}))
    with pytest.raises(kernel.InvalidInput, match="arun_tools"):
        chat.run_tools([plain, awaited])
    first, second = asyncio.run(chat.arun_tools([plain, awaited]))
    assert (first.event.output, len(second.event.output)) == ("first", 32)


def test_a_cancelled_call_is_left_uncertain(chat):
    async def cancel_it():
        started = asyncio.Event()

        async def slow():
            started.set()
            await asyncio.sleep(60)

        task = asyncio.create_task(chat.arun_tools([slow]))
        await started.wait()
        task.cancel()
        await task

    ask(chat, ("slow", {}))
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel_it())
    assert [call.uncertain for call in chat.pending()] == [True]


def test_call_returns_or_raises_as_its_function_did(chat, pay, paid):
    async def later():
        return 7

    with chat.run("go"):
        assert [chat.call(pay, {"order": "A"}) for _ in range(2)] == ["paid A"] * 2
        assert asyncio.run(chat.call(later)) == 7
        with pytest.raises(ZeroDivisionError):
            chat.call(lambda: 1 / 0)
    results = [r.event for r in chat.events() if type(r.event) is ToolResult]
    assert ([r.failed for r in results], paid) == ([False, False, False, True], ["A", "A"])


def test_a_resumed_program_repeats_none_of_its_calls(log, paid):
    def pay(order):
        paid.append(order)
        if order == "B":
            raise KeyboardInterrupt
        return f"paid {order}"

    def program():
        chat = log.session("chat")
        with chat.run("pay", key="ticket"):
            return [chat.call(pay, {"order": order}) for order in "AABC"]

    with pytest.raises(KeyboardInterrupt):
        program()
    with pytest.raises(kernel.UncertainCall) as caught:
        program()
    log.session("chat").settle(caught.value.calls[0].seq, output="B went through")
    assert program() == program() == ["paid A", "paid A", "B went through", "paid C"]
    assert paid == list("AABC")


def test_a_call_inside_a_tool_is_counted_but_not_in_the_history(chat, pay, paid):
    attempts = []

    @kernel.repeatable
    def checkout():
        attempts.append(chat.call(pay, {"order": "A"}))
        if len(attempts) == 1:
            raise KeyboardInterrupt
        return "checked out"

    ask(chat, ("checkout", {}))
    with pytest.raises(KeyboardInterrupt):
        chat.run_tools([checkout])
    chat.run_tools([checkout])
    assert (attempts, paid) == (["paid A"] * 2, ["A"])
    assert "paid A" not in str(projections.history(chat).to("openai"))
    assert projections.runs(chat).tool_calls == 2


def test_a_call_that_another_worker_has_finished_meanwhile_is_no_doubt(chat):
    theirs, _ = ask(chat, ("slow", {}), ("slow", {}))
    chat.append(ToolStarted(theirs))
    assert len(chat.run_tools({"slow": lambda: chat.settle(theirs, output="done").seq})) == 1


def test_paths_and_the_arguments_of_wrapped_tools_are_converted(chat):
    def read(root, file: Path, day: date, client: "Unresolved" = None):  # noqa: F821
        return f"{root}/{file.stem}/{day.year}"

    ask(chat, ("read", {"file": "a.txt", "day": "2026-03-01"}))
    assert chat.run_tools({"read": partial(read, "top")})[0].event.output == "top/a/2026"


def test_a_validator_that_raises_anything_gives_an_error_result(chat):
    @dataclass
    class Seat:
        row: str

        def __post_init__(self):
            raise KeyError(self.row)

    def book(seat: Seat): ...

    ask(chat, ("book", {"seat": {"row": "Z"}}))
    assert "seat: KeyError: 'Z'" in chat.run_tools([book])[0].event.error


def test_refusals_and_results_that_masking_lengthens_are_clipped_to_fit():
    with kernel.open(":memory:", max_event_bytes=1024, redact=True) as log:
        ask(log.session(), ("x" * 600, {}), ("env", {}))
        results = log.session().run_tools({"env": lambda: "password=Xk29ab!\n" * 48})
    assert [record.event.clipped for record in results] == [True, True]


@pytest.mark.parametrize("hold", [True, 5, [["pay"]], asyncio.sleep])
def test_a_hold_of_the_wrong_kind_runs_nothing(chat, pay, paid, hold):
    ask(chat, ("pay", {"order": "A"}))
    with pytest.raises(kernel.InvalidInput, match="hold"):
        chat.run_tools([pay], hold=hold)
    assert not paid


def test_only_true_allows_a_call(chat):
    (seq,) = ask(chat, ("pay", {"order": "A"}))
    with pytest.raises(kernel.InvalidInput, match="True or False"):
        chat.settle(seq, allow="no")


def test_a_held_call_that_is_allowed_after_the_next_user_turn_is_run(chat, pay, paid):
    a, _ = ask(chat, ("pay", {"order": "A"}), ("pay", {"order": "B"}))
    chat.run_tools([pay], hold=["pay"])
    chat.user("Yes, pay A.")
    chat.settle(a, allow=True)
    assert [record.event.call for record in chat.run_tools([pay])] == [a]
    assert (chat.run_tools([pay]), paid) == ([], ["A"])
    assert "paid A" in str(projections.context(chat).to("openai"))


def test_a_value_that_cannot_be_inspected_does_not_cost_the_result(chat):
    released = memoryview(b"x")
    released.release()
    odd = [released, Mock(spec=str), "kept"]
    ask(chat, ("odd", {}))
    assert chat.run_tools({"odd": lambda: odd})[0].event.output[-1] == "kept"
    with pytest.raises(kernel.InvalidInput):
        chat.append(kernel.Custom("odd", Mock(spec=str)))
