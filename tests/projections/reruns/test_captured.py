import asyncio
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

import httpx2
import openai
import pydantic
import pytest

import kernel
import projections
from tests.agents import STYLES, of, play
from tests.projections.reruns.desk import TRANSCRIPT, Desk, until_last_answer
from tests.provider import Provider, says


def diverged(source, agent, **options):
    with pytest.raises(kernel.Diverged) as caught, projections.rerun(source, **options) as rerun:
        list(map(agent, rerun.inputs))
    return caught.value


@pytest.fixture
def recorded(memory, provider, client):
    Desk(client, TRANSCRIPT).record(memory, provider)
    provider.requests.clear()
    return memory


def test_a_rerun_gives_the_same_answers_and_only_reads(target, provider, client, tmp_path):
    with kernel.open(target) as log:
        answers = Desk(client, TRANSCRIPT).record(log.session("desk"), provider)
    provider.requests.clear()
    with kernel.open(target, read_only=True) as log:
        projections.export(log.session("desk"), "fixture", file=tmp_path / "desk.jsonl")
        for source in (log.session("desk"), tmp_path / "desk.jsonl"):
            desk = Desk(client, TRANSCRIPT)
            with projections.rerun(source) as rerun:
                assert list(map(desk.ask, rerun.inputs)) == answers
            assert (desk.entered, provider.requests, bool(rerun.changes)) == ([], [], False)
            assert rerun.changes.new == rerun.changes.recorded
            assert len(of(rerun.chat, kernel.ToolResult)) == 3


def seqs(chat):
    """The replies, the first call with arguments, and the replies that follow a result."""
    replies = [record.seq for record in of(chat, kernel.Reply)]
    results = [record.seq for record in of(chat, kernel.ToolResult)]
    turns = [record.seq for record in of(chat, kernel.UserTurn)]
    calls = of(chat, kernel.ToolCall)

    def reply_after(seq):
        return next((reply for reply in replies if seq and reply > seq), None)

    return {
        "first": replies[0],
        "last": replies[-1],
        "call": next((call.seq for call in calls if call.event.arguments), None),
        "after a result": reply_after(results and results[0]),
        "second turn": reply_after(turns[1:] and turns[1]),
        "last turn": reply_after(turns[-1]),
        "after the first turn": reply_after(turns[1:] and turns[1]) or replies[-1],
    }


def other_arguments(given):
    return {name: [value] for name, value in given.items()}


CHANGES = [
    ({"prompt": lambda text: text + " Be kind."}, "system", "first"),
    ({"description": "Another tool."}, "tools", "first"),
    ({"settings": {"model": "other"}}, "model", "first"),
    ({"settings": {"temperature": 0.2}}, "temperature", "first"),
    ({"question": lambda text: text + "?"}, "user", "first"),
    ({"arguments": other_arguments}, "arguments", "call"),
    ({"result": lambda text: text + "."}, "tool_result", "after a result"),
    ({"window": 1}, "user", "second turn"),
    ({"before_tool": lambda tool, given: tool(**given)}, "extra step", "after a result"),
    ({"after_turn": Desk.complete}, None, "after the first turn"),
]


def check_changes(chat, client, transcript):
    expected = seqs(chat)
    for change, field, place in CHANGES:
        desk = Desk(client, transcript, **change)
        if expected[place] is None:
            with projections.rerun(chat) as rerun:
                list(map(desk.ask, rerun.inputs))
            continue
        error = diverged(chat, desk.ask)
        if field == "extra step" and error.field == "arguments":
            continue  # The reply asks for that tool twice.
        assert (error.seq, error.field) == (expected[place], field or error.field), change
        assert not desk.entered
    desk = Desk(client, transcript)
    with pytest.raises(kernel.Diverged) as caught, projections.rerun(chat) as rerun:
        list(map(desk.ask, rerun.inputs[:-1]))
    assert (caught.value.seq, caught.value.field) == (expected["last turn"], "unused step")


