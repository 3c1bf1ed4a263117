"""A capture takes the calls of the code inside it, and no others."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import copy_context

import anyio
import pytest

import kernel
from tests.kernel.capture.test_calls import ask, texts

pytestmark = pytest.mark.filterwarnings("ignore:.*its thread was not started inside")


def heard(log):
    """The user turns of each session, with those of its children."""
    found = {}
    for record in log.read():
        if type(record.event) is kernel.UserTurn:
            found.setdefault(record.session.split("/")[0], []).append(record.event.text)
    return found


@pytest.mark.parametrize("own_contexts", [False, True])
def test_a_generator_keeps_its_capture_to_itself(memory, provider, client, own_contexts):
    def pieces(name):
        with memory.log.session(name).capture():
            for step in "12":
                yield ask(client, name + step)

    streams = [pieces("a"), pieces("b")]
    with memory.log.session("reader").capture():
        for stream in streams * 3:
            copy_context().run(next, stream, None) if own_contexts else next(stream, None)
        paused = pieces("c")
        next(paused)
        ask(client, "between")
        paused.close()
    expected = {"a": ["a1", "a2"], "b": ["b1", "b2"], "c": ["c1"], "reader": ["between"]}
    assert heard(memory.log) == expected


def test_an_async_generator_hands_its_capture_to_the_work_that_it_starts(memory, provider, client):
    async def task(text):
        await asyncio.to_thread(ask, client, text)

    async def pieces(name):
        async with memory.log.session(name).capture():
            yield await asyncio.to_thread(ask, client, name + "1")
            yield await asyncio.create_task(task(name + "2"))
            yield await anyio.to_thread.run_sync(ask, client, name + "3")

    async def main():
        for stream in [pieces("a"), pieces("b")] * 4:
            await anext(stream, None)
            await asyncio.create_task(task("nobody's"))
            await anyio.to_thread.run_sync(ask, client, "nobody's")

    asyncio.run(main())
    assert heard(memory.log) == {name: [name + step for step in "123"] for name in "ab"}


def test_a_context_manager_covers_the_code_that_it_yields_to(memory, provider, client):
    @contextmanager
    def recording():
        with ExitStack() as stack:
            yield stack.enter_context(memory.capture())

    with recording():
        ask(client, "Hi")
    assert texts(memory, kernel.UserTurn) == ["Hi"]


def test_threads_follow_the_code_that_gives_them_work(memory, provider, client):
    log = memory.log
    with ThreadPoolExecutor(1) as pool, ExitStack() as still_open:
        with log.session("a").capture():
            pool.submit(ask, client, "a1").result()
            (thread := threading.Thread(target=ask, args=(client, "a2"))).start()
            thread.join()
            straggler = copy_context()
        still_open.enter_context(log.session("b").capture())
        pool.submit(ask, client, "b1").result()
        straggler.run(ask, client, "too late")
    assert heard(log) == {"a": ["a1", "a2"], "b": ["b1"]}
