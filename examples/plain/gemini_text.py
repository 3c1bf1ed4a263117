"""A chat that sends its last two turns as one text. Needs `pip install google-genai`."""

from contextlib import suppress

from google.genai import Client

client = Client()
turns = []

with suppress(EOFError):
    while question := input("you> "):
        lines = ["Answer briefly.", *turns[-2:], f"User: {question}", "Assistant:"]
        response = client.models.generate_content(
            model="gemini-3.6-flash", contents="\n".join(lines)
        )
        turns.append(f"User: {question}\nAssistant: {response.text}")
        print("gemini>", response.text)