def test_each_kind_of_change_diverges_at_its_step(recorded, provider, client):
    check_changes(recorded, client, TRANSCRIPT)
    assert not provider.requests


def test_public_conversations_rerun_with_the_server_stopped(corpus):
    lines = (corpus / "data" / "airline.jsonl").read_text("utf-8").splitlines()
    # All of them take minutes. KERNEL_EVERY=1 asks for that.
    chosen = lines[:: int(os.environ.get("KERNEL_EVERY", "100"))]
    transcripts = [until_last_answer(json.loads(line)["messages"]) for line in chosen]
    with kernel.open(":memory:") as log:
        chats = [log.session(str(at)) for at in range(len(transcripts))]
        with Provider() as provider:
            client = openai.OpenAI(base_url=provider.url, api_key="none", max_retries=0)
            pairs = list(zip(chats, transcripts, strict=True))
            answers = [
                Desk(client, transcript).record(chat, provider) for chat, transcript in pairs
            ]
            provider.shutdown()
        for (chat, transcript), expected in zip(pairs, answers, strict=True):
            desk = Desk(client, transcript)
            with projections.rerun(chat) as rerun:
                assert list(map(desk.ask, rerun.inputs)) == expected
            assert not desk.entered
            check_changes(chat, client, transcript)


@pytest.mark.parametrize("style", STYLES)
def test_every_way_to_keep_a_history_reruns(memory, provider, client, style):
    messages = [m for n in range(4) for m in ({"role": "user", "content": f"Q{n}?"}, says(f"A{n}"))]
    with memory.capture():
        play(provider, client, messages, style)
    with projections.rerun(memory):
        play(provider, client, messages, style)
    assert len(provider.requests) == 4


def test_the_diff_shows_only_what_changed(recorded, client):
    desk = Desk(client, TRANSCRIPT, prompt=lambda text: text.replace("brief", "kind"))
    error = diverged(recorded, desk.ask)
    assert isinstance(error, AssertionError)
    assert str(error) == (
        'Diverged at event 5 of session "desk": the system prompt differs.\n- Be brief.\n+ Be kind.'
    )
    error = diverged(recorded, Desk(client, TRANSCRIPT, description="New.").ask)
    assert error.diff.startswith('- find_order.description: "A tool."\n+ find_order.description')


def test_a_swallowed_difference_is_raised_on_leaving(recorded, provider, client):
    desk = Desk(client, TRANSCRIPT, settings={"seed": 1})

    def careless(text):
        with suppress(Exception):
            desk.ask(text)
        with suppress(Exception):
            desk.tools["find_order"](id="7")

    assert diverged(recorded, careless).field == "seed"
    assert (provider.requests, desk.entered) == ([], [])


def test_threads_and_an_inner_capture_stay_offline(recorded, provider, client):
    desk, before = Desk(client, TRANSCRIPT), len(list(recorded.log.read()))

    def ask(text):
        with recorded.capture():
            return desk.ask(text)

    with projections.rerun(recorded) as rerun, ThreadPoolExecutor(1) as pool:
        assert pool.submit(ask, rerun.inputs[0]).result() == "Hi."
        ask(rerun.inputs[1])
    assert (provider.requests, desk.entered, len(list(recorded.log.read()))) == ([], [], before)
    assert desk.tools["find_order"](id="7") and desk.entered


def test_a_thread_that_outlives_the_block_sends_nothing(recorded, provider, client):
    desk, left, errors = Desk(client, TRANSCRIPT), threading.Event(), []

    def late():
        left.wait()
        for step in (lambda: desk.ask("Hello"), lambda: desk.tools["find_order"](id="7")):
            try:
                step()
            except kernel.Diverged as error:
                errors.append(error)

    with pytest.raises(kernel.Diverged), projections.rerun(recorded):
        (thread := threading.Thread(target=late)).start()
    left.set()
    thread.join()
    assert (len(errors), provider.requests, desk.entered) == (2, [], [])
    assert Desk(client, TRANSCRIPT).ask("Hello") == "ok"


