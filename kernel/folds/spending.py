"""What a model call used, and what tells its response from others. None of it is content."""

from collections.abc import Callable, Iterable
from hashlib import blake2b

from ..events import Erasure, Import, Late, Record, Reply, Spent, Summary
from .history import mark_of, restated_run

# The events that may hold a model call.
METERED = ("reply", "late", "summary")
# A key in the wire data of a reply from Codex: the turn or thread in which it was first given.
THREAD = "thread"
# Providers' ids are long and random. Those of mocks and some local servers are short, and recur.
_SHORTEST_UNIQUE_ID = 20


def spent_on(record: Record, from_codex: Callable[[], bool]) -> Spent | None:
    """None if the event holds no model call. `from_codex` says that of its session."""
    event = record.event
    reply = event.reply if isinstance(event, Late | Summary) else event
    if not isinstance(reply, Reply):
        return None
    if reply.wire and restated_run(reply) is not None:
        return Spent(record.seq)
    facts = record.seq, reply.model, reply.usage, reply.duration
    if id := reply.id or (reply.wire and reply.model and _langchain_id(reply)):
        # Under an id that may recur, only what has the same time as well can be a copy.
        mark = _digest(id if _looks_unique(id) else (id, record.at.timestamp()))
        return Spent(*facts, mark, None if reply.request is None else "capture")
    # Codex keeps no ids. The last test is a query, so the others come first.
    may_be_codex = reply is not event or (reply.wire and reply.wire.format == "openai-responses")
    if (used := reply.usage) and may_be_codex and from_codex():
        return Spent(*facts, _digest((used.input, used.output, used.cached)), "codex")
    return Spent(*facts)


def is_from_codex(read: Callable[..., Iterable[Record]]) -> bool:
    """Whether the session that `read` reads has an import from Codex, even an erased one."""
    if any(type(r.event) is Import and r.event.format == "codex" for r in read(topic="import")):
        return True
    erasures = (r.event for r in read(topic="erasure") if type(r.event) is Erasure)
    return any(spent.source == "codex" for erasure in erasures for spent in erasure.spent)


def _langchain_id(reply: Reply) -> str | None:
    """The provider's id if the message has it, and else the one that LangChain gave it."""
    message = mark_of(reply, "message")
    fields = message.get("fields", message) if isinstance(message, dict) else {}
    about = fields.get("response_metadata")
    id = (about.get("id") if isinstance(about, dict) else None) or fields.get("id")
    return id if isinstance(id, str) else None


def _looks_unique(id: str) -> bool:
    is_only_words = id.islower() and not any(map(str.isdigit, id))
    return len(id) >= _SHORTEST_UNIQUE_ID and not is_only_words


def _digest(value: object) -> int:
    return int.from_bytes(blake2b(ascii(value).encode(), digest_size=8).digest(), signed=True)
