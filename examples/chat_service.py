"""A streaming chat service that survives deploys, hang-ups and messages that are sent twice.

It needs `pip install openai` and the `view` and `alerts` extras. Set OPENAI_API_KEY, PAYMENTS_URL
and, to be told of approvals, ALERT_URL. Then, behind a gateway that sets X-User:

    uvicorn chat_service:app --app-dir examples --workers 2
    curl -N localhost:8000/chats/42 -H "X-User: kim" --json '{"id": "m1", "text": "Refund A-7"}'

`kernel status` lists the refunds that wait for approval, and `kernel view --write` gives it.
"""

import asyncio
import json
import os
from contextlib import ExitStack, asynccontextmanager

import httpx2
from openai import AsyncOpenAI
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

import kernel
import projections

MODEL = os.environ.get("MODEL", "gpt-4o-mini")
SWEEP = os.environ.get("SWEEP_EVERY", "30s")
NEEDS_APPROVAL = 100
FIELDS = {"order": {"type": "string"}, "amount": {"type": "integer"}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": [*FIELDS]}
TOOLS = [{"type": "function", "function": {"name": "refund", "parameters": SCHEMA}}]

log = kernel.open(limits=kernel.Limits(steps=30, tokens=200_000))
model = AsyncOpenAI()
payments = httpx2.AsyncClient(base_url=os.environ["PAYMENTS_URL"])
at_work = set()


async def find_refund(call: kernel.PendingCall):
    """After a crash, asks the payment service whether the refund went through."""
    response = await payments.get(f"/refunds/{call.idempotency_key}")
    if response.status_code == 404:
        raise kernel.NotFound("It was never paid.")
    return response.raise_for_status().json()


@kernel.tool(identity=["order"], check=find_refund)
async def refund(order: str, amount: int):
    path, body = f"/refunds/{kernel.idempotency_key()}", {"order": order, "amount": amount}
    return (await payments.put(path, json=body)).raise_for_status().json()


def is_large(call: kernel.PendingCall):
    return int(call.arguments["amount"]) >= NEEDS_APPROVAL


async def serve(chat: kernel.Session, text=None, id=None, send=lambda piece: None):
    """Answer a message or, given only the session, go on with its last run."""
    async with chat.run(text, key=id) as run:
        while not run.done:
            await chat.arun_tools([refund], hold=is_large)
            try:
                context = await projections.acontext(chat, budget=8000)
            except kernel.OpenCalls:
                return {"waiting": "A person has to approve this."}
            request = {"model": MODEL, "tools": TOOLS, "stream_options": {"include_usage": True}}
            chunks = []
            stream = model.chat.completions.create(stream=True, **request, **context.to("openai"))
            async for chunk in await stream:
                chunks.append(chunk)
                if chunk.choices and chunk.choices[0].delta.content:
                    send({"text": chunk.choices[0].delta.content})
            await chat.arecord(chunks, context=context, request=request)
        return {"answer": run.answer}


async def post_message(request):
    """Streams lines of JSON: pieces of `text`, and then the `answer`, `waiting` or an `error`."""
    try:
        user, message = request.headers["x-user"], await request.json()
        text, id = message["text"], message["id"]
        chat = await asyncio.to_thread(log.session, request.path_params["chat"], user=user)
    except kernel.WrongUser:
        return JSONResponse({"error": "This chat is someone else's."}, 403)
    except (KeyError, TypeError, ValueError, kernel.LimitExceeded):
        return JSONResponse({"error": "Send X-User, and JSON with an id and a text."}, 400)
    pieces = asyncio.Queue()

    async def work():
        ending = {"error": "It did not finish. Send the same message again."}
        try:
            ending = await serve(chat, text, id, pieces.put_nowait)
        finally:
            pieces.put_nowait(ending)

    async def lines():
        piece = {"text": ""}
        while "text" in piece:
            piece = await pieces.get()
            yield json.dumps(piece, ensure_ascii=False) + "\n"

    # A task of its own, so that the run goes on if the client hangs up.
    at_work.add(task := asyncio.create_task(work()))
    task.add_done_callback(at_work.discard)
    return StreamingResponse(lines(), media_type="application/x-ndjson")


@asynccontextmanager
async def lifespan(app):
    loop = asyncio.get_running_loop()

    def go_on(chat):  # Jobs run on threads, and the clients above belong to this loop.
        asyncio.run_coroutine_threadsafe(serve(chat), loop).result()

    jobs = {"resume": {"every": SWEEP, "pause": SWEEP, "tries": 5, "handler": go_on}}
    if url := os.environ.get("ALERT_URL"):
        jobs["alert"] = {"every": SWEEP, "to": [url]}
    with ExitStack() as running:
        running.enter_context(projections.schedule(log, jobs))
        yield
        await asyncio.gather(*at_work, return_exceptions=True)
        await asyncio.to_thread(running.close)  # A job that is still running needs the loop.


app = Starlette(routes=[Route("/chats/{chat}", post_message, methods=["POST"])], lifespan=lifespan)
