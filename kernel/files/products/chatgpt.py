"""ChatGPT's export: each conversation is a tree of messages."""

from collections.abc import Iterable, Iterator
from heapq import heappop, heappush

from ...events import Event, Instructions, Media
from ...formats.payloads import Json, obj, objs, string, tokens, without
from ..branches import Tree
from ..findings import Findings
from ..transcripts import Entry, Item, Transcript
from .parts import Parts, listed, recognised

_FORMAT = "chatgpt"

# Where each type of content has its words, if that is not in `parts`.
_WORDS = (
    *("title", "url", "text", "result", "summary", "content"),
    *("user_profile", "user_instructions", "model_set_context"),
)
_FACTS = ("content_type", "language", "response_format_name", "domain", "tether_id", "name")
_STOPS = {"stop": "end", "max_tokens": "length"}


def recognises(value: Json) -> bool:
    nodes = obj(value.get("mapping")).values()
    return any("author" in obj(obj(node).get("message")) for node in nodes) or (
        value.keys() >= {"mapping", "current_node"}
    )


def read(entries: Iterable[Entry], fields: Json, findings: Findings) -> Iterator[Transcript]:
    for entry in recognised(entries, recognises, "a ChatGPT conversation", findings):
        name = string(entry.value.get("conversation_id") or entry.value.get("id"))
        yield Transcript(name, _FORMAT, _items(_messages(entry, findings), findings))


def _messages(conversation: Entry, findings: Findings) -> Iterator[Entry]:
    """Oldest first, and each after its parent."""
    nodes = {id: obj(node) for id, node in obj(conversation.value["mapping"]).items()}
    children: dict[str | None, list[str]] = {}
    for id, node in nodes.items():
        parent = string(node.get("parent"))
        children.setdefault(parent if parent in nodes else None, []).append(id)
    tree, found = Tree(), []
    ready = [(0, id, "") for id in children.get(None, ())]
    while ready:
        _, id, parent = heappop(ready)
        found.append((tree.add(id, parent), obj(nodes[id].get("message"))))
        for child in children.get(id, ()):
            heappush(ready, (tokens(nodes[child], "message", "create_time"), child, id))
    for _ in range(len(nodes) - len(found)):
        conversation.lose(findings, "a message is its own ancestor")
    live = tree.live(string(conversation.value.get("current_node")))
    conversation = conversation.timed(conversation.value.get("create_time"), findings)
    for at, (place, message) in enumerate(found):
        if message:
            entry = conversation._replace(value=message, live=place in live, at=None)
            entry = entry.timed(message.get("create_time"), findings)
            yield entry if entry.at or at > 2 else entry._replace(at=conversation.at)


def _items(messages: Iterable[Entry], findings: Findings) -> Iterator[Item]:
    """Thoughts join the reply that follows them, and the messages of one tool are one result."""
    held: Parts | None = None
    tool: str | None = None
    for entry in messages:
        role = obj(entry.value.get("author")).get("role")
        if held is not None and (role != _role(held) or entry.live != held.entry.live):
            yield from map(held.entry.item, _events(held, tool))
            held = None
        if role not in ("user", "assistant", "system", "tool"):
            entry.lose(findings, f"the message has the unknown role {role!r:.40}")
            continue
        parts = Parts(entry, findings) if held is None else held
        # A tool's error shows in any of its messages, and a reply's facts are in its last.
        parts.entry = parts.entry if role == "tool" and _failed(parts.entry.value) else entry
        _collect(parts, entry.value)
        held = parts
        if role != "tool" and (role != "assistant" or parts.texts or parts.calls or parts.media):
            tool = parts.calls[0].name if parts.calls else None
            yield from map(entry.item, _events(parts, tool))
            held = None
    if held is not None:
        yield from map(held.entry.item, _events(held, tool))


def _collect(parts: Parts, message: Json) -> None:
    content, about = obj(message.get("content")), obj(message.get("metadata"))
    kind, recipient = content.get("content_type"), message.get("recipient") or "all"
    said = parts.thought if kind in ("thoughts", "reasoning_recap") else parts.text
    for part in [*listed(content.get("parts")), *map(content.get, _WORDS)]:
        if not isinstance(part, dict):
            said(part)
        elif "asset_pointer" in part or "audio_asset_pointer" in part:
            name = string(part.get("asset_pointer"))
            parts.media.append(
                Media("image" if "image" in str(part.get("content_type")) else "audio", name=name)
            )
        elif "text" in part:
            said(part["text"])
        else:
            parts.lose(part.get("content_type"))
    for thought in objs(content.get("thoughts")):
        parts.thought(thought.get("summary"))
        parts.thought(thought.get("content"))
    for key, value in without(content, "parts", "thoughts", *_WORDS, *_FACTS).items():
        if value and not key.endswith("_id"):
            parts.lose(f"{kind}.{key}")
    for file in objs(about.get("attachments")):
        if not str(file.get("mime_type")).startswith("image/"):
            parts.media.append(Media("document", name=string(file.get("name"))))
    if _role(parts) == "assistant" and recipient != "all" and said == parts.text:
        given, parts.texts = "\n".join(parts.texts), []
        parts.call(recipient, given, message.get("id"))


def _events(parts: Parts, tool: str | None) -> list[Event]:
    message, role = parts.entry.value, _role(parts)
    about = obj(message.get("metadata"))
    if role == "tool" and tool:
        return [parts.result(_failed(message) or None, None, tool)]
    if not parts:
        return []
    if role == "assistant":
        stop = string(obj(about.get("finish_details")).get("type")) or "stop"
        stop = "tool_calls" if parts.calls else _STOPS.get(stop, stop)
        return parts.reply(model=string(about.get("model_slug")), stop=stop)
    if role == "tool" and parts.media:
        return parts.reply()
    hidden = about.get("is_visually_hidden_from_conversation")
    own = role == "user" and not hidden and "user_profile" not in obj(message.get("content"))
    return [parts.user() if own or parts.media else Instructions(parts.user().text, inline=True)]


def _role(parts: Parts) -> object:
    return obj(parts.entry.value.get("author")).get("role")


def _failed(message: Json) -> bool:
    ran = obj(obj(message.get("metadata")).get("aggregate_result"))
    kind = obj(message.get("content")).get("content_type")
    return kind == "system_error" or str(ran.get("status")).startswith("failed")
