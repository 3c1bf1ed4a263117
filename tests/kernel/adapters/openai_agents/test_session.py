import asyncio
import random

import pytest
from agents import SessionSettings, SQLiteSession

import kernel
import projections
from kernel.adapters.openai_agents import KernelSession
from kernel.log import stream_of
from tests.kernel.adapters.agents_agent import agent, items, say


def some_item(rng):
    text, id = rng.choice(["", "hi", "$text", "é\n\ud800", "Error: no"]), f"c{rng.randrange(3)}"
    said = {"type": "output_text", "text": text, "annotations": []}
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "low"}
    arguments = rng.choice(['{"a": 1}', '{"a":1.0 }', "{", ""])
    return rng.choice(
        [
            {"role": rng.choice(["user", "system", "developer", "assistant"]), "content": text},
            {"role": "user", "content": [{"type": "input_text", "text": text}, image]},
            {"type": "message", "id": "m", "role": "assistant", "content": [said, said]},
            {"type": "message", "role": "assistant", "content": [{**said, "parsed": None}]},
            {"type": "reasoning", "id": "rs", "summary": [{"type": "summary_text", "text": text}]},
            {"type": "function_call", "call_id": id, "name": "f", "arguments": arguments},
            {"type": "function_call", "call_id": id, "name": "f", "arguments": "{}", "id": None},
            {"type": "function_call_output", "call_id": id, "output": text},
            {"type": "function_call_output", "call_id": id, "output": [image]},
            {"type": "function_call_output", "output": {"no": "call"}},
            {"type": "shell_call", "call_id": id, "action": {"commands": ["ls"]}},
            {"type": "web_search_call", "id": "ws", "status": "completed"},
            {"type": "not_invented_yet", "data": [text, None]},
            {"role": "tool", "content": None},
            {"id": "reference"},
            {},
        ]
    )


@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_add_get_pop_and_clear_answers_as_sqlite_session_does(chat, seed):
    rng = random.Random(seed)
    settings = SessionSettings(limit=rng.choice([None, 3]))
    ours = KernelSession(chat, session_settings=settings)
    theirs = SQLiteSession("chat", session_settings=settings)

    async def compare():
        for _ in range(150):
            method, *arguments = rng.choices(
                [
                    ("add_items", [some_item(rng) for _ in range(rng.randrange(6))]),
                    ("get_items", rng.choice([None, -1, 0, 1, 2, 5, 1000])),
                    ("pop_item",),
                    ("clear_session",),
                ],
                [10, 10, 10, 1],
            )[0]
            expected = await getattr(theirs, method)(*arguments)
            assert await getattr(ours, method)(*arguments) == expected
        assert await ours.get_items(1000) == await theirs.get_items(1000)

    asyncio.run(compare())
    theirs.close()


def test_pop_and_clear_leave_the_timeline_whole(chat):
    say(agent(["Hello"]), chat, "Hi", hooks=False)
    asyncio.run(KernelSession(chat).pop_item())
    assert projections.history(chat).transcript() == "User: Hi"
    asyncio.run(KernelSession(chat).clear_session())
    kinds = [type(record.event).__name__ for record in chat.events()]
    assert kinds == ["UserTurn", "Settings", "Reply", "Retraction", "State", "Retraction"]


@pytest.mark.parametrize("cleared", [False, True])
def test_a_limit_reads_only_the_end(cleared, monkeypatch):
    chat = kernel.open(":memory:").session("chat")
    chat.append(*[kernel.UserTurn(str(n)) for n in range(2000)])
    if cleared:
        asyncio.run(KernelSession(chat).clear_session())
    chat.user("last")
    read, count = stream_of(chat).read, []
    monkeypatch.setattr(
        stream_of(chat), "read", lambda *a, **k: (count.append(1) or r for r in read(*a, **k))
    )
    assert items(chat, 2)[-1] == {"role": "user", "content": "last"}
    assert 0 < len(count) < 50


def test_what_is_not_an_item_is_refused(chat):
    with pytest.raises(kernel.InvalidInput, match="is a dict"):
        asyncio.run(KernelSession(chat).add_items([{"role": "user", "content": "a"}, "b"]))
    assert items(chat) == []


def test_calls_from_a_plain_loop_get_ids_that_the_sdk_can_pair(chat):
    for id in (None, "same", "same"):
        chat.user("Go")
        chat.append(kernel.Reply(""), kernel.ToolCall("f", {}, id))
        chat.run_tools({"f": lambda: {"ok": 1}})
    ids = [item["call_id"] for item in items(chat) if "call_id" in item]
    assert ids[::2] == ids[1::2] and len(set(ids)) == 3 and None not in ids


def test_an_imported_database_goes_on_where_it_stopped(cli, path, tmp_path):
    def stock(part: int):
        return "12"

    theirs = SQLiteSession("shop", tmp_path / "sessions.db")
    asyncio.run(theirs.add_items([{"role": "system", "content": "Be brief."}]))
    say(agent([[("c1", "stock", {"part": 7})], "12"], [stock]), theirs, "How many?", hooks=False)
    before = asyncio.run(theirs.get_items())
    theirs.close()
    assert cli("import", str(tmp_path / "sessions.db"), "--log", str(path)).code == 0

    with kernel.open(path) as log:
        chat, helper = log.session("shop"), agent(["Welcome"], instructions="Help.")
        assert items(chat) == before
        say(helper, chat, "Thanks")
        assert helper.model.last_call.input == [*before, {"role": "user", "content": "Thanks"}]
        assert items(chat)[:-2] == before
