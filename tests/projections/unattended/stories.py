"""Runs that stop in each of the ways that an agent's can."""

import os
from contextlib import suppress

import kernel
import projections
from kernel import Reply, ToolCall
from tests import processes


def serve(chat, text=None, *, tool=lambda order: "paid", model=lambda: None, hold=()):
    """Asks for one refund, and then says so."""
    with chat.run(text) as run:
        while not run.done:
            chat.run_tools({"refund": tool}, hold=hold)
            try:
                context = projections.context(chat)
            except kernel.OpenCalls:
                break
            model()
            if context.to("openai")["messages"][-1]["role"] == "tool":
                chat.reply("Done.")
            else:
                chat.append(Reply(""), ToolCall("refund", {"order": "비밀-7"}))
    return run


def killed(target, id, where):
    """A worker dies in the `model` call or in the `tool`."""

    def work():
        chat = kernel.open(target).session(id)
        serve(chat, "Refund", **{where: lambda **_: os._exit(3)})

    assert processes.wait(processes.start(work)) == 3


def failed(chat, error):
    def model():
        raise error

    with suppress(type(error)):
        serve(chat, "Refund", model=model)
