"""A chat agent on Anthropic's Messages API that remembers across restarts.

pip install anthropic
ANTHROPIC_API_KEY=... python examples/anthropic_chat.py
"""

from contextlib import suppress
from datetime import datetime
from zoneinfo import ZoneInfo

from anthropic import Anthropic

import kernel
import projections

MODEL = "claude-sonnet-5"
SCHEMA = {"type": "object", "properties": {"zone": {"type": "string"}}, "required": ["zone"]}


def local_time(zone: str) -> str:
    """The time now in an IANA zone, such as Asia/Seoul."""
    return f"{datetime.now(ZoneInfo(zone)):%A %H:%M}"


def answer(client: Anthropic, chat: kernel.Session, question: str) -> None:
    with chat.run(question) as run:
        while not run.done:
            chat.run_tools([local_time])
            context = projections.context(chat, budget=8000)
            tool = {"name": "local_time", "description": local_time.__doc__, "input_schema": SCHEMA}
            response = client.messages.create(
                model=MODEL, max_tokens=4096, tools=[tool], **context.to("anthropic")
            )
            for record in chat.record(response, context=context):
                if isinstance(record.event, kernel.Reply) and record.event.text:
                    print("claude>", record.event.text)


def main(client: Anthropic) -> None:
    with kernel.open() as log, suppress(KeyboardInterrupt, EOFError):
        chat = log.session("anthropic-chat")
        chat.system("You are a helpful assistant. Answer briefly.")
        while True:
            if question := input("you> ").strip():
                answer(client, chat, question)
    print("\nSaved. To read it again: kernel replay anthropic-chat")


if __name__ == "__main__":
    main(Anthropic())
