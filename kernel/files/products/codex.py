"""Codex CLI's sessions: the Responses API's items, among events for the screen."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ... import events as e
from ...folds.spending import THREAD
from ...formats.payloads import Json, kind_of, lacks, obj, objs, string, tokens, without
from ..transcripts import Caller, Entry, Item, Spool, Transcript, only
from .claude_code import run_tags

_FORMAT = "codex"
_LINES = ("session_meta", "turn_context", "response_item", "event_msg", "compacted")
_FILE = re.compile(r"rollout-[\d-]{10}T[\d-]{8}-([^_.]+)(?:_[^.]+)?\.jsonl(?:\.zst)?")
# What Codex itself says in the user's role.
_CONTEXT = re.compile(r"\s*(?:<[a-zA-Z_ ]+>|# AGENTS\.md)")
_EXIT = re.compile(r"^(?:Process exited with code|Exit code:) (-?\d+)", re.MULTILINE)
_FAILED = re.compile("(apply_patch verification|Script) failed|(exec command|patch) rejected")


def recognises(line: Json) -> bool:
    is_enveloped = kind_of(line) in _LINES and isinstance(line.get("payload"), dict)
    return is_enveloped or line.get("record_type") == "state" or _is_early_header(line)


def thread_of(path: Path) -> str | None:
    """The thread that a file is part of. Each revert goes on in a new file."""
    named = _FILE.fullmatch(path.name)
    return named[1] if named else None


def read(entries: Iterable[Entry]) -> Iterator[Transcript]:
    session = _Session()
    for entry in only(map(_enveloped, entries), kind_of, "a line of Codex: it has no type"):
        session.add(entry.timed(entry.value.get("timestamp")))
    yield session.transcript()


def _is_early_header(line: Json) -> bool:
    return line.keys() - {"git"} == {"id", "timestamp", "instructions"}


def _enveloped(entry: Entry) -> Entry:
    """Early files have a header and bare items, with no envelope around them."""
    line = entry.value
    if "payload" in line:
        return entry
    if "record_type" in line:
        return entry._replace(value={"type": "state"})
    kind = "session_meta" if _is_early_header(line) else kind_of(line) and "response_item"
    return entry._replace(value={"type": kind, "timestamp": line.get("timestamp"), "payload": line})


class _Session:
    """Turns lines into items. Some are held back, since a later line says more about them."""

    def __init__(self) -> None:
        self._id: str | None = None
        self._caller: Caller | None = None
        self._spawned: dict[str, str] = {}
        self._folder: object = None
        self._branch: object = None
        self._model: str | None = None
        # The turn or thread by which the reports know a fork's copy of a reply, to count it once.
        self._thread: str | None = None

        self._done = Spool[Item]()
        # Where each live turn begins in `_done`, and the stretches that were rolled back.
        self._turns: list[int] = []
        self._abandoned: list[range] = []
        # The ordinal, line and running total before each line, for a revert to go back to.
        self._places: list[tuple[int, int, object]] = []
        self._failure: e.Failure | None = None

        # A message in the user's role waits for the event which announces that a person typed it.
        self._said: tuple[Entry, e.UserTurn] | None = None
        self._has_events = self._announced = False
        # Whether the next message from another agent is a task, if a line has said so.
        self._is_task: bool | None = None

        # A response waits with its results until the next begins, since its tokens may follow it.
        self._response: list[Entry] = []
        self._results: list[Item] = []
        self._usage: e.Usage | None = None
        # Tokens that came before their response, and the item that keeps them if it never comes.
        self._early: tuple[e.Usage, Item] | None = None
        # The running total, its latest step, the tokens of a compaction, and the latest record.
        self._total: object = None
        self._counted: e.Usage | None = None
        self._compaction: e.Usage | None = None
        self._record: Json = {}

    def add(self, entry: Entry) -> None:
        kind, payload = kind_of(entry.value), obj(entry.value.get("payload"))
        if kind == "session_meta":
            self._thread = string(payload.get("forked_from_id") or payload.get("id"))
        if type(ordinal := entry.value.get("ordinal")) is int:
            if kind == "session_meta" and payload.get("id") == self._id:
                self._revert(ordinal)
            self._places.append((ordinal, entry.line or 0, self._total))
        match kind:
            case "session_meta" if self._id is None:
                self._begin(entry, payload)
            case "turn_context":
                self._model = string(payload.get("model")) or self._model
                self._folder = self._folder or payload.get("cwd")
                self._thread = string(payload.get("turn_id")) or self._thread
            case "token_usage_record":
                self._record = payload
            case "inter_agent_communication_metadata":
                self._is_task = bool(payload.get("trigger_turn"))
            case "response_item" if kind_of(payload) == "agent_message":
                self._from_an_agent(entry, payload)
            case "response_item":
                self._item(entry, without(payload, "internal_chat_message_metadata_passthrough"))
            case "compacted":
                self._close()
                # The server's own summary is encrypted, so nothing can stand in for the history.
                text = string(payload.get("message"))
                made = e.Summary(text, 0, by=_FORMAT) if text else e.Custom("compaction", payload)
                self._keep(entry, made)
                self._count_compaction(entry, payload.get("compaction_response_id"))
            case "event_msg":
                self._event(entry, payload)
            case _ if payload.keys() & {"role", "call_id"}:
                entry.lose(f"the line has the unknown type {kind!r:.40}")

    def transcript(self) -> Transcript:
        self._announced = True
        self._close()
        items = (
            item._replace(live=not any(at in stretch for stretch in self._abandoned))
            for at, item in enumerate(self._done)
        )
        found = Transcript(self._id, _FORMAT, items, grows=True)
        return found._replace(caller=self._caller, spawned=self._spawned)

    def _begin(self, entry: Entry, about: Json) -> None:
        self._id = string(about.get("id"))
        spawn = obj(obj(obj(about.get("source")).get("subagent")).get("thread_spawn"))
        parent = string(about.get("parent_thread_id") or spawn.get("parent_thread_id"))
        self._caller = Caller(parent, local=False) if parent and parent != self._id else None
        self._folder, self._branch = about.get("cwd"), obj(about.get("git")).get("branch")
        given = obj(about.get("base_instructions")).get("text")
        if prompt := string(given or about.get("instructions")):
            self._keep(entry, e.Instructions(prompt))

    def _revert(self, ordinal: int) -> None:
        """The thread's next file begins at `ordinal`, and abandons all that lay there or later."""
        line = None
        while self._places and self._places[-1][0] >= ordinal:
            _, line, self._total = self._places.pop()
        if line is None:
            return
        self._close()
        # The system prompt is the header's, and outlasts a revert of every turn.
        kept = sum((item.line or 0) < max(line, 2) for item in self._done)
        self._abandoned.append(range(kept, len(self._done)))
        self._turns = [turn for turn in self._turns if turn < kept]

    def _from_an_agent(self, entry: Entry, message: Json) -> None:
        self._close()
        parts = objs(message.get("content")) or [{"text": message.get("content")}]
        text = "\n".join(string(part.get("text")) or "[encrypted]" for part in parts)
        if self._is_task is None:
            self._is_task = not self._turns or text.startswith("Message Type: NEW_TASK")
        self._keep_said(entry, e.UserTurn(text), self._is_task)
        self._is_task = None

    def _keep_said(self, entry: Entry, said: e.UserTurn, is_turn: bool) -> None:
        if is_turn:
            self._turns.append(len(self._done))
            self._announced, self._failure = False, None
            self._keep(entry, replace(said, tags=run_tags(self._folder, self._branch)))
        else:
            if said.media:
                entry.lose_part("an attachment outside a user turn")
            self._keep(entry, e.Instructions(said.text, inline=True))

    def _fail(self, entry: Entry, error: Json) -> None:
        self._close()
        info = error.get("codex_error_info")
        kind = string(info) or next(iter(obj(info)), None)
        failure = e.Failure(str(error.get("message")), kind, overrules=True)
        # Where `error` events are kept, the turn's end repeats the last of them.
        if not self._failure or self._failure.error != failure.error:
            self._keep(entry, failure)
        self._failure = failure

    def _item(self, entry: Entry, item: Json) -> None:
        if item.get("role") in ("user", "developer", "system"):
            self._close()
            for event in entry.parsed(item, "openai-responses"):
                if isinstance(event, e.UserTurn):
                    self._said = entry, event
                else:
                    self._keep(entry, event)
        elif kind_of(item).endswith("_output"):
            self._settle()
            events = entry.parsed(item, "openai-responses")
            self._results += [entry.item(_judged(event)) for event in events]
        elif kind_of(item) != "ghost_snapshot":
            self._settle()
            if self._results or (self._response and self._early):
                self._end_response()
            if self._early and not self._response:
                self._usage, self._early = self._early[0], None
            self._response.append(entry._replace(value=item))
            self._announced = False

    def _event(self, entry: Entry, event: Json) -> None:
        kind, self._has_events = kind_of(event), True
        if kind == "user_message" or kind_of(event.get("item")) == "UserMessage":
            parts = objs(obj(event.get("item")).get("content"))
            typed = next(filter(None, [event.get("message"), *(p.get("text") for p in parts)]), "")
            self._announced = True
            self._settle(str(typed))
        elif kind == "token_count":
            self._count(entry, obj(event.get("info")))
        elif kind == "turn_aborted":
            self._close()
            self._keep(entry, e.Custom("interrupted", {"reason": event.get("reason")}))
        elif kind == "error":
            self._fail(entry, event)
        elif kind in ("task_complete", "turn_complete") and (error := event.get("error")):
            self._fail(entry, obj(error) or {"message": error})
        elif spawn := _spawn_in(event):
            self._spawned.setdefault(*spawn)
        elif kind == "thread_rolled_back" and (count := tokens(event, "num_turns")) and self._turns:
            self._close()
            self._abandoned.append(range(self._turns[-count:][0], len(self._done)))
            del self._turns[-count:]

    def _count(self, entry: Entry, info: Json) -> None:
        # The same count is often written again.
        if info.get("total_token_usage") in (None, self._total):
            return
        self._total, usage = info["total_token_usage"], _usage(info.get("last_token_usage"))
        if usage == self._compaction:
            return
        self._counted = usage
        if self._response and self._usage is None:
            self._usage = usage
        elif usage.input or usage.output:
            if self._early:
                self._close()
            self._early = usage, entry.item(e.Late(0, self._metered(e.Reply(""), usage)))

    def _count_compaction(self, entry: Entry, response: object) -> None:
        """The running total may leave out the request that made a compaction."""
        usage = _usage(self._record.get("usage"))
        if response and response == self._record.get("response_id") and usage != self._counted:
            self._compaction = usage
            self._keep(entry, e.Late(0, self._metered(e.Reply(""), usage)))

    def _metered(self, reply: e.Reply, usage: e.Usage | None) -> e.Reply:
        wire = reply.wire or e.Wire(_FORMAT, {})
        marked = e.Wire(wire.format, {**wire.data, THREAD: self._thread})
        return replace(reply, model=self._model, usage=usage, wire=marked)

    def _settle(self, typed: str | None = None) -> None:
        """Decide whether the waiting message is a turn. `typed` is what an event says it was."""
        if self._said is None:
            return
        (entry, said), self._said = self._said, None
        if _CONTEXT.match(said.text):
            is_turn = typed is not None and (typed in said.text if typed else bool(said.media))
        else:
            is_turn = self._announced or not self._has_events
        self._keep_said(entry, said, is_turn)

    def _end_response(self) -> None:
        if self._response:
            first, items = self._response[0], [entry.value for entry in self._response]
            events = first.parsed(items, "openai-responses")
            stop = "tool_calls" if events[1:] else "end"
            for event in events:
                if isinstance(event, e.Reply):
                    event = replace(self._metered(event, self._usage), stop=stop)
                self._keep(first, event)
        for result in self._results:
            self._done.add(result)
        self._response, self._results, self._usage = [], [], None

    def _close(self) -> None:
        """Keep all that is held back."""
        self._settle()
        self._end_response()
        if self._early:
            self._done.add(self._early[1])
            self._early = None

    def _keep(self, entry: Entry, event: e.Event) -> None:
        self._done.add(entry.item(event))


