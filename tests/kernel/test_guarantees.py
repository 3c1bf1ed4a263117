"""The guarantees hold through any mix of crashes, approvals, branches, erasure and damage.

$KERNEL_SEQUENCES sets how many sequences are played.
"""

import contextlib
import contextvars
import json
import os
import random
import sys
import warnings
from collections import Counter
from itertools import count
from pathlib import Path

import pytest

import kernel
import projections
from kernel.folds import calls
from kernel.log import journal_of, stream_of
from kernel.runs import direct_calls
from kernel.upkeep.recovery import recover
from projections.compaction import window

SOURCE = tuple(str(Path(package.__file__).parent) for package in (kernel, projections))
PAUSES = (kernel.Conflict, kernel.OpenCalls, kernel.UncertainCall, kernel.ToolFailed)
# In this one, a tool ends after a person has settled its call.
RARE = [916]


class Stopped(KeyboardInterrupt):
    pass


@contextlib.contextmanager
def stopping_at(line, before=lambda: None):
    """Interrupt our own code at that line, counted from here."""
    lines = count(1)

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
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
    def __init__(self, target, seed):
        self.target, self.chance = str(target), random.Random(seed)
        self.ids, self.numbers = [f"chat-{seed}"], count(1)
        self.logs = [self.open(), self.open()]
        self.requests, self.faults = [], []
        # By effect: how often it happened, and how many more times than once it may.
        self.ran, self.extra = Counter(), Counter()
        self.rewritten = self.damaged = self.overlapping = False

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
        """While a model or a tool is at work, the other worker may do anything but damage."""
        if self.overlapping:
            self.overlapping = False
            step = self.chance.choice([self.serve, self.serve, self.undo, self.erase, self.settle])
            tracing = sys.gettrace()
            sys.settrace(None)
            contextvars.Context().run(self.attempt, step, 1)
            sys.settrace(tracing)

    def model(self, messages):
        if messages[-1]["role"] == "assistant":
            self.faults.append(f"a request ends on a reply: {messages[-2:]}")
        self.meanwhile()
        words = messages[-1]["content"].split()
        if messages[-1]["role"] != "user" or words[0] != "Refund":
            return {"role": "assistant", "content": "Fine."}
        arguments = json.dumps({"order": words[1], "ask": f"ask{next(self.numbers)}"})
        call = {
            "id": "1",
            "type": "function",
            "function": {"name": "refund", "arguments": arguments},
        }
        return {"role": "assistant", "content": "On it.", "tool_calls": [call]}

    def loop(self, chat, text, key, **options):
        def refund(order, ask):
            self.ran.update([ask, (chat.id, order)])
            self.meanwhile()
            return f"paid{ask}"

        def pay(job):
            self.ran[chat.id, job] += 1
            self.meanwhile()

        with chat.run(text, key=key) as run:
            if text and text.startswith("Job"):
                chat.call(pay, {"job": key})
            for _ in range(8):
                if run.done:
                    return
                chat.run_tools([refund], **options)
                context = projections.context(chat, budget=8000)
                chat.record(self.model(**context.to("openai")), context=context)
            self.faults.append("the loop does not end")

    def serve(self, worker=None):
        """A new request, an earlier one sent again, or a restart that resumes."""
        chance, chat, key = self.chance, self.chat(worker), f"r{next(self.numbers)}"
        new = chance.choice([f"Refund {key}", f"Refund {key}", f"Job {key}", "Any news?"]), key
        request = chance.choice([new, new, (None, None), *self.requests[-3:]])
        self.requests += [new] if request is new else []
        hold, uncertain = chance.choice([None, ["refund"]]), chance.choice(["raise", "report"])
        self.loop(chat, *request, hold=hold, uncertain=uncertain)

    def overlap(self):
        self.overlapping = True
        self.serve(0)

    def interrupt(self):
        with stopping_at(self.chance.randint(1, 2500)):
            self.serve(0)

    def kill(self):
        """As an interrupt, but nothing more is written, and all that was in memory is gone."""
        store = journal_of(self.logs[0]).store

        def dead(*_):
            raise Stopped

        try:
            with stopping_at(self.chance.randint(1, 2500), lambda: setattr(store, "insert", dead)):
                self.serve(0)
        finally:
            self.logs[0].close()
            self.logs[0] = self.open()

    def settle(self, worker=None):
        chat = self.chat(worker)
        if not (waiting := chat.pending()):
            return
        call, verdict = self.chance.choice(waiting), self.chance.choice([True, True, False, None])
        if verdict is None:
            chat.settle(call.seq, output="by hand")
            return
        given = call.arguments
        if verdict:
            self.extra.update([given.get("ask"), (chat.id, given.get("order") or given["job"])])
        before = self.ran[given.get("ask")]
        chat.settle(call.seq, allow=verdict)
        if verdict and "ask" in given and worker is None:
            self.loop(chat, self.chance.choice([None, "Go ahead."]), None, uncertain="report")
            assert self.ran[given["ask"]] == before + 1, "an allowed call did not run"

    def undo(self, worker=None):
        self.rewritten = True
        self.chat(worker).undo()

    def fork(self):
        chat = self.chat()
        self.rewritten = True
        self.ids.append(chat.fork(self.some_seq(chat)).id)

    def erase(self, worker=None):
        chat = self.chat(worker)
        self.rewritten, record = True, stream_of(chat).record(self.some_seq(chat))
        if record and (text := getattr(record.event, "text", "")).startswith("Job"):
            self.extra[record.session, text.split()[1]] += 1  # Its key goes with it.
        chat.log.erase(session=chat.id, seq=record.seq if record else 1)

    def damage(self):
        chat = self.chat(0)
        store, seq = journal_of(chat.log).store, self.some_seq(chat)
        self.rewritten = self.damaged = True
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

    def attempt(self, step, *arguments):
        with contextlib.suppress(*PAUSES, kernel.NotFound, kernel.InvalidInput, kernel.CorruptLog):
            step(*arguments)

    def play(self, steps):
        weights = {self.serve: 8, self.overlap: 3, self.interrupt: 3, self.kill: 3, self.settle: 5}
        weights |= dict.fromkeys([self.undo, self.fork, self.erase, self.damage], 0.7)
        for step in self.chance.choices(list(weights), list(weights.values()), k=steps):
            self.attempt(step)
            self.overlapping = False
            assert not self.faults, self.faults
            for effect, times in self.ran.items():
                # Once its history has changed, the model may ask again, and that is a new call.
                asked_anew = self.rewritten and (f"Refund {effect[1]}", effect[1]) in self.requests
                assert asked_anew or times <= 1 + self.extra[effect], f"{effect} ran twice"

    def check_agreement(self):
        log = self.logs[1]
        listed = {row.session: row.status for row in projections.sessions(log)}
        asks = [f"paid{effect}" for effect in self.ran if isinstance(effect, str)]
        for chat in map(log.session, self.ids):
            state, history = stream_of(chat).now().state, projections.history(chat)
            if not self.damaged:
                assert listed.get(chat.id) == (state.status if state.turn else None)
            if asks:
                shown = {r.event.text for r in history if isinstance(r.event, kernel.ToolResult)}
                hits = projections.search(chat, " ".join(asks), limit=100)
                assert {hit.text for hit in hits if hit.kind == "result"} == shown & set(asks)


