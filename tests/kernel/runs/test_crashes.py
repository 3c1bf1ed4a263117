"""The refund story, with real processes and side effects in a file."""

import json
import random
import time
from collections import Counter
from contextlib import suppress

import pytest

import kernel
import projections
from kernel.log import journal_of
from tests import processes

ORDERS = "ABC"


def model(messages):
    """Asks again for every refund that it sees no result for."""
    asked = {
        call["id"]: json.loads(call["function"]["arguments"])["order"]
        for message in messages
        for call in message.get("tool_calls") or ()
    }
    answered = {asked[m["tool_call_id"]] for m in messages if m["role"] == "tool"}
    calls = [
        {
            "id": f"call_{order}_{len(messages)}",
            "type": "function",
            "function": {"name": "refund", "arguments": json.dumps({"order": order})},
        }
        for order in ORDERS
        if order not in answered
    ]
    if calls:
        return {"role": "assistant", "content": None, "tool_calls": calls[:2]}
    return {"role": "assistant", "content": "All refunded."}


def agent(chat, bank, step=lambda: None, uncertain="raise"):
    def refund(order):
        step()
        processes.note(bank, order)
        step()
        return f"refunded {order}"

    with chat.run("Refund A, B and C.", key="ticket") as run:
        while not run.done:
            chat.run_tools([refund], uncertain=uncertain)
            context = projections.context(chat, budget=8000)
            chat.record(model(**context.to("openai")), context=context)


def doomed(path, session, bank, steps, slow):
    """Dies at the step with this number: before or after a write, or inside a tool."""
    left = [steps]

    def step():
        if left[0] == 0:
            processes.kill()
        left[0] -= 1
        time.sleep(slow)

    log = kernel.open(path)
    insert = journal_of(log).store.insert

    def stepping_insert(*arguments):
        step()
        positions = insert(*arguments)
        step()
        return positions

    journal_of(log).store.insert = stepping_insert
    processes.note(bank.with_suffix(".up"), "up")
    agent(log.session(session), bank, step)
    time.sleep(60)


def outcomes(chat):
    records = list(chat.events())
    return {
        records[r.event.call - 1].event.arguments["order"]: r.event
        for r in records
        if isinstance(r.event, kernel.ToolResult)
    }


@pytest.mark.posix("os.fork, to start 200 workers in time")
def test_200_kills_repeat_no_side_effect_and_lose_no_result(path, tmp_path):
    processes.in_a_new_interpreter(kill_and_resume_200_times, path, tmp_path)


def kill_and_resume_200_times(path, tmp_path):
    chance, doubted = random.Random(5), 0
    with kernel.open(path) as log:
        agent(log.session("warm-up"), tmp_path / "warm-up")
    for number in range(200):
        session, bank = f"s{number}", tmp_path / f"bank{number}"
        if number < 104:
            child = processes.start(doomed, path, session, bank, number % 26, 0)
            assert processes.wait(child) == -9
        else:
            child = processes.start(doomed, path, session, bank, -1, 0.0005)
            processes.until(bank.with_suffix(".up").exists)
            time.sleep(chance.uniform(0, 0.035))
            assert processes.kill(child) == -9
        with kernel.open(path) as log:
            chat = log.session(session)
            finished, reported = outcomes(chat), set()
            unaccounted = set(processes.noted(bank)) - set(finished)
            try:
                agent(chat, bank)
            except kernel.UncertainCall as doubt:
                reported = {call.arguments["order"] for call in doubt.calls}
                agent(chat, bank, uncertain="report")
            paid = Counter(processes.noted(bank))
            assert set(paid.values()) == {1}
            assert unaccounted <= reported
            assert set(paid) | reported == set(ORDERS) == set(outcomes(chat))
            assert finished.items() <= outcomes(chat).items()
            assert next(chat.events(last=1)).event.text == "All refunded."
            doubted += bool(reported)
    assert 40 < doubted < 200


def test_eight_workers_run_each_call_once_and_none_fails_the_run(target, tmp_path):
    def work(session):
        with kernel.open(target) as log:
            while True:
                with suppress(kernel.Conflict, kernel.OpenCalls, kernel.UncertainCall):
                    return agent(
                        log.session(session), tmp_path / session, lambda: time.sleep(0.005)
                    )

    for session in ("one", "two", "three"):
        with kernel.open(target) as log:
            chat = log.session(session)
            chat.append(kernel.UserTurn("Refund A, B and C."), key="ticket")
            chat.record(model(**projections.context(chat).to("openai")))
            assert processes.together(8, lambda _, session=session: work(session)) == [0] * 8
            assert sorted(processes.noted(tmp_path / session)) == list(ORDERS)
            assert not any(isinstance(r.event, kernel.Failure) for r in chat.events())
            assert projections.runs(chat).completed == 1
