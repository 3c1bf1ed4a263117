"""No effect happens twice, through any mix of resends, crashes, approvals, branches and damage.

$KERNEL_SEQUENCES sets how many sequences are played, as COUNT or FIRST-LAST.
"""

import asyncio
import contextlib
import contextvars
import json
import linecache
import os
import random
import re
import sys
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import psycopg
import pytest

import kernel
import projections
from kernel.folds import calls, effects
from kernel.journal.family import descendants
from kernel.log import journal_of, stream_of
from kernel.polling import poll
from kernel.runs import workers
from kernel.upkeep.recover import recover
from projections.contexts import context as window

WITH_A_LOCK = re.compile(r" *with [\w.]*(_using|_reading|held_off|lock):")
SOURCE = tuple(str(Path(package.__file__).parent) for package in (kernel, projections))
PAUSES = (kernel.Conflict, kernel.OpenCalls, kernel.UncertainCall, kernel.ToolFailed)
REFUSALS = (kernel.NotFound, kernel.InvalidInput, kernel.CorruptLog, kernel.ConnectionLost)
# How many payments each kind of request is for.
WANTED = {"Refund": 1, "Double": 2, "Delegate": 1, "Job": 1}


class Stopped(KeyboardInterrupt):
    pass


@contextlib.contextmanager
def stopping_at(line, before=lambda: None):
    """Interrupt our own code at that line, counted from here."""
    lines = count(1)

    def is_at_a_lock(frame):
        # A tracer can raise just before `with` releases a built-in lock. A signal cannot.
        return WITH_A_LOCK.match(linecache.getline(frame.f_code.co_filename, frame.f_lineno))

    def trace(frame, event, _):
        if event == "line" and not is_at_a_lock(frame) and next(lines) == line:
            before()
            raise Stopped
        return trace if frame.f_code.co_filename.startswith(SOURCE) else None

    sys.settrace(trace)
    try:
        with contextlib.suppress(Stopped):
            yield
    finally:
        sys.settrace(None)


