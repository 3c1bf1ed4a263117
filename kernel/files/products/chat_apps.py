"""The exports of ChatGPT and Claude.ai."""

from collections.abc import Iterable, Iterator
from heapq import heappop, heappush

from ...events import Event, Instructions, Media
from ...formats.payloads import Json, kind_of, obj, objs, string, tokens, without
from ..rows import Tree, with_branches
from ..shapes import role_of
from ..transcripts import Entry, Holder, Item, Parts, Transcript, listed, only

# Where each type of ChatGPT's content has its words, if that is not in `parts`.
_WORDS = (
    *("title", "url", "text", "result", "summary", "content"),
    *("user_profile", "user_instructions", "model_set_context"),
)
_FACTS = ("content_type", "language", "response_format_name", "domain", "tether_id", "name")
_STOPS = {"stop": "end", "max_tokens": "length"}
_LEAF = "current_leaf_message_uuid"


def is_chatgpt(value: Json) -> bool:
    messages = (obj(obj(node).get("message")) for node in obj(value.get("mapping")).values())
    return value.keys() >= {"mapping", "current_node"} or any("author" in m for m in messages)


def read_chatgpt(entries: Iterable[Entry]) -> Iterator[Transcript]:
    """Each conversation is a tree of messages."""
    for entry in only(entries, is_chatgpt, "a ChatGPT conversation"):
        name = string(entry.value.get("conversation_id") or entry.value.get("id"))
        yield Transcript(name, "chatgpt", _chatgpt_items(_in_order(entry)))


def _in_order(conversation: Entry) -> Iterator[Entry]:
    """The tree's messages, oldest first, and each after its parent."""
    nodes = {id: obj(node) for id, node in obj(conversation.value["mapping"]).items()}
    children: dict[str | None, list[str]] = {}
    for id, node in nodes.items():
        parent = string(node.get("parent"))
        children.setdefault(parent if parent in nodes else None, []).append(id)
    tree, found = Tree(), []
    ready = [(0, id, "") for id in children.get(None, ())]
    while ready:
        _, id, parent = heappop(ready)
        tree.add(id, parent)
        found.append(conversation._replace(value=obj(nodes[id].get("message"))))
        for child in children.get(id, ()):
            heappush(ready, (tokens(nodes[child], "message", "create_time"), child, id))
    for _ in range(len(nodes) - len(found)):
        conversation.lose("a message is its own ancestor")
    began = conversation.timed(conversation.value.get("create_time")).at
    leaf = string(conversation.value.get("current_node"))
    for place, entry in enumerate(tree.marked(found, range(len(found)), leaf)):
        if entry.value:
            entry = entry.timed(entry.value.get("create_time"))
            # The root and the hidden prompts that follow it have no time of their own.
            yield entry if entry.at or place > 2 else entry._replace(at=began)


def _chatgpt_items(messages: Iterable[Entry]) -> Iterator[Item]:
    """Thoughts join the reply that follows them, and the messages of one tool are one result."""
    held: Parts | None = None
    tool: str | None = None
    for entry in messages:
        role = _author(entry)
        if held is not None and (role != _author(held.entry) or entry.live != held.entry.live):
            yield from map(held.entry.item, _chatgpt_events(held, tool))
            held = None
        if role not in ("user", "assistant", "system", "tool"):
            entry.lose(f"the message has the unknown role {role!r:.40}")
            continue
        held = Parts(entry) if held is None else held
        # A tool's error shows in any of its messages, and a reply's facts are in its last.
        held.entry = held.entry if role == "tool" and _failed(held.entry.value) else entry
        _collect(held, entry.value)
        only_thoughts = role == "assistant" and not (held.texts or held.calls or held.media)
        if role != "tool" and not only_thoughts:
            tool = held.calls[0].name if held.calls else None
            yield from map(entry.item, _chatgpt_events(held, tool))
            held = None
    if held is not None:
        yield from map(held.entry.item, _chatgpt_events(held, tool))


