"""What a log keeps between steps is always what it would read afresh."""

import contextlib
import gc
import random

import pytest

import kernel
import projections
from kernel import Custom, Done, Failure, Instructions, Reply, ToolCall, ToolResult, UserTurn
from kernel.formats import FORMATS
from kernel.journal import journal
from kernel.log import journal_of, stream_of

OPTIONS = [
    {"budget": 500},
    {"budget": 1500},
    {"budget": 700, "summary": False},
    {"budget": 900, "past_tools": False},
    {"budget": 900, "recall": True},
    {"budget": 2000, "count": len},
    {"turns": 2},
    {},
]


def words(chance):
    return " ".join(f"order A-{chance.randrange(99)}" for _ in range(chance.choice([1, 3, 12])))


def thought(chance):
    thinking = {"type": "thinking", "thinking": words(chance), "signature": "c2ln"}
    content = [thinking, {"type": "text", "text": words(chance)}]
    return {"role": "assistant", "content": content, "stop_reason": "end_turn"}


def asks(chance):
    calls = [
        ToolCall("find", {"rows": chance.choice([1, 2, 60])}, chance.choice(["same", None, "c9"]))
        for _ in range(chance.choice([1, 1, 3]))
    ]
    return [Reply("", stop=chance.choice(["tool_calls", "tool_calls", "length"])), *calls]


def find(rows):
    return [{"id": f"R{row}x77", "left": row} for row in range(rows)]


def act(chance, log, ids, options):
    chat = log.session(chance.choice(ids), user="kim")
    last = max([record.seq for record in chat.events(last=1)], default=1)
    some_call = lambda: chance.choice([call.seq for call in chat.pending()] or [1])  # noqa: E731
    steps = {
        lambda: chat.user(words(chance)): 14,
        lambda: chat.append(*asks(chance)): 6,
        lambda: (chat.append(*asks(chance)), chat.run_tools([find], uncertain="report")): 10,
        lambda: chat.run_tools([find], uncertain="report"): 8,
        lambda: chat.run_tools([find], hold=["find"]): 2,
        lambda: chat.record(thought(chance), context=projections.context(chat, **options)): 14,
        lambda: chat.record(thought(chance)): 3,
        lambda: chat.reply(chance.choice(["", words(chance)])): 4,
        lambda: chat.call(find, {"rows": 1}): 2,
        lambda: chat.settle(some_call(), allow=chance.random() < 0.7): 3,
        lambda: chat.settle(some_call(), output=words(chance)): 3,
        lambda: chat.append(ToolResult("stray", call=last + chance.randint(-3, 4))): 1,
        lambda: chat.append(Failure("boom"), Custom("noise")): 1,
        lambda: chat.append(Done()): 2,
        lambda: chat.append(Instructions(words(chance), inline=True)): 1,
        lambda: chat.system(words(chance)): 1,
        lambda: chat.note(words(chance), scope=chance.choice(["user", "project"])): 1,
        lambda: chat.undo(chance.choice([1, 1, 2])): 3,
        lambda: len(ids) < 3 and ids.append(chat.fork(chance.randint(1, last)).id): 1,
        lambda: projections.compact(chat, over=300): 2,
        lambda: log.erase(session=chat.id, seq=chance.randint(1, last)): 1,
    }
    with contextlib.suppress(kernel.KernelError):
        chance.choices(list(steps), list(steps.values()))[0]()
    return chat.id


def seen_by(log, id, options):
    chat = log.session(id)
    state = stream_of(chat).now().state
    try:
        made = projections.context(chat, **options)
    except (kernel.OpenCalls, kernel.BudgetTooSmall) as error:
        return state, str(error)
    # A plain conversation of the same records renders them all in one piece.
    assert made.to("openai") == projections.Conversation(made).to("openai")
    basis = vars(made)["_basis"]
    return (
        state,
        list(made),
        made.parts,
        basis.receipt,
        basis.summary,
        [made.to(format) for format in FORMATS],
    )


def check(target, seed, steps):
    chance, ids = random.Random(seed), ["chat"]
    options = OPTIONS[seed % len(OPTIONS)]
    with contextlib.ExitStack() as stack:
        one, other, fresh = (
            stack.enter_context(kernel.open(target, durability="normal")) for _ in range(3)
        )
        for _ in range(steps):
            id = act(chance, chance.choice([one, one, other]), ids, options)
            asked = chance.choice(OPTIONS) if chance.random() < 0.05 else options
            if chance.random() < 0.7:
                journal_of(fresh).cache.clear()
                assert seen_by(one, id, asked) == seen_by(fresh, id, asked)


