"""Claude.ai's export. A tool's call and its result are blocks of one assistant message."""

from collections.abc import Iterable, Iterator
from typing import Any

from ...events import Event, Media
from ...formats.payloads import Json, kind_of, obj, objs, string
from .. import branches
from ..findings import Findings
from ..shapes import role_of
from ..transcripts import Entry, Holder, Item, Transcript
from .parts import Parts, listed, recognised

_FORMAT = "claude-ai"
_LEAF = "current_leaf_message_uuid"


def recognises(value: Json) -> bool:
    messages = value.get("chat_messages")
    return (
        "uuid" in value
        and isinstance(messages, list)
        and all("sender" in obj(m) for m in messages[:1])
    )


def read(entries: Iterable[Entry], fields: Json, findings: Findings) -> Iterator[Transcript]:
    def has_messages(value: Json) -> bool:
        return isinstance(value.get("chat_messages"), list)

    for entry in recognised(entries, has_messages, "a Claude.ai conversation", findings):
        name = string(entry.value.get("uuid"))
        yield Transcript(name, _FORMAT, _items(entry, findings), formerly="chat_messages")


def _items(conversation: Entry, findings: Findings) -> Iterator[Item]:
    fields, holder = conversation.value, Holder(conversation.line)
    for message in fields["chat_messages"]:
        holder.add(conversation._replace(value=message, size=0), findings)
    # Here every fork is an edit, so where no current message is named it is the last.
    last = next((message.get("uuid") for message in objs(fields["chat_messages"])[-1:]), None)
    holder.fields = {_LEAF: fields.get(_LEAF) or last}
    model = string(fields.get("model"))
    for entry in branches.marked(holder, findings):
        entry = entry.timed(entry.value.get("created_at"), findings)
        yield from map(entry.item, _events(Parts(entry, findings), entry.value, model))


def _events(parts: Parts, message: Json, model: str | None) -> Iterator[Event]:
    blocks, answered = listed(message.get("content")), False
    # `text` repeats the blocks, where those have any.
    if not any(obj(block).get("text") or isinstance(block, str) for block in blocks):
        blocks = [*blocks, message.get("text")]
    for block in blocks:
        if kind_of(block) == "tool_result":
            yield from parts.reply(model=model) if parts else ()
            for inner in listed(block.get("content")):
                # A search's findings, for one, are objects of their own.
                parts.text(inner.get("text") if kind_of(inner) == "text" else inner)
            yield parts.result(block.get("is_error"), block.get("tool_use_id"), block.get("name"))
            answered = True
        else:
            _collect(parts, block)
    for file in objs(message.get("attachments")):
        parts.media.append(Media("document", name=string(file.get("file_name"))))
        parts.text(file.get("extracted_content"))
    attached = [media.name for media in parts.media]
    for file in objs(message.get("files")):
        if (name := string(file.get("file_name"))) not in attached:
            parts.media.append(Media("document", name=name))
    if role_of(message.get("sender")) == "user":
        if parts.thoughts or parts.calls:
            parts.lose("thinking or a call in a user's message")
        yield parts.user()
    elif parts or not answered:
        yield from parts.reply(model=model)


def _collect(parts: Parts, block: Any) -> None:
    match block:
        case str() | None:
            parts.text(block)
        case {"type": "text" | "voice_note"}:
            parts.text(block.get("text"))
        case {"type": "thinking"}:
            for summary in objs(block.get("summaries")):
                parts.thought(summary.get("summary"))
            parts.thought(block.get("thinking"))
        case {"type": "tool_use"}:
            parts.call(block.get("name"), block.get("input"), block.get("id"))
        case {"type": "token_budget"}:
            pass
        case _:
            parts.lose(kind_of(block) or block)