def play(target, seed, steps=14):
    quiet = warnings.catch_warnings(action="ignore", category=kernel.DamageWarning)
    with quiet, contextlib.closing(World(target, seed)) as world:
        try:
            world.play(steps)
            world.check_agreement()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error


def test_no_sequence_breaks_a_guarantee(tmp_path):
    first, _, last = os.environ.get("KERNEL_SEQUENCES", "60").rpartition("-")
    for seed in sorted({*range(int(first or 0), int(last)), *RARE}):
        play(tmp_path / f"{seed}.db", seed)
        for file in tmp_path.iterdir():
            file.unlink()


@pytest.mark.parametrize("seed", range(4))
def test_none_does_on_a_server(postgres_url, seed):
    play(postgres_url, seed, steps=25)


GUARDS = {
    "ran twice": (calls, "_doubted", lambda call, doubt: call),
    "'r.*ran twice": (direct_calls, "_require_none_lost", lambda *_: None),
    "ends on a reply": (window, "require_model_turn", lambda view: None),
}


@pytest.mark.parametrize("broken", GUARDS)
def test_the_sequences_notice_a_missing_guard(tmp_path, monkeypatch, broken):
    monkeypatch.setattr(*GUARDS[broken])
    with pytest.raises(AssertionError, match=broken):
        for seed in range(600):
            play(tmp_path / f"{seed}.db", seed)
