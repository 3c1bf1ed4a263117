"""Claude Code's sessions and its SDK's streams: a line for each block, in Anthropic's shape."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from ...events import Event, Failure, Instructions, Reply, Summary, ToolCall, ToolResult, UserTurn
from ...formats.payloads import Json, kind_of, obj, objs, string, without
from ..branches import Tree
from ..findings import Findings
from ..spool import Spool
from ..transcripts import Caller, Entry, Item, Transcript
from .parts import listed, parsed, run_tags

_FORMAT = "claude-code"

_SESSION_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_INTERRUPTED = "[Request interrupted"
# How the lines begin that Claude Code itself writes in the user's role.
_NO_TURN = (_INTERRUPTED, "<local-command-", "<task-notification>", "<bash-")
_COMMAND = "<command-name>"


def recognises(line: Json) -> bool:
    kind = kind_of(line)
    return (
        line.keys() >= {"type", "uuid", "parentUuid", "sessionId"}
        or line.keys() >= {"type", "session_id", "parent_tool_use_id"}
        or (kind == "summary" and "leafUuid" in line)
        or (kind in ("queue-operation", "permission-mode") and "sessionId" in line)
        or kind == "file-history-snapshot"
    )


def is_side_file(path: Path) -> bool:
    """Whether it is one of the files without messages that lie among the sessions."""
    session = path.absolute().parent.parent
    of_a_session = path.parent.name == "tool-results" and (
        _SESSION_ID.fullmatch(session.name) is not None or Path(f"{session}.jsonl").exists()
    )
    return (
        of_a_session
        or path.name == "sessions-index.json"
        or (path.name.startswith("agent-") and path.name.endswith(".meta.json"))
    )


def read(entries: Iterable[Entry], fields: Json, findings: Findings) -> Iterator[Transcript]:
    threads = defaultdict[tuple[str | None, str | None], _AgentLines](_AgentLines)
    unnamed_agents: dict[str | None, str | None] = {}
    session = None
    for entry in entries:
        line = entry.value
        session = string(line.get("sessionId") or line.get("session_id")) or session
        agent = string(line.get("parent_tool_use_id"))
        if line.get("isSidechain") is True and not (agent := string(line.get("agentId"))):
            # Early versions gave a sub-agent no id, so its first line's stands for it.
            id = string(line.get("uuid"))
            agent = unnamed_agents[id] = unnamed_agents.get(string(line.get("parentUuid")), id)
        has_message = "role" in obj(line.get("message"))
        if kind_of(line) in ("user", "assistant") or (kind_of(line) and not has_message):
            threads[session, agent].add(entry)
        else:
            entry.lose(findings, f"the line has the unknown type {line.get('type')!r:.40}")
    for (session, agent), thread in sorted(threads.items(), key=lambda one: bool(one[0][1])):
        items = _without_local_commands(_items(thread.lines(), thread.folder, findings))
        found = Transcript(session, _FORMAT, items, grows=True, spawned=thread.spawned)
        if agent and session:
            yield found._replace(name=agent, caller=Caller(session, thread.call))
        else:
            yield found._replace(formerly="")


class _AgentLines:
    """The lines of one agent. Only a prompt or a response can begin a branch."""

    def __init__(self) -> None:
        self.call: str | None = None
        # The first working folder: later lines follow the shell into others.
        self.folder: str | None = None
        self.spawned: dict[str, str] = {}
        self._tree, self._lines = Tree(), Spool[tuple[int | None, Entry]]()
        self._responses: dict[str, str] = {}

    def add(self, entry: Entry) -> None:
        line, tree = entry.value, self._tree
        id, response = string(line.get("uuid")), _response_id(line)
        if id and id in tree:
            return
        parent = string(line.get("parentUuid", ""))
        if parent is None and line.get("subtype") == "compact_boundary":
            parent = ""
        self.call = string(line.get("parent_tool_use_id")) or self.call
        self.folder = self.folder or string(line.get("cwd"))
        if agent := string(obj(line.get("toolUseResult")).get("agentId")):
            for block in objs(_blocks(line))[:1]:
                self.spawned.setdefault(agent, str(block.get("tool_use_id")))
        if response in self._responses:
            node = tree.join(id, self._responses[response])
        elif kind_of(line) == "assistant" or _is_prompt(line):
            node = tree.add(id, parent)
            self._responses |= {response: id or ""} if response else {}
        else:
            node = tree.join(id, "" if parent is None and tree.last is not None else parent)
        if kind_of(line) in ("user", "assistant", "result") or _queued(line):
            # The tool's own record of a result repeats it, often at great length.
            self._lines.add(
                (node, entry._replace(value=without(line, "toolUseResult"))), entry.size
            )

    def lines(self) -> Iterator[Entry]:
        live = self._tree.live()
        return (entry._replace(live=node in live) for node, entry in self._lines)


def _without_local_commands(items: Iterable[Item]) -> Iterator[Item]:
    """A command such as /model is no turn. One that the model answers, such as /goal, is."""
    held: list[Item] = []
    before: Event | None = None
    for item in chain(items, [None]):
        event = item.event if item else None
        if item and held and isinstance(event, Instructions) and not _wakes_the_model(event):
            held.append(item)
            continue
        answered = isinstance(event, Failure) or (isinstance(event, Reply) and bool(event.model))
        if held and (not answered or isinstance(before, ToolCall | ToolResult)):
            held[0] = held[0]._replace(event=Instructions(_text_of(held[0].event), inline=True))
        yield from held
        before, held = held[-1].event if held else before, []
        if item and _is_command(event):
            held = [item]
        elif item:
            before = event
            yield item


def _is_command(event: Event | None) -> bool:
    return isinstance(event, UserTurn) and event.text.startswith(_COMMAND) and not event.media


def _wakes_the_model(said: Instructions) -> bool:
    return said.text.startswith(("<task-notification>", "<bash-"))


def _items(lines: Iterable[Entry], folder: str | None, findings: Findings) -> Iterator[Item]:
    """A response's lines are joined. Results that came among them follow it."""
    blocks: list[Entry] = []
    results: list[Item] = []
    for entry in lines:
        entry = entry.timed(entry.value.get("timestamp"), findings)
        line = entry.value
        if blocks and _response_id(line) and _response_id(line) == _response_id(blocks[0].value):
            blocks.append(entry)
            continue
        is_response = kind_of(line) == "assistant"
        said = [] if is_response else [*map(entry.item, _said(entry, folder, findings))]
        if blocks and not is_response and not _is_prompt(line):
            results += said
            continue
        yield from _response(blocks, results, findings)
        blocks, results = [entry] if is_response else [], []
        yield from said
    yield from _response(blocks, results, findings)


