"""Claude Code's sessions and its SDK's streams: a line for each block, in Anthropic's shape."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path, PureWindowsPath

from msgspec.structs import replace

from ...events import Event, Failure, Instructions, Reply, Summary, ToolCall, ToolResult, UserTurn
from ...formats.payloads import Json, kind_of, obj, objs, string, without
from ..rows import Tree
from ..transcripts import Caller, Entry, Item, Spool, Transcript, listed

_FORMAT = "claude-code"
_WORKTREE = re.compile(r"[/\\]\.claude[/\\]worktrees[/\\]")
_SESSION_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_INTERRUPTED = "[Request interrupted"
# How the lines begin that Claude Code itself writes in the user's role. Notices wake the model.
_NOTICES = ("<task-notification>", "<bash-")
_NO_TURN = (_INTERRUPTED, "<local-command-", *_NOTICES)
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
    if path.parent.name == "tool-results" and (
        _SESSION_ID.fullmatch(session.name) or Path(f"{session}.jsonl").exists()
    ):
        return True
    return path.name == "sessions-index.json" or path.match("agent-*.meta.json")


def run_tags(folder: object, branch: object) -> dict[str, str] | None:
    """The tags of a run in this working folder. A worktree counts as its project."""
    # This kind of path takes both separators, so the file may come from any system.
    project = PureWindowsPath(_WORKTREE.split(string(folder) or "")[0]).name
    tags = {"project": project, "branch": string(branch)}
    return {name: value for name, value in tags.items() if value} or None


def read(entries: Iterable[Entry]) -> Iterator[Transcript]:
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
            entry.lose(f"the line has the unknown type {line.get('type')!r:.40}")
    # Sub-agents come last, so that the calls which began them are stored by then.
    for (session, agent), thread in sorted(threads.items(), key=lambda one: bool(one[0][1])):
        found = Transcript(session, _FORMAT, thread.items(), grows=True, spawned=thread.spawned)
        if agent and session:
            yield found._replace(name=agent, caller=Caller(session, thread.call))
        else:
            yield found._replace(formerly="")


class _AgentLines:
    """The lines of one agent. Only a prompt or a response can begin a branch."""

    def __init__(self) -> None:
        self.call: str | None = None
        # The first working folder: later lines follow the shell into others.
        self._folder: str | None = None
        self.spawned: dict[str, str] = {}
        self._tree, self._lines = Tree(), Spool[Entry]()
        self._nodes: list[int | None] = []
        # By the id of each response, that of its first line.
        self._responses: dict[str, str] = {}

    def add(self, entry: Entry) -> None:
        line, tree = entry.value, self._tree
        id, response = string(line.get("uuid")), _response_id(line)
        if id and id in tree:
            return
        parent = string(line.get("parentUuid", ""))
        if parent is None and line.get("subtype") == "compact_boundary":
            parent = ""  # A compaction names no parent, but goes on from the line before it.
        self.call = string(line.get("parent_tool_use_id")) or self.call
        self._folder = self._folder or string(line.get("cwd"))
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
            self._lines.add(entry._replace(value=without(line, "toolUseResult")))
            self._nodes.append(node)

    def items(self) -> Iterator[Item]:
        lines = self._tree.marked(self._lines, self._nodes)
        return _without_local_commands(_items(lines, self._folder))


def _without_local_commands(items: Iterable[Item]) -> Iterator[Item]:
    """A command such as /model is no turn. One that the model answers, such as /goal, is."""
    held: list[Item] = []
    before: Event | None = None
    for item in chain(items, [None]):
        event = item.event if item else None
        is_its_output = isinstance(event, Instructions) and not event.text.startswith(_NOTICES)
        if item and held and is_its_output:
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


def _items(lines: Iterable[Entry], folder: str | None) -> Iterator[Item]:
    """A response's lines are joined. Results that came among them follow it."""
    blocks: list[Entry] = []
    results: list[Item] = []
    for entry in lines:
        line, entry = entry.value, entry.timed(entry.value.get("timestamp"))
        if blocks and _response_id(line) and _response_id(line) == _response_id(blocks[0].value):
            blocks.append(entry)
            continue
        is_response = kind_of(line) == "assistant"
        said = [] if is_response else [*map(entry.item, _said(entry, folder))]
        if blocks and not is_response and not _is_prompt(line):
            results += said
            continue
        yield from _response(blocks, results)
        blocks, results = [entry] if is_response else [], []
        yield from said
    yield from _response(blocks, results)


def _response(lines: list[Entry], after: list[Item]) -> Iterator[Item]:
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
    for event in first.parsed(response, "anthropic"):
        if isinstance(event, Reply) and first.value.get("isApiErrorMessage"):
            kind = string(first.value.get("error"))
            event = Failure(event.text, None if kind == "unknown" else kind, overrules=True)
        elif isinstance(event, Reply):
            event = replace(event, id=_response_id(first.value))
        yield first.item(event)
    yield from after


def _said(entry: Entry, folder: str | None) -> Iterator[Event]:
    line = entry.value
    if kind_of(line) == "result":
        if line.get("is_error"):
            kind = string(line.get("subtype"))
            yield Failure(string(line.get("result")) or kind or "", kind, overrules=True)
        return
    content = _queued(line) or obj(line.get("message")).get("content")
    for event in entry.parsed({"role": "user", "content": content}, "anthropic"):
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
                entry.lose_part(f"an attachment ({media.kind}) outside a user turn")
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
