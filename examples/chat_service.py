"""An async chat service with an approval and a message that is sent twice. It works offline.

Run it with `python examples/chat_service.py`, then look with `kernel replay`.
"""

import asyncio
import uuid

import kernel
import projections


async def refund(order: str) -> str:
    print(f"  (refunding {order})")
    return f"Order {order} is refunded."


async def model(messages):
    """A script. Yours is `await client.chat.completions.create(messages=messages, ...)`."""
    await asyncio.sleep(0.05)
    last = messages[-1]["content"]
    if last.startswith("Refund "):
        function = {"name": "refund", "arguments": '{"order": "A-7"}'}
        call = {"id": "1", "type": "function", "function": function}
        return {"role": "assistant", "tool_calls": [call]}
    text = "Your refund is through." if "refunded" in last else "It is waiting for approval."
    return {"role": "assistant", "content": text}


async def handle(chat: kernel.Session, text: str | None = None, message_id: str | None = None):
    """One request. With no text, it goes on with the last one."""
    async with chat.run(text, key=message_id, busy="wait") as run:
        while not run.done:
            await chat.arun_tools([refund], hold=["refund"])
            try:
                context = await projections.acontext(chat, budget=8000)
            except kernel.OpenCalls:
                return "A person has to approve this."
            await chat.arecord(await model(**context.to("openai")), context=context)
        replies = [r.event for r in chat.events(last=5) if isinstance(r.event, kernel.Reply)]
        return replies[-1].text


async def main():
    with kernel.open() as log:
        chat = log.session(f"web-{uuid.uuid4().hex[:6]}", user="kim")
        print(await handle(chat, "Refund order A-7.", "m1"))

        # The browser sends the next message twice. The model is asked once.
        print(await asyncio.gather(*(handle(chat, "Any news?", "m2") for _ in range(2))))

        (call,) = chat.pending()
        await asyncio.to_thread(chat.settle, call.seq, allow=True)
        print(await handle(chat))


if __name__ == "__main__":
    asyncio.run(main())