def _collect(parts: Parts, message: Json) -> None:
    content, about = obj(message.get("content")), obj(message.get("metadata"))
    kind, recipient = content.get("content_type"), message.get("recipient") or "all"
    said = parts.thought if kind in ("thoughts", "reasoning_recap") else parts.text
    for part in [*listed(content.get("parts")), *map(content.get, _WORDS)]:
        if not isinstance(part, dict):
            said(part)
        elif "asset_pointer" in part or "audio_asset_pointer" in part:
            is_image = "image" in str(part.get("content_type"))
            name = string(part.get("asset_pointer"))
            parts.media.append(Media("image" if is_image else "audio", name=name))
        elif "text" in part:
            said(part["text"])
        else:
            parts.entry.lose_unknown(part.get("content_type"))
    for thought in objs(content.get("thoughts")):
        parts.thought(thought.get("summary"), thought.get("content"))
    for key, value in without(content, "parts", "thoughts", *_WORDS, *_FACTS).items():
        if value and not key.endswith("_id"):
            parts.entry.lose_unknown(f"{kind}.{key}")
    for file in objs(about.get("attachments")):
        if not str(file.get("mime_type")).startswith("image/"):
            parts.media.append(Media("document", name=string(file.get("name"))))
    if _author(parts.entry) == "assistant" and recipient != "all" and said == parts.text:
        given, parts.texts = "\n".join(parts.texts), []
        parts.call(recipient, given, message.get("id"))


def _chatgpt_events(parts: Parts, tool: str | None) -> list[Event]:
    message, role = parts.entry.value, _author(parts.entry)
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


def _author(entry: Entry) -> object:
    return obj(entry.value.get("author")).get("role")


def _failed(message: Json) -> bool:
    ran = obj(obj(message.get("metadata")).get("aggregate_result"))
    kind = obj(message.get("content")).get("content_type")
    return kind == "system_error" or str(ran.get("status")).startswith("failed")


def is_claude_ai(value: Json) -> bool:
    first = value["chat_messages"][:1] if _has_chat_messages(value) else [None]
    return "uuid" in value and all("sender" in obj(message) for message in first)


def read_claude_ai(entries: Iterable[Entry]) -> Iterator[Transcript]:
    for entry in only(entries, _has_chat_messages, "a Claude.ai conversation"):
        fields, name = entry.value, string(entry.value.get("uuid"))
        # Here every fork is an edit, so where no current message is named it is the last.
        last = next((message.get("uuid") for message in objs(fields["chat_messages"])[-1:]), None)
        holder = Holder(entry.findings, entry.line, fields={_LEAF: fields.get(_LEAF) or last})
        for message in fields["chat_messages"]:
            holder.add(entry._replace(value=message, size=0))
        if (messages := with_branches(holder, name)) is not None:
            timed = (one.timed(one.value.get("created_at")) for one in messages)
            model = string(fields.get("model"))
            items = [one.item(event) for one in timed for event in _claude_ai_events(one, model)]
            yield Transcript(name, "claude-ai", items, formerly="chat_messages")


def _has_chat_messages(value: Json) -> bool:
    return isinstance(value.get("chat_messages"), list)


def _claude_ai_events(entry: Entry, model: str | None) -> Iterator[Event]:
    """A tool's call and its result are blocks of one assistant message."""
    message, parts = entry.value, Parts(entry)
    blocks, answered = listed(message.get("content")), False
    # `text` repeats the blocks, where those have any.
    if not any(obj(block).get("text") or isinstance(block, str) for block in blocks):
        blocks = [*blocks, message.get("text")]
    for block in blocks:
        match block:
            case str() | None:
                parts.text(block)
            case {"type": "text" | "voice_note"}:
                parts.text(block.get("text"))
            case {"type": "thinking"}:
                summaries = (summary.get("summary") for summary in objs(block.get("summaries")))
                parts.thought(*summaries, block.get("thinking"))
            case {"type": "tool_use"}:
                parts.call(block.get("name"), block.get("input"), block.get("id"))
            case {"type": "tool_result"}:
                yield from parts.reply(model=model) if parts else ()
                for inner in listed(block.get("content")):
                    # A search's findings, for one, are objects of their own.
                    parts.text(inner.get("text") if kind_of(inner) == "text" else inner)
                yield parts.result(*map(block.get, ("is_error", "tool_use_id", "name")))
                answered = True
            case _ if kind_of(block) != "token_budget":
                entry.lose_unknown(kind_of(block) or block)
    for file in objs(message.get("attachments")):
        parts.media.append(Media("document", name=string(file.get("file_name"))))
        parts.text(file.get("extracted_content"))
    attached = [media.name for media in parts.media]
    for file in objs(message.get("files")):
        if (name := string(file.get("file_name"))) not in attached:
            parts.media.append(Media("document", name=name))
    if role_of(message.get("sender")) == "user":
        if parts.thoughts or parts.calls:
            entry.lose_unknown("thinking or a call in a user's message")
        yield parts.user()
    elif parts or not answered:
        yield from parts.reply(model=model)
