"""A worker that is in the middle of a run does not bring back what is erased meanwhile."""

from contextvars import Context

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage

import kernel
import projections
from kernel.adapters.langgraph import KernelSaver
from kernel.log import journal_of
from tests.kernel.adapters import agents_agent, langgraph_agent, pydantic_agent

MARK = "zqmarker"


def stored(log):
    store = journal_of(log).store
    return repr([store.sessions(), store.rows_after(0, 1000)])


def own_loop(chat, script, tool, text):
    with chat.run(text) as run:
        while not run.done:
            chat.run_tools([tool])
            line = script.pop(0)
            line = line(None) if callable(line) else line
            if isinstance(line, str):
                chat.reply(line)
            else:
                chat.append(kernel.Reply(""), *(kernel.ToolCall(n, a, id) for id, n, a in line))


def agents_sdk(chat, script, tool, text):
    agents_agent.say(agents_agent.agent(script, [tool]), chat, text)


def pydantic_ai(chat, script, tool, text):
    pydantic_agent.say(pydantic_agent.agent(script, [tool]), chat, text)


class Model(langgraph_agent.Scripted):
    def _generate(self, messages, *arguments, **options):
        if callable(self.script[0]):
            self.script[0] = self.script[0](messages)
        return super()._generate(messages, *arguments, **options)


def langgraph(chat, script, tool, text):
    saver = KernelSaver(chat.log, user_key="user")
    graph = langgraph_agent.builder(Model(script=script), saver.tool_node([tool]))
    config = {"configurable": {"thread_id": chat.id, "user": chat.user_id}}
    turn = {"messages": [{"role": "user", "content": text}]}
    graph.compile(checkpointer=saver).invoke(turn, config)


@pytest.mark.parametrize("during", ["the model's call", "a tool"])
@pytest.mark.parametrize("serve", [own_loop, agents_sdk, pydantic_ai, langgraph])
def test_an_erased_user_stays_erased_and_can_begin_again(path, serve, during):
    def erase(moment, then):
        if moment == during:
            with kernel.open(path) as elsewhere:
                elsewhere.erase(user=MARK)
        return then

    def save(card: str) -> str:
        """Save a card."""
        return erase("a tool", f"Saved {card}")

    call = [("c1", "save", {"card": MARK})]
    script = [call, lambda _: erase("the model's call", f"I saved {MARK}")]
    with kernel.open(path) as log:
        with pytest.raises(Exception, match="has been erased"):
            serve(log.session("chat", user=MARK), script, save, f"My card is {MARK}")
        assert MARK not in stored(log)
        serve(chat := log.session("chat", user="lee"), ["Hello again"], save, "Hi")
        assert "Hello again" in projections.history(chat).transcript()


@pytest.mark.parametrize("brings", ["a reply", "a result"])
def test_nor_does_a_worker_whose_run_has_been_replaced_since(log, chat, brings):
    def overtaken():
        log.erase(session="chat")
        Context().run(log.session("chat").user, "Hi")
        return MARK

    with pytest.raises(kernel.Conflict), chat.run(MARK):
        chat.reply(overtaken()) if brings == "a reply" else chat.call(overtaken)
    assert MARK not in stored(log)


def test_a_run_that_has_lost_one_event_goes_on(log, chat):
    chat.append(kernel.UserTurn(MARK), kernel.Reply(""), kernel.ToolCall("look", {}))
    log.erase(session="chat", seq=1)
    assert chat.run_tools({"look": lambda: "found"})
    assert chat.reply("Here it is.").run == 1


def test_a_call_goes_with_the_copy_of_its_arguments_in_a_graphs_state(log):
    def save(card: str) -> str:
        """Save a card."""
        return "Saved"

    saver = KernelSaver(log)
    model = Model(script=[[("c1", "save", {"card": MARK})], "Done", AIMessage("Hello again")])
    agent = create_agent(model, [save], middleware=[saver.middleware()], checkpointer=saver)
    langgraph_agent.say(agent, "Save my card")
    (call,) = (r for r in log.read() if isinstance(r.event, kernel.ToolCall))
    log.erase(session="chat", seq=call.seq)
    assert MARK not in stored(log)
    said = [message.content for message in langgraph_agent.say(agent, "Hi")]
    assert (said[0], said[-3:]) == ("Save my card", ["Done", "Hi", "Hello again"])