def _response(lines: list[Entry], after: list[Item], findings: Findings) -> Iterator[Item]:
    if not lines:
        return
    first, message = lines[0], obj(lines[-1].value.get("message"))
    content = [block for entry in lines for block in _blocks(entry.value)]
    calls = any(kind_of(block) == "tool_use" for block in content)
    synthetic = message.get("model") == "<synthetic>"
    # Even a finished response may give no reason, and one that was cut short gives a false one.
    stop = None if synthetic else message.get("stop_reason")
    if not (stop or calls) and after and _text_of(after[0].event).startswith(_INTERRUPTED):
        stop = "interrupted"
    response = {**message, "role": "assistant", "content": content}
    response |= {"stop_reason": stop or ("tool_use" if calls else "end_turn")}
    response |= {"model": None, "usage": None} if synthetic else {}
    for event in parsed(first, response, "anthropic", findings):
        if isinstance(event, Reply) and first.value.get("isApiErrorMessage"):
            kind = string(first.value.get("error"))
            event = Failure(event.text, None if kind == "unknown" else kind, overrules=True)
        elif isinstance(event, Reply):
            event = replace(event, id=_response_id(first.value))
        yield first.item(event)
    yield from after


def _said(entry: Entry, folder: str | None, findings: Findings) -> Iterator[Event]:
    line = entry.value
    if kind_of(line) == "result":
        if line.get("is_error"):
            kind = string(line.get("subtype"))
            yield Failure(string(line.get("result")) or kind or "", kind, overrules=True)
        return
    content = _queued(line) or obj(line.get("message")).get("content")
    for event in parsed(entry, {"role": "user", "content": content}, "anthropic", findings):
        if isinstance(event, ToolResult):
            yield replace(event, flagged_ok=event.error is None)
        elif not isinstance(event, UserTurn):
            yield event
        elif line.get("isCompactSummary"):
            yield Summary(event.text, 0, by=_FORMAT)
        elif _is_prompt(line) and not event.text.startswith(_NO_TURN):
            yield replace(event, tags=run_tags(folder, line.get("gitBranch")))
        else:
            for media in event.media:
                entry.lose_part(findings, f"an attachment ({media.kind}) outside a user turn")
            yield Instructions(event.text, inline=True)


def _is_prompt(line: Json) -> bool:
    """Whether it is a user line that neither holds results nor comments on them."""
    if kind_of(line) != "user" or line.get("isMeta"):
        return False
    return not any(
        kind_of(block) == "tool_result" or str(block.get("text")).startswith(_INTERRUPTED)
        for block in objs(_blocks(line))
    )


def _blocks(line: Json) -> list[Json]:
    content = listed(obj(line.get("message")).get("content"))
    return [{"type": "text", "text": one} if isinstance(one, str) else one for one in content]


def _queued(line: Json) -> object:
    """What was typed while the model worked."""
    attachment = obj(line.get("attachment"))
    return attachment.get("prompt") if kind_of(attachment) == "queued_command" else None


def _response_id(line: Json) -> str | None:
    return string(obj(line.get("message")).get("id")) if kind_of(line) == "assistant" else None


def _text_of(event: Event) -> str:
    return event.text if isinstance(event, Instructions | UserTurn) else ""
