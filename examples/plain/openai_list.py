"""A chat that sends its whole list of messages each time. Needs `pip install openai`."""

from contextlib import suppress

from openai import OpenAI

client = OpenAI()
messages = [{"role": "system", "content": "You are a helpful assistant. Answer briefly."}]

with suppress(EOFError):
    while question := input("you> "):
        messages.append({"role": "user", "content": question})
        response = client.chat.completions.create(model="gpt-5.4-mini", messages=messages)
        messages.append(response.choices[0].message)
        print("gpt>", response.choices[0].message.content)