class World:
    """Two workers, their users, an honest operator, and a bank that pays whenever it is asked."""

    def __init__(self, target, seed):
        self.target, self.chance = str(target), random.Random(seed)
        self.ids, self.numbers = [f"chat-{seed}"], count(1)
        self.logs = [self.open(), self.open()]
        # With `check=`, nobody settles an uncertain refund by hand.
        self.checks, self.harsh = seed % 2 == 1, seed % 3 == 0
        self.requests, self.faults = [], []
        # The bank's books: receipts by session and order, and by session and idempotency key.
        self.paid, self.receipts = defaultdict(list), {}
        # Orders of which the log was made to forget, by an erasure, damage, a fork or an undo.
        self.wanted, self.forgotten = {}, set()
        self.interlude, self.damaged = None, False

    def open(self):
        return kernel.open(self.target, durability="normal", timeout=5)

    def close(self):
        for log in self.logs:
            log.close()

    def chat(self, worker=None):
        return self.logs[self.chance.randrange(2) if worker is None else worker].session(
            self.chance.choice(self.ids)
        )

    def meanwhile(self):
        """Something else may happen while a model or a tool is at work."""
        if self.interlude and self.chance.random() < 0.5:
            step, self.interlude, tracing = self.interlude, None, sys.gettrace()
            sys.settrace(None)
            contextvars.Context().run(self.attempt, step)
            sys.settrace(tracing)

    def pay(self, session, order):
        key = kernel.idempotency_key()
        self.meanwhile()
        if (session, key) in self.receipts:
            self.faults.append(f"one call for {order} ran twice")
        receipt = self.receipts[session, key] = f"paid{order}x{next(self.numbers)}"
        self.paid[session, order].append(receipt)
        self.meanwhile()
        return receipt

    def tools(self, chat, **options):
        def find(call):
            if (chat.id, call.idempotency_key) not in self.receipts:
                raise kernel.NotFound("The bank has no such payment.")
            return self.receipts[chat.id, call.idempotency_key]

        @kernel.tool(identity=["order"], check=find if self.checks else None)
        def refund(order, reason):
            return self.pay(chat.id, order)

        def delegate(order, reason):
            clerk = chat.child("clerk")
            self.loop(clerk, f"Refund {order}", "task", [refund], **options)
            return next(clerk.events(last=1)).event.text

        return [refund, delegate]

    def model(self, messages, forgetful=False):
        """It asks, in new words and under a new id, until it has seen each request's receipt."""
        if messages[-1]["role"] == "assistant":
            self.faults.append(f"a request ends on a reply: {messages[-2:]}")
        self.meanwhile()
        if "Busy" in messages[-1]["content"]:
            return {"role": "assistant", "content": "Someone else is at it."}
        turns = [at for at, message in enumerate(messages) if message["role"] == "user"]
        messages = messages[turns[-1] :] if forgetful else messages
        seen = set(re.findall(r"paidr\d+x\d+", json.dumps(messages)))
        asked = " ".join(message["content"] for message in messages if message["role"] == "user")
        for kind, order in re.findall(r"(Refund|Double|Delegate) (r\d+)", asked):
            if sum(receipt.startswith(f"paid{order}x") for receipt in seen) < WANTED[kind]:
                id, name = f"c{next(self.numbers)}", "delegate" if kind == "Delegate" else "refund"
                function = {"name": name, "arguments": json.dumps({"order": order, "reason": id})}
                call = {"id": id, "type": "function", "function": function}
                return {"role": "assistant", "content": "On it.", "tool_calls": [call]}
        return {"role": "assistant", "content": " ".join(["Fine.", *sorted(seen)])}

    def loop(self, chat, text, key=None, tools=None, busy="wait", forgetful=False, **options):
        def job(order):
            return self.pay(chat.id, order)

        tools = tools or self.tools(chat, uncertain=options.get("uncertain", "raise"))
        with chat.run(text, key=key, busy=busy) as run:
            if key and text.startswith("Job"):
                chat.call(job, {"order": key})
            for _ in range(40):
                if run.done:
                    return
                chat.run_tools(tools, **options)
                context = projections.context(chat, budget=50_000)
                chat.record(
                    self.model(context.to("openai")["messages"], forgetful), context=context
                )
            self.faults.append("the loop does not end")

    def new_request(self, kinds=("Refund", "Refund", *WANTED)):
        kind, order = self.chance.choice(kinds), f"r{next(self.numbers)}"
        self.wanted[order] = WANTED[kind]
        self.requests.append((f"{kind} {order}", order if kind == "Job" else None))
        return self.requests[-1]

    def serve(self, worker=None, busy="wait"):
        """A new request, an earlier one sent again, a question, or a restart that resumes."""
        chance, chat = self.chance, self.chat(worker)
        request = chance.choice([None, None, ("Any news?",), (None,), *self.requests[-3:]])
        hold, uncertain = (
            chance.choice([None, None, ["refund"]]),
            chance.choice(["raise", "report"]),
        )
        self.loop(chat, *request or self.new_request(), busy=busy, hold=hold, uncertain=uncertain)

    def overlap(self):
        """The other worker takes over the session, or a person steps in."""
        steps = [lambda: self.serve(1, "replace")] * 3 + [lambda: self.settle(1)]
        steps += [lambda: self.undo(1), lambda: self.erase(1)] * self.harsh
        self.interlude = self.chance.choice(steps)
        self.serve(0)

    def double_click(self):
        """The second click's model takes its turn for a new request, as the README's does."""
        (text, _), id, second = self.new_request(["Refund"]), self.chance.choice(self.ids), []

        def click():
            chat, waited = self.logs[1].session(id), []
            original, workers.pauses = (
                workers.pauses,
                lambda: (waited.append(1) or 0.001 for _ in count()),
            )
            second.append(pool.submit(self.attempt, lambda: self.loop(chat, text, forgetful=True)))
            poll(lambda: bool(waited) or second[0].done(), 30)
            workers.pauses = original

        with ThreadPoolExecutor(1) as pool:
            self.interlude = click
            self.attempt(lambda: self.loop(self.logs[0].session(id), text))
            self.interlude = None
        for future in second:
            future.result()

    def regenerate(self):
        chat = self.chat()
        turns = [r.event for r in projections.history(chat) if type(r.event) is kernel.UserTurn]
        if turns:
            chat.undo()
            self.loop(chat, turns[-1].text + self.chance.choice(["", "", " Please."]))

    def hang_up(self):
        """A client leaves while its refund is being paid, and sends the request again at once."""
        chat, (text, _) = self.chat(), self.new_request(["Refund"])
        (blocking, _), began = self.tools(chat), asyncio.Event()

        @kernel.tool(identity=["order"])
        async def refund(order, reason):
            began.set()
            await asyncio.sleep(0.002)
            return blocking(order, reason)

        async def request():
            async with chat.run(text):
                context = await projections.acontext(chat, budget=50_000)
                await chat.arecord(self.model(**context.to("openai")), context=context)
                await chat.arun_tools([refund])

        async def main():
            first = asyncio.create_task(request())
            waits = [first, asyncio.create_task(began.wait())]
            await asyncio.wait(waits, return_when="FIRST_COMPLETED")
            first.cancel()
            await asyncio.gather(first, return_exceptions=True)
            await asyncio.to_thread(self.loop, chat, text)

        asyncio.run(main())

    def interrupt(self):
        with stopping_at(self.chance.randint(1, 4000)):
            self.serve(0)

    def kill(self):
        """As an interrupt, but nothing more is written, and all that was in memory is gone."""
        store = journal_of(self.logs[0]).store

        def dead(*_):
            raise Stopped

        def die():
            store.insert = dead

        def in_a_tool():
            die()
            raise Stopped

        self.interlude = self.chance.choice([None, in_a_tool])
        try:
            with stopping_at(self.chance.randint(1, 8000), die):
                self.serve(0)
        finally:
            self.logs[0].close()
            self.logs[0] = self.open()

    def lose_connection(self):
        """A write fails, before or after its commit. A server also ends every connection."""
        store, writes, committed = (
            journal_of(self.logs[0]).store,
            count(),
            self.chance.random() < 0.5,
        )
        insert, fatal = store.insert, self.chance.randrange(6)

        def failing(*arguments):
            if next(writes) != fatal:
                return insert(*arguments)
            if committed:
                insert(*arguments)
            raise kernel.ConnectionLost("The connection was lost.")

        def terminate():
            with psycopg.connect(self.target.partition("?")[0]) as connection:
                connection.execute(
                    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                    "WHERE datname = current_database() AND pid <> pg_backend_pid()"
                )

        store.insert, self.interlude = failing, terminate if "://" in self.target else None
        try:
            self.serve(0)
        finally:
            store.insert = insert

    def waiting(self, chat):
        family = [chat.id, *descendants(journal_of(chat.log), chat.id)]
        waiting = [call for id in family for call in chat.log.session(id).pending()]
        checked = self.checks and not self.harsh
        return [
            call
            for call in waiting
            if call.held or (call.uncertain and not (checked and call.name == "refund"))
        ]

    def settle(self, worker=None):
        chat = self.chat(worker)
        if waiting := self.waiting(chat):
            self.decide(chat, self.chance.choice(waiting), denies=self.chance.random() < 0.2)

    def decide(self, chat, call, denies=False):
        """The operator asks the bank. Without the call's key, that cannot be done."""
        settle = chat.log.session(call.session).settle
        if receipt := self.receipts.get((chat.id, call.idempotency_key)):
            settle(call.seq, output=receipt)
        elif call.uncertain and not call.idempotency_key:
            settle(call.seq, allow=False)
        else:
            settle(call.seq, allow=not denies)

    def forget(self):
        self.forgotten |= self.wanted.keys()

    def undo(self, worker=None):
        self.chat(worker).undo()
        self.forget()

    def fork(self):
        chat = self.chat()
        self.ids.append(chat.fork(self.some_seq(chat)).id)

    def erase(self, worker=None):
        chat = self.chat(worker)
        self.forget()
        jobs = [r for r in chat.events() if getattr(r.event, "direct", False)]
        chat.log.erase(session=chat.id, seq=jobs[-1].seq if jobs else self.some_seq(chat))
        if jobs and worker is None:
            order = jobs[-1].event.arguments["order"]
            self.loop(chat, f"Job {order}", order)

    def damage(self):
        chat = self.chat(0)
        store, seq = journal_of(chat.log).store, self.some_seq(chat)
        self.damaged = True
        self.forget()
        with store.exclusive(None), store.unguarded():
            which = f"session = '{chat.id}' AND seq = {seq} AND tag <> 'lost'"
            store.execute(f"UPDATE events SET body = body || ' ' WHERE {which}", [{}])
        self.close()
        if "://" not in self.target and self.chance.random() < 0.6:
            recover(self.target)
        self.logs = [self.open(), self.open()]

    def some_seq(self, chat):
        last = stream_of(chat).now().seq
        return self.chance.randint(max(1, last - 12), max(1, last))

    def attempt(self, step):
        with contextlib.suppress(*PAUSES, *REFUSALS):
            step()

    def play(self, steps):
        weights = {self.serve: 7, self.overlap: 3, self.settle: 4, self.kill: 4}
        weights |= {self.interrupt: 2, self.regenerate: 2, self.lose_connection: 2}
        weights |= {self.double_click: 1, self.hang_up: 1}
        if self.harsh:
            weights |= dict.fromkeys([self.undo, self.fork, self.erase, self.damage], 1.5)
        for step in self.chance.choices(list(weights), list(weights.values()), k=steps):
            self.attempt(step)
            self.interlude = None
            self.check_effects()

    def check_effects(self):
        assert not self.faults, self.faults
        for (_, order), receipts in self.paid.items():
            # A job has a key, which stops it even when the log has forgotten the rest.
            exempt = order in self.forgotten and (f"Job {order}", order) not in self.requests
            assert exempt or len(receipts) <= self.wanted[order], f"{order} was paid twice"

    def finish(self):
        """Left to work, the agent pays for every request in its history, knowing repeats too."""
        chat = self.logs[1].session(self.ids[0])
        for _ in range(30):
            for call in self.waiting(chat):
                self.attempt(lambda call=call: self.decide(chat, call))
            with contextlib.suppress(*PAUSES):
                self.loop(chat, "Any news?")
                break
        self.check_effects()
        asked = " ".join(getattr(r.event, "text", "") for r in projections.history(chat))
        for order in re.findall(r"(?:Refund|Double|Delegate) (r\d+)", asked):
            assert len(self.paid[chat.id, order]) == self.wanted[order], f"{order} was not paid"

    def check_agreement(self):
        log = self.logs[1]
        listed = {row.session: row.status for row in projections.sessions(log)}
        asks = list(self.receipts.values())
        for chat in map(log.session, self.ids):
            state, history = stream_of(chat).now().state, projections.history(chat)
            if not self.damaged:
                assert listed.get(chat.id) == (state.status if state.turn else None)
            if asks:
                shown = {r.event.text for r in history if isinstance(r.event, kernel.ToolResult)}
                hits = projections.search(chat, " ".join(asks), limit=1000)
                assert {hit.text for hit in hits if hit.kind == "result"} & set(
                    asks
                ) == shown & set(asks)