def _usage(counts: object) -> e.Usage:
    return e.Usage(
        input=tokens(counts, "input_tokens"),
        output=tokens(counts, "output_tokens"),
        cached=tokens(counts, "cached_input_tokens"),
        reasoning=tokens(counts, "reasoning_output_tokens"),
        cache_write=tokens(counts, "cache_write_input_tokens"),
        partial=lacks(counts, "input_tokens", "output_tokens"),
    )


def _spawn_in(event: Json) -> tuple[str, str] | None:
    """The thread that an event says was begun, and the id of the call that began it."""
    match obj(event.get("item")) or event:
        case (
            {"type": "collab_agent_spawn_end", "new_thread_id": str(thread), "call_id": str(call)}
            | {"kind": "started", "agent_thread_id": str(thread), "event_id": str(call)}
            | {"kind": "started", "agent_thread_id": str(thread), "id": str(call)}
        ):
            return thread, call
    return None


def _judged(result: e.Event) -> e.Event:
    """Codex has no flag for an error: the output says it."""
    if not isinstance(result, e.ToolResult):
        return result
    text, code = result.text, None
    if text.startswith("{"):
        with suppress(ValueError, RecursionError):
            code = obj(json.loads(text).get("metadata")).get("exit_code")
    elif header := _EXIT.search(text[:1000].partition("Output:")[0]):
        code = int(header[1])
    if code or _FAILED.match(text):
        return replace(result, output=None, error=text, wire=None)
    return replace(result, flagged_ok=code == 0)