def test_it_stops_before_a_reply_that_asks_for_an_unguarded_tool(memory, provider, client):
    transcript = [*TRANSCRIPT[:2], says(None, ("wire_money", {"sum": 5})), says("Sent.")]
    paid = []

    def desk():
        made = Desk(client, transcript[:2])
        made.transcript, made.tools = (
            transcript,
            {"wire_money": lambda sum: paid.append(sum) or "ok"},
        )
        return made

    desk().record(memory, provider)
    error = diverged(memory, desk().ask)
    assert (error.field, paid) == ("unguarded", [5])
    assert "@kernel.tool" in str(error) and "wire_money" in str(error)
    with projections.rerun(memory, live_tools=["wire_money"]):
        desk().ask("Hello")
    assert paid == [5, 5]


def test_times_are_ignored_and_secrets_masked(provider, client):
    def desk(time, key):
        return Desk(client, TRANSCRIPT, prompt=lambda _: f"At {time}, with sk-{key * 40}.")

    with kernel.open(":memory:", redact=True) as log:
        desk("10:00", "a1").record(log.session(), provider)
        error = diverged(log.session(), desk("11:30", "b2").ask)
        assert "11:30" in error.diff and "b2b2" not in error.diff
        with projections.rerun(log.session(), ignore=[r"\d\d:\d\d"]) as rerun:
            list(map(desk("11:30", "b2").ask, rerun.inputs))


def test_an_erased_step_is_named(recorded, client, tmp_path):
    result = of(recorded, kernel.ToolResult)[-1]
    recorded.log.erase(session="desk", seq=result.seq)
    projections.export(recorded, "fixture", file=tmp_path / "f")
    for source in (recorded, tmp_path / "f"):
        error = diverged(source, Desk(client, TRANSCRIPT).ask)
        assert (error.seq, error.field) == (result.seq, "erased")
        with projections.rerun(source, run=1):
            Desk(client, TRANSCRIPT).ask("Hello")


def test_a_damaged_step_is_named(recorded, client, tmp_path):
    lines = projections.export(recorded, "fixture").splitlines()
    lines[5] = '{"seq":5,"event":{"type":"damaged"}}'
    (tmp_path / "f").write_text("\n".join(lines), "utf-8")
    error = diverged(tmp_path / "f", Desk(client, TRANSCRIPT).ask)
    assert (error.seq, error.field) == (5, "damaged")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_fixture_may_have_been_saved_on_windows(recorded, client, tmp_path, encoding):
    (tmp_path / "f").write_text(projections.export(recorded, "fixture"), encoding, newline="\r\n")
    with projections.rerun(tmp_path / "f") as rerun:
        assert list(map(Desk(client, TRANSCRIPT).ask, rerun.inputs)) == ["Hi.", "배송되었습니다."]


def test_one_run_goes_on_from_the_history_in_the_scratch_session(recorded, client):
    desk = Desk(client, TRANSCRIPT)
    with projections.rerun(recorded, run=2) as rerun:
        desk.past = projections.history(rerun.chat).to("openai")["messages"][1:]
        assert list(map(desk.ask, rerun.inputs)) == ["배송되었습니다."]
    assert [turn.run for turn in of(rerun.chat, kernel.UserTurn)] == [1, 2]


def test_a_live_tool_shows_its_new_result(recorded, client):
    desk = Desk(client, TRANSCRIPT)
    desk.results = ["found it"]
    error = diverged(recorded, desk.ask, live_tools=["find_order"])
    assert (error.diff, desk.entered) == ("- Error: no such order\n+ found it", ["find_order"])