def play(target, seed, steps=10):
    quiet = warnings.catch_warnings(action="ignore", category=kernel.DamageWarning)
    with quiet, contextlib.closing(World(target, seed)) as world:
        try:
            world.play(steps)
            if not world.harsh:
                world.finish()
            world.check_agreement()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error


def test_no_sequence_breaks_a_guarantee(tmp_path):
    first, _, last = os.environ.get("KERNEL_SEQUENCES", "60").rpartition("-")
    for seed in range(int(first or 0), int(last)):
        play(tmp_path / f"{seed}.db", seed)
        for file in tmp_path.iterdir():
            file.unlink()


@pytest.mark.parametrize("seed", range(4))
def test_none_does_on_a_server(postgres_url, seed):
    play(postgres_url, seed, steps=25)


GUARDS = {
    "equal calls": (effects, "precedent", lambda *_: None, "was paid twice"),
    "claims": (calls, "_doubted", lambda call, doubt: call, "twice"),
    "open calls": (window, "require_model_turn", lambda view: None, "on a reply|does not end"),
}


@pytest.mark.parametrize("broken", GUARDS)
def test_the_sequences_notice_a_missing_guard(tmp_path, monkeypatch, broken):
    *guard, complaint = GUARDS[broken]
    monkeypatch.setattr(*guard)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(300):
            play(tmp_path / f"{seed}.db", seed)
