import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import kernel
import projections
from kernel import Reply, Summary, ToolCall, ToolResult, ToolStarted, UserTurn
from kernel.log import journal_of, stream_of


def said(chat):
    return [
        record.event.text
        for record in stream_of(chat).at().history()
        if hasattr(record.event, "text")
    ]


def talk(chat, *questions):
    for question in questions:
        chat.append(UserTurn(question), Reply(question.upper()))


def test_undo_leaves_the_history_but_not_the_reports(chat):
    talk(chat, "a", "b")
    chat.system("new instructions")
    talk(chat, "c")
    chat.undo(2)
    messages = projections.history(chat).to("openai")["messages"]
    assert [m["content"] for m in messages] == ["new instructions", "a", "A"]
    assert projections.runs(chat).total == 3
    assert chat.user("d").run == 4
    with pytest.raises(kernel.InvalidInput, match="has 2 run"):
        chat.undo(3)


def test_undo_voids_only_the_summaries_that_cover_it(chat):
    talk(chat, "a", "b")
    first, _ = chat.append(Summary("of a", upto=2), Summary("of a and b", upto=4))
    chat.undo()
    assert stream_of(chat).now().summary() == first
    chat.undo()
    assert stream_of(chat).now().summary() is None


def test_undo_refuses_while_a_call_is_uncertain(chat):
    chat.append(UserTurn("pay"), ToolCall("pay", {}), ToolStarted(2))
    with pytest.raises(kernel.UncertainCall):
        chat.undo()
    chat.settle(2, output="paid")
    chat.undo()
    assert said(chat) == []


def test_undo_does_not_reopen_a_call_that_was_answered_in_the_undone_run(chat):
    chat.append(UserTurn("pay"), ToolCall("pay", {}), UserTurn("well?"), ToolResult("paid", call=2))
    chat.undo()
    assert (said(chat), chat.pending()) == (["pay", "paid"], [])


def test_naming_a_fork_costs_no_more_after_many_others(log, monkeypatch):
    store, queries, costs = journal_of(log).store, [], []
    fetch = store.fetch
    monkeypatch.setattr(store, "fetch", lambda *query: queries.append(query) or fetch(*query))
    log.session("main").user("a")
    for _ in range(40):
        queries.clear()
        log.session("main").fork()
        costs.append(len(queries))
    assert costs[-1] == costs[2]
    log.session("main-fork-41").user("taken")
    assert log.session("main").fork().id == "main-fork-42"


def test_a_fork_shares_the_past_in_one_event(log):
    chat = log.session("main", user="kim")
    talk(chat, "a", "b")
    branch = chat.fork(upto=2)
    assert (branch.id, branch.user_id, len(list(log.read()))) == ("main-fork-1", "kim", 5)
    talk(branch, "x")
    twig = branch.fork(upto=4, id="twig")
    twig.reply("y")
    assert [said(each) for each in (chat, branch, twig)] == [
        list(s) for s in ("aAbB", "aAxX", "aAxy")
    ]
    assert [record.seq for record in twig.events()] == [1, 2, 3, 4, 5, 6]
    assert projections.runs(log).total == 3
    assert log.verify().ok


def test_a_fork_that_cannot_be_is_refused(log, chat):
    with pytest.raises(kernel.NotFound):
        chat.fork()
    talk(chat, "a")
    for arguments in ({"upto": 0}, {"upto": 3}, {"id": "chat"}):
        with pytest.raises(kernel.InvalidInput):
            chat.fork(**arguments)


def test_a_call_open_at_the_branch_point_is_never_run_unasked(chat):
    ran = []
    tools = {"pay": kernel.repeatable(lambda: ran.append(1))}
    chat.append(UserTurn("pay"), ToolCall("pay", {}))
    branch = chat.fork()
    with pytest.raises(kernel.UncertainCall, match="forked"):
        branch.run_tools(tools)
    assert ran == []
    branch.settle(2, allow=True)
    branch.run_tools(tools)
    assert (ran, len(chat.pending())) == ([1], 1)


class Branches(RuleBasedStateMachine):
    """Each session is modelled by the list of its histories, one for each seq."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.log = None
        self.model = {"s0": [[]]}
        self.reopen()

    def pick(self, number):
        name = list(self.model)[number % len(self.model)]
        return self.chats.setdefault(name, self.log.session(name)), self.model[name]

    @rule()
    def reopen(self):
        if self.log:
            self.log.close()
        self.log, self.chats = (
            kernel.open(Path(self.folder.name, "log.db"), durability="normal"),
            {},
        )

    @rule(which=st.integers(0, 9), kinds=st.lists(st.sampled_from([UserTurn, Reply]), max_size=3))
    def append(self, which, kinds):
        chat, states = self.pick(which)
        events = [kind(f"{chat.id} {len(states) + n}") for n, kind in enumerate(kinds)]
        chat.append(*events, expect=len(states) - 1)
        for event in events:
            states.append([*states[-1], event])

    @rule(which=st.integers(0, 9), runs=st.integers(1, 3))
    def undo(self, which, runs):
        chat, states = self.pick(which)
        turns = [n for n, event in enumerate(states[-1]) if type(event) is UserTurn]
        if len(turns) < runs:
            with pytest.raises(kernel.InvalidInput):
                chat.undo(runs)
        else:
            chat.undo(runs)
            states.append(states[-1][: turns[-runs]])

    @rule(which=st.integers(0, 9), back=st.integers(0, 6))
    def fork(self, which, back):
        chat, states = self.pick(which)
        if (upto := len(states) - 1 - back) >= 1:
            self.model[chat.fork(upto).id] = [*states[: upto + 1], states[upto]]

    @invariant()
    def histories_agree(self):
        for name, states in self.model.items():
            chat = self.log.session(name)
            assert said(chat) == [event.text for event in states[-1]]
            assert [record.seq for record in chat.events()] == list(range(1, len(states)))

    def teardown(self):
        assert self.log.verify().ok
        self.log.close()
        self.folder.cleanup()


TestBranchesAgreeWithAModel = Branches.TestCase
TestBranchesAgreeWithAModel.settings = settings(max_examples=40, stateful_step_count=30)