def test_live_goes_on_with_the_model_but_runs_no_tool(recorded, provider, client):
    desk = Desk(client, TRANSCRIPT, question=lambda text: text.replace("7", "8"))
    provider.will(says(None, ("find_user", {"id": "kim"})), says(None, ("find_order", {"id": "8"})))
    with projections.rerun(recorded, live=True, live_tools=["wait"]) as rerun:
        desk.ask(rerun.inputs[0])
        assert not provider.requests
        with pytest.raises(kernel.ToolFailed, match="never recorded"):
            desk.ask(rerun.inputs[1])
    old, new = rerun.changes.recorded, rerun.changes.new
    assert provider.requests[1]["messages"][-1]["content"] == '{"name": "Kim"}'
    assert (desk.entered, rerun.changes.first.field) == ([], "user")
    assert new.calls == ['find_user({"id": "kim"})', 'find_order({"id": "8"})']
    assert (old.tokens, new.tokens, old.errors) == (48, 36, ["Error: no such order"])
    assert len(of(rerun.chat, kernel.Reply)) == 3


def test_live_stops_before_offering_the_model_an_unguarded_tool(recorded, provider, client):
    error = diverged(recorded, Desk(client, TRANSCRIPT, settings={"seed": 1}).ask, live=True)
    assert (error.field, error.diff, provider.requests) == ("unguarded", "+ wait", [])


@dataclass
class Parcel:
    due: date


class Lost(Exception):
    def __init__(self, code, place):
        super().__init__(f"{code} at {place}")


def test_results_keep_their_types_in_any_order(memory, provider, client):
    @kernel.tool
    async def track(id: int) -> Parcel:
        if id > 1:
            raise [Lost(4, "sea"), KeyError("id"), OSError(2, "Gone")][id - 2]
        return Parcel(date(2026, 1, id + 1))

    async def agent(order):
        messages = [{"role": "user", "content": "Track"}]
        message = client.chat.completions.create(model="m", messages=messages).choices[0].message
        messages, seen = [*messages, message], {}
        for call in order(message.tool_calls):
            id = int(json.loads(call.function.arguments)["id"])
            (got,) = await asyncio.gather(track(id), return_exceptions=True)
            seen[id] = got if isinstance(got, Parcel) else (type(got), str(got))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(got)})
        client.chat.completions.create(model="m", messages=messages)
        return seen

    provider.will(says(None, *(("track", {"id": str(id)}) for id in range(5))), "Done.")
    with memory.capture():
        first = asyncio.run(agent(list))
    with projections.rerun(memory):
        second = asyncio.run(agent(reversed))
    assert second.pop(4) == (FileNotFoundError, first.pop(4)[1])
    assert second == first


def test_a_result_whose_fields_have_aliases_keeps_its_values(memory, provider, client):
    class Order(pydantic.BaseModel):
        order_id: int = pydantic.Field(0, alias="orderId")

    @kernel.tool
    def find() -> Order:
        return Order(orderId=7)

    def agent():
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Find"}])
        return find()

    provider.will(says(None, ("find", {})))
    with memory.capture():
        first = agent()
    with projections.rerun(memory):
        assert agent() == first


def test_an_exception_of_an_unknown_class_is_tool_failed(memory):
    memory.user("Go")
    call = memory.append(kernel.ToolCall("pay", {}, direct=True))[0]
    memory.append(kernel.ToolResult(error="BankSaysNo: no", call=call.seq, error_type="BankSaysNo"))

    @kernel.tool
    def pay(): ...

    with projections.rerun(memory), pytest.raises(kernel.ToolFailed, match=r"^no$"):
        pay()


def test_a_sub_agent_reruns_only_if_its_tool_is_live(memory, provider, client, tmp_path):
    def say(prompt, text, **options):
        messages = [{"role": "system", "content": prompt}, {"role": "user", "content": text}]
        return client.chat.completions.create(model="m", messages=messages, **options)

    def agent(prompt):
        @kernel.tool
        def research(topic: str) -> str:
            return say(prompt, topic).choices[0].message.content

        desk = Desk(client, TRANSCRIPT[:2])
        desk.tools = {"research": research}
        answer = desk.ask("Hello")
        say("Write a title for it.", f"User said Hello and got {answer}")

    provider.will(says(None, ("research", {"topic": "tea"})), "Tea is old.", "It is old.", "Tea")
    with memory.capture():
        agent("You look things up.")
    projections.export(memory, "fixture", file=tmp_path / "f")
    for source in (memory, tmp_path / "f"):
        with projections.rerun(source):
            agent("Changed.")
        with projections.rerun(source, live_tools=["research"]):
            agent("You look things up.")
        error = diverged(source, lambda _: agent("Changed."), live_tools=["research"])
        assert (error.field, error.session) == ("system", of(memory, kernel.Child)[0].event.session)
    assert len(provider.requests) == 4


