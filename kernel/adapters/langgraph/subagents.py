"""A subgraph that is given messages of its own is a sub-agent, and has a child session."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from langgraph.constants import START

from ...events import Child, State
from ...inputs import MAX_NAME
from ...runs import guard
from ...runs.children import adopt, join_caller
from . import internals, messages, state
from .ledger import FRAMEWORK
from .thread import Thread


def home(root: Thread, ns: str, values: Mapping[str, Any], about: Mapping[str, Any]) -> Thread:
    """The thread that is to hold a checkpoint. A sub-agent's first one begins its session."""
    thread, name = root.holder(ns), about.get("lc_agent_name")
    if START not in values:
        return thread
    with thread.lock:
        thread.catch_up()
        if not ns and not thread.seq:
            join_caller(thread.stream, (name or "agent")[:40])
        elif ns != thread.ns and not thread.holds(ns) and _is_its_own(thread, values[START]):
            _begin(thread, ns, name or internals.node_of(ns))
    return root.holder(ns)


def _is_its_own(parent: Thread, given: Any) -> bool:
    """Whether a subgraph's input has messages, and none of them is its parent's."""
    said = given.get("messages") if isinstance(given, dict) else getattr(given, "messages", given)
    said = said if isinstance(said, list) else [said] if isinstance(given, dict) else []
    said = [m for m in said if isinstance(m, str) or state.is_message(m, "messages")]
    known = [m for m in said if not isinstance(m, str) and _is_known(parent, m)]
    return bool(said) and not known


def _is_known(parent: Thread, message: Any) -> bool:
    id, text = messages.identity(message)
    found = parent.ledger.by_identity.get(id or (text,), ())
    # Where the parent's messages have ids, one without is new even if its words are the same.
    return any(
        entry.records and (id or entry.place not in parent.ledger.reworded) for entry in found
    )


def _begin(parent: Thread, ns: str, name: str) -> None:
    stream, name = parent.stream, name[:40]
    attempt = guard.running_in(stream)
    mark = sha256(f"{stream.id} {ns} {parent.seq}".encode()).hexdigest()[:8]
    id = f"{stream.id[: MAX_NAME - 50]}/{name}-{mark}"
    if adopt(stream, Child(id, name, stream.now().state.run, attempt.seq if attempt else None)):
        stream.append(State(FRAMEWORK, "child", {"ns": ns, "session": id}))