@pytest.mark.parametrize("seed", range(16))
def test_the_kept_state_and_context_equal_fresh_ones(path, seed):
    check(path, seed, 150)


def test_they_do_on_each_backend(target):
    check(target, 17, 60)


def test_a_step_reads_only_what_is_new(monkeypatch):
    log = kernel.open(":memory:")
    store, rows = journal_of(log).store, []
    log.session().append(UserTurn("Go."), *[Reply(""), ToolCall("f", {}), ToolResult("ok")] * 200)

    def step():
        chat = log.session()
        chat.append(Reply(""), ToolCall("find", {"rows": 1}))
        chat.run_tools([find])
        projections.context(chat)

    step()
    fetch = store.fetch
    monkeypatch.setattr(store, "fetch", lambda *a: rows.extend(found := fetch(*a)) or found)
    step()
    assert 0 < len(rows) < 30


def test_changing_what_was_handed_out_changes_nothing_that_is_kept(chat):
    chat.append(UserTurn("Go."), Reply(""), ToolCall("sort", {"rows": [2, 1]}, "c1"))
    chat.pending()[0].arguments["rows"].clear()
    chat.run_tools({"sort": lambda rows: rows.sort() or rows})
    chat.append(Reply("Sorted."), UserTurn("Thanks."))
    expected = projections.history(chat).to("openai")
    made = projections.context(chat)
    made.to("openai")["messages"][1]["tool_calls"][0]["function"].clear()
    for record in made:
        if isinstance(record.event, ToolResult):
            record.event.output.clear()
    assert projections.context(chat).to("openai") == expected
    assert projections.context(chat).to("gemini") == projections.history(chat).to("gemini")


def test_the_edited_arguments_of_a_claim_are_handed_out_as_a_copy(chat):
    claim = kernel.ToolStarted(3, name="sort", arguments={"rows": [1]})
    chat.append(UserTurn("Go."), Reply(""), ToolCall("sort", {}), claim, ToolResult("ok", call=3))
    list(projections.context(chat))[3].event.arguments.clear()
    assert list(projections.context(chat))[3].event == claim


def holds(log, text):
    """Whether the text can be reached from what the log keeps."""
    todo, seen = [journal_of(log).cache, journal_of(log).unmasked], set()
    while todo:
        value = todo.pop()
        if isinstance(value, str | bytes):
            if text in repr(value):
                return True
        elif id(value) not in seen and not callable(value):
            seen.add(id(value))
            fields = getattr(value, "__struct_fields__", ())
            todo += [getattr(value, name) for name in fields] or gc.get_referents(value)
    return False


@pytest.mark.parametrize("use", [projections.context, lambda chat: chat.append(Custom("next"))])
def test_text_that_another_process_erased_leaves_memory_at_the_next_use(path, use):
    with kernel.open(path) as log, kernel.open(path) as other:
        chat = log.session("s", user="kim")
        chat.append(UserTurn("My card is 4242."), Reply("Noted."), UserTurn("Thanks."))
        chat.note("Pays with 4242.", scope="user")
        projections.context(chat, budget=500).to("openai")
        assert holds(log, "4242")
        other.erase(user="kim")
        use(chat)
        assert not holds(log, "4242")


def test_an_erased_note_leaves_the_contexts_of_other_sessions(path):
    with kernel.open(path) as log, kernel.open(path) as other:
        log.session("a").note("The door code is in the red book.", scope="project")
        log.session("b").user("Hello.")
        assert "red book" in projections.context(log.session("b")).transcript()
        other.erase(session="a")
        assert "red book" not in projections.context(log.session("b")).transcript()
        assert not holds(log, "red book")


def test_the_oldest_sessions_are_let_go(monkeypatch):
    monkeypatch.setattr(journal, "_GENERATION", 50_000)
    log = kernel.open(":memory:")
    for number in range(100):
        log.session(str(number)).user(f"Marker {number}.")
        projections.context(log.session(str(number)))
    assert holds(log, "Marker 99.") and not holds(log, "Marker 0.")
