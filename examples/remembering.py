"""A one-person agent that remembers between starts. The model is a script, so no key is needed.

python examples/remembering.py "Remember that this project uses uv"
python examples/remembering.py "Do we install with pip or uv?"
"""

import sys
from uuid import uuid4

import kernel
import projections

REMEMBER = "remember that "


def scripted_model(messages: list[dict[str, str]]) -> list[kernel.Event]:
    """Saves what it is told to, and otherwise says which notes its request holds."""
    last = messages[-1]
    if last["role"] == "tool":
        return [kernel.Reply(last["content"])]
    if last["content"].lower().startswith(REMEMBER):
        note = {"scope": "project", "text": last["content"][len(REMEMBER) :]}
        return [kernel.Reply(""), kernel.ToolCall("append_memory", note)]
    lines = [line for message in messages for line in message["content"].splitlines()]
    known = [line.partition(" (project) ")[2] for line in lines if " (project) " in line]
    return [kernel.Reply(f"I know that {' and '.join(known)}." if known else "I know nothing yet.")]


def main(text: str) -> None:
    with kernel.open() as log:
        # A new conversation at every start: only memory carries over.
        chat = log.session(uuid4().hex[:8], user="me")
        # There is nobody else for a project note to reach, and no tool that could plant one.
        memory = projections.memory_tools(chat, approve=lambda note: True)
        chat.system(f"You are a coding assistant. {memory.instructions}")
        with chat.run(text) as run:
            while not run.done:
                chat.run_tools(memory)
                context = projections.context(chat, budget=2000)
                # A real model also gets tools=memory.schemas("openai").
                events = scripted_model(context.to("openai")["messages"])
                chat.append(*events)
        print(projections.history(chat).to("openai")["messages"][-1]["content"])


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or "What do you know?")
