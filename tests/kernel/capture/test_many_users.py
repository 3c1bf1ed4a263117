"""A server with 200 users, each with a marker in their words, under captures with no name."""

import asyncio
import json
import multiprocessing
import random
import re
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextvars import ContextVar
from itertools import count

import httpx2

import kernel
import projections

URL = "http://model.invalid/v1/chat/completions"
MARKER = re.compile(r"<(\d+)>")
signed_in = ContextVar("signed_in")


@kernel.tool
def balance():
    return f"<{signed_in.get()}> has 5 won"


class Model:
    """It gives everyone the same greeting and the same call, and counts the tokens it reports."""

    def __init__(self, name):
        self.name, self.ids, self.tokens = name, count(), []

    def __call__(self, request):
        body = json.loads(request.content)
        last, message = body["messages"][-1]["content"], {"role": "assistant"}
        if last == "What is my balance?":
            call = {"id": "1", "type": "function", "function": {"name": "balance", "arguments": ""}}
            message["tool_calls"] = [call | {"index": 0}]
        else:
            message["content"] = f"You said: {last}" if "<" in last else "Hello! How can I help?"
        head, usage = {"id": f"{self.name}-{next(self.ids)}"}, {"prompt_tokens": 7}
        if not body["stream"]:
            self.tokens.append(7)
            choice = {"message": message, "finish_reason": "stop"}
            return httpx2.Response(200, json=head | {"choices": [choice], "usage": usage})

        def pieces():
            yield {"choices": [{"delta": message}]}
            yield {"choices": [{"delta": {}, "finish_reason": "stop"}]}
            self.tokens.append(7)
            yield {"choices": [], "usage": usage, "object": "chat.completion.chunk"}

        lines = (f"data: {json.dumps(head | piece)}\n\n".encode() for piece in pieces())
        return httpx2.Response(200, content=lines)


def new_user(number):
    rng = random.Random(number)
    own = [f"<{number}> is my card, part {part}" for part in range(2)]
    common = ["yes", "What is my balance?", "Is that everything?"]
    script = rng.choice([["hi"], []]) + rng.sample(own + common, 3)
    prompt = rng.choice(["Help.", "Help.", f"Help <{number}>."])
    window, named = rng.choice([1, 2, 9]), rng.random() < 0.2
    return {
        "n": number,
        "script": script,
        "runs": [],
        "prompt": prompt,
        "window": window,
        "named": named,
    }


def request(http, user, rng):
    """One model call, or the tool that has to come first. It yields wherever others may cut in."""
    runs = user["runs"]
    if runs and runs[-1][-1].get("tool_calls"):
        signed_in.set(user["n"])
        result = balance()
        assert result == f"<{user['n']}> has 5 won"
        runs[-1].append({"role": "tool", "tool_call_id": "1", "content": result})
        yield
    else:
        runs.append([{"role": "user", "content": user["script"].pop(0)}])
    sent = [message for run in runs[-user["window"] - 1 :] for message in run]
    body = {"messages": [{"role": "system", "content": user["prompt"]}, *sent]}
    body |= {"stream": rng.random() < 0.5} | ({"user": f"u{user['n']}"} if user["named"] else {})
    with http.stream("POST", URL, json=body) as response:
        yield
        if not body["stream"]:
            runs[-1].append(json.loads(response.read())["choices"][0]["message"])
            return
        pieces = response.iter_bytes()
        runs[-1].append(json.loads(next(pieces)[5:])["choices"][0]["delta"])
        yield
        hangs_up = "content" in runs[-1][-1] and rng.random() < 0.2
        for _ in () if hangs_up else pieces:
            yield


def is_busy(user):
    return user["script"] or user["runs"][-1][-1].get("tool_calls")


def serve(path, users, seed):
    """A process's life: two requests of each user, on threads, tasks and generators."""
    model, rng = Model(seed), random.Random(seed)

    def steps(user):
        for _ in range(2):
            yield from request(http, user, rng) if is_busy(user) else ()

    def interleave(waiting):
        while waiting:
            if next(one := rng.choice(waiting), "done"):
                waiting.remove(one)

    async def task(user):
        for _ in steps(user):
            await asyncio.sleep(0)

    async def tasks(some):
        await asyncio.gather(*map(task, some))

    with (
        warnings.catch_warnings(record=True) as heard,
        httpx2.Client(transport=httpx2.MockTransport(model)) as http,
        kernel.open(path, durability="normal") as log,
        log.capture(),
        ThreadPoolExecutor(6) as pool,
    ):
        warnings.simplefilter("always", RuntimeWarning)
        jobs = [pool.submit(asyncio.run, tasks(users[::3]))]
        jobs += [pool.submit(interleave, list(map(steps, users[1::3])))]
        jobs += [pool.submit(list, steps(user)) for user in users[2::3]]
        for job in jobs:
            job.result()
    assert [str(warning.message) for warning in heard] == []
    return users, sum(model.tokens)


def test_two_hundred_users_never_meet(path):
    users, rng, tokens = list(map(new_user, range(200))), random.Random(0), 0
    turns = Counter(text for user in users for text in user["script"])
    kernel.open(path).close()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        for life in range(3):
            rng.shuffle(users)
            elsewhere = other.submit(serve, path, users[:100], 2 * life)
            served = serve(path, users[100:], 2 * life + 1), elsewhere.result()
            users, tokens = served[0][0] + served[1][0], tokens + served[0][1] + served[1][1]
    assert not any(map(is_busy, users))

    with kernel.open(path) as log:
        markers, records = defaultdict(set), list(log.read())
        for record in records:
            markers[record.session.split("/")[0]].update(MARKER.findall(repr(record.event)))
        for id, found in markers.items():
            if user := log.session(id).user_id:
                found.add(user[1:])
        assert [found for found in markers.values() if len(found) > 1] == []
        assert Counter(r.event.text for r in records if type(r.event) is kernel.UserTurn) == turns
        assert (projections.runs(log).total, projections.usage(log).input) == (
            turns.total(),
            tokens,
        )
        # Keeping every request apart would be safe too, and of no use.
        assert len(markers) < 1.5 * len(users)
