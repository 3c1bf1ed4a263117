"""One session as a file: a provider's request, `[{role, content}]`, or Markdown."""

import json
import os
import re
from collections.abc import Iterator

from kernel.errors import InvalidInput
from kernel.events import Instructions, Reply, ToolCall, ToolResult, UserTurn
from kernel.files import replacing
from kernel.formats import FORMATS as PROVIDERS
from kernel.formats import as_text, mention
from kernel.log import Session, journal_of
from kernel.values import escape_json

from .conversation import Conversation, events_of, history, masked
from .wording import safe

FORMATS = ("history", "markdown", *PROVIDERS, "fixture")

_ROLES = {Instructions: "system", UserTurn: "user", Reply: "assistant"}
# What would open a tag, a link, an image, a heading like ours, or a block that never ends.
_ACTIVE = re.compile(
    r"<(?=[A-Za-z/!?])|(?<=\])[(:]|`(?=``)|~(?=~~)"
    r"|^ {0,3}#(?=#?\s)|(?<=[^\n]\n) {0,3}[-=](?=[-=]* *$)",
    re.MULTILINE,
)
_CODE_BLOCK = re.compile(r"^```([\w+-]*)\n(.*?)\n```$", re.MULTILINE | re.DOTALL)


def export(
    chat: Session,
    format: str = "history",
    *,
    file: str | os.PathLike[str] | None = None,
    secrets: bool = False,
) -> str:
    """The session's history as the text of a file; a `file` that is named is replaced atomically.

    `format` is `history` (`[{role, content}]`, the text alone), `markdown`, a provider's, or
    `fixture`, which holds all that `rerun` needs. Secrets are masked, unless `secrets` is true.
    """
    if format not in FORMATS:
        raise InvalidInput(f"There is no format {format!r}. Use one of: {', '.join(FORMATS)}.")
    if secrets and format == "fixture":
        raise InvalidInput("A fixture is always masked, since it is meant to be shared.")
    conversation = history(chat) if secrets else masked(history(chat))
    if format == "fixture":
        from .reruns.fixtures import fixture_of

        text = fixture_of(chat)
    elif format == "markdown":
        text = "\n\n".join([f"# {_code(chat.id)}", *_markdown(conversation)]) + "\n"
    else:
        data = list(_said(conversation)) if format == "history" else conversation.to(format)
        text = escape_json(json.dumps(data, ensure_ascii=False, indent=2)) + "\n"
    if file is not None:
        with replacing(journal_of(chat.log), file) as out:
            out.write(text.encode())
    return text


def _said(conversation: Conversation) -> Iterator[dict[str, str]]:
    for event in events_of(conversation):
        if isinstance(event, Instructions | UserTurn | Reply):
            text = _words(event)
            if text or isinstance(event, UserTurn):
                yield {"role": _ROLES[type(event)], "content": text}


def _markdown(conversation: Conversation) -> Iterator[str]:
    speaker, tools = None, dict[str | None, str]()
    for event in events_of(conversation):
        role = _ROLES.get(type(event), "assistant")
        if role != speaker or role == "user":
            yield f"## {role.capitalize()}"
        speaker = role
        match event:
            case Instructions() | UserTurn() | Reply():
                yield from filter(None, [_prose(_words(event))])
            case ToolCall():
                tools[event.id] = event.name
                yield f"**Call** {_code(event.name)}"
                yield _fenced(as_text(event.arguments, "spaced"))
            case ToolResult():
                label = "**Error**" if event.failed else "**Result**"
                name = event.name or (event.id and tools.get(event.id))
                yield f"{label} of {_code(name)}" if name else label
                yield _fenced(_words(event))


def _words(event: Instructions | UserTurn | Reply | ToolResult) -> str:
    """Its text, and a mention of each attachment."""
    media = () if isinstance(event, Instructions) else event.media
    return "\n".join(filter(None, [event.text, *map(mention, media)]))


def _prose(text: str) -> str:
    """The text's own Markdown, less what a viewer would run or fetch."""
    *pieces, last = _CODE_BLOCK.split(safe(text))
    blocks = []
    for at in range(0, len(pieces), 3):
        before, language, code = pieces[at : at + 3]
        blocks += [_inert(before), _fenced(code, language)]
    return "\n\n".join(filter(None, [*blocks, _inert(last)]))


def _inert(text: str) -> str:
    def reference(found: re.Match[str]) -> str:
        return "&lt;" if found[0] == "<" else f"&#{ord(found[0][-1])};"

    return _ACTIVE.sub(reference, text).strip("\n")


def _fenced(text: str, language: str = "") -> str:
    fence = _ticks(text, 3)
    return f"{fence}{language}\n{safe(text)}\n{fence}"


def _code(text: str) -> str:
    ticks, pad = _ticks(text, 1), " " * ("`" in text)
    return f"{ticks}{pad}{safe(' '.join(text.split()))}{pad}{ticks}"


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