def test_recorded_errors_come_again(memory, provider, client):
    def agent():
        desk = Desk(client, TRANSCRIPT)
        assert desk.ask("Hello") == "Hi."
        with pytest.raises(openai.BadRequestError) as caught:
            desk.ask("More")
        return str(caught.value)

    provider.will(429, "Hi.", 400)
    with memory.capture():
        first = agent()
    with projections.rerun(memory):
        assert agent() == first
    assert len(provider.requests) == 3


def test_a_call_that_timed_out_does_so_again(memory):
    def time_out(request):
        sent.append(request)
        raise httpx2.ReadTimeout("slow")

    sent, http = [], httpx2.Client(transport=httpx2.MockTransport(time_out))
    client = openai.OpenAI(api_key="none", http_client=http, max_retries=0)
    for block in (memory.capture, lambda: projections.rerun(memory)):
        with block(), pytest.raises(openai.APITimeoutError):
            Desk(client, TRANSCRIPT).ask("Hello")
    assert len(sent) == 1


def test_a_past_that_the_first_request_brought_is_no_step(memory, provider, client):
    def agent():
        desk, asked = Desk(client, TRANSCRIPT), says(None, ("find_order", {"id": "7"}))
        result = {"role": "tool", "tool_call_id": asked["tool_calls"][0]["id"], "content": "late"}
        desk.past = [*TRANSCRIPT[1:4], asked, result]
        return desk.complete()["content"]

    provider.will("It is late.")
    with memory.capture():
        agent()
    with projections.rerun(memory) as rerun:
        assert (agent(), rerun.inputs) == ("It is late.", [TRANSCRIPT[3]["content"]])


def test_an_imported_transcript_checks_the_prompt_and_each_run(memory, provider, client):
    messages, ids = [], []
    for message in TRANSCRIPT:
        ids += [call["id"] for call in message.get("tool_calls", ())]
        messages.append(
            message | ({"tool_call_id": ids.pop(0)} if message["role"] == "tool" else {})
        )
    memory.record([*messages, {"role": "user", "content": "Bye"}])
    desk = Desk(client, TRANSCRIPT, window=1)
    with projections.rerun(memory) as rerun:
        assert list(map(desk.ask, rerun.inputs)) == ["Hi.", "배송되었습니다."]
    assert diverged(memory, Desk(client, TRANSCRIPT, prompt=str.upper).ask).field == "system"
    assert diverged(memory, Desk(client, TRANSCRIPT, result=str.upper).ask).field == "tool_result"
    assert (desk.entered, provider.requests) == ([], [])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"run": 9}, kernel.NotFound, "no run 9"),
        ({"run": "1"}, kernel.InvalidInput, "run"),
        ({"ignore": ["("]}, kernel.InvalidInput, "regular expressions"),
        ({"live_tools": [7]}, kernel.InvalidInput, "list of names"),
        ({"allow": [7]}, kernel.InvalidInput, "hosts and programs"),
        ({"source": "missing.jsonl"}, kernel.NotFound, "--to fixture"),
        ({"source": __file__}, kernel.InvalidInput, "Line 1"),
        ({"source": None}, kernel.InvalidInput, "session"),
    ],
)
def test_bad_input_is_named(recorded, options, error, words):
    with pytest.raises(error, match=words):
        projections.rerun(**{"source": recorded, **options})
