"""A chat agent on OpenAI's Responses API that remembers across restarts.

pip install openai
OPENAI_API_KEY=... python examples/openai_chat.py
"""

from contextlib import suppress
from datetime import datetime
from zoneinfo import ZoneInfo

from openai import OpenAI

import kernel
import projections

MODEL = "gpt-5.4-mini"
SCHEMA = {"type": "object", "properties": {"zone": {"type": "string"}}, "required": ["zone"]}


def local_time(zone: str) -> str:
    """The time now in an IANA zone, such as Asia/Seoul."""
    return f"{datetime.now(ZoneInfo(zone)):%A %H:%M}"


def answer(client: OpenAI, chat: kernel.Session, question: str) -> None:
    with chat.run(question) as run:
        while not run.done:
            chat.run_tools([local_time])
            context = projections.context(chat, budget=8000)
            tool = {"name": "local_time", "description": local_time.__doc__, "parameters": SCHEMA}
            response = client.responses.create(
                model=MODEL,
                tools=[{"type": "function", "strict": False, **tool}],
                **context.to("openai-responses"),
            )
            for record in chat.record(response, context=context):
                if isinstance(record.event, kernel.Reply) and record.event.text:
                    print("gpt>", record.event.text)


def main(client: OpenAI) -> None:
    with kernel.open() as log, suppress(KeyboardInterrupt, EOFError):
        chat = log.session("openai-chat")
        chat.system("You are a helpful assistant. Answer briefly.")
        while True:
            if question := input("you> ").strip():
                answer(client, chat, question)
    print("\nSaved. To read it again: kernel replay openai-chat")


if __name__ == "__main__":
    main(OpenAI())
