"""A chat agent on the Gemini API that remembers across restarts.

pip install google-genai
GEMINI_API_KEY=... python examples/gemini_chat.py
"""

from contextlib import suppress
from datetime import datetime
from zoneinfo import ZoneInfo

from google.genai import Client

import kernel
import projections

MODEL = "gemini-3.6-flash"
SCHEMA = {"type": "object", "properties": {"zone": {"type": "string"}}, "required": ["zone"]}


def local_time(zone: str) -> str:
    """The time now in an IANA zone, such as Asia/Seoul."""
    return f"{datetime.now(ZoneInfo(zone)):%A %H:%M}"


def answer(client: Client, chat: kernel.Session, question: str) -> None:
    with chat.run(question) as run:
        while not run.done:
            chat.run_tools([local_time])
            context = projections.context(chat, budget=8000)
            request = context.to("gemini")
            # Declared, not passed as a function: the SDK would run that itself, unrecorded.
            tool = {"name": "local_time", "description": local_time.__doc__, "parameters": SCHEMA}
            config = {
                "system_instruction": request["system_instruction"],
                "tools": [{"function_declarations": [tool]}],
            }
            response = client.models.generate_content(
                model=MODEL, contents=request["contents"], config=config
            )
            for record in chat.record(response, context=context):
                if isinstance(record.event, kernel.Reply) and record.event.text:
                    print("gemini>", record.event.text)


def main(client: Client) -> None:
    with kernel.open() as log, suppress(KeyboardInterrupt, EOFError):
        chat = log.session("gemini-chat")
        chat.system("You are a helpful assistant. Answer briefly.")
        while True:
            if question := input("you> ").strip():
                answer(client, chat, question)
    print("\nSaved. To read it again: kernel replay gemini-chat")


if __name__ == "__main__":
    main(Client())
