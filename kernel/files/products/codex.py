"""Codex CLI's sessions: the Responses API's items, among events for the screen."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from ... import events as e
from ...folds.spending import THREAD
from ...formats.payloads import Json, kind_of, lacks, obj, objs, string, tokens, without
from ..findings import Findings
from ..spool import Spool
from ..transcripts import Entry, Item, Transcript
from .parts import parsed, recognised

_FORMAT = "codex"

_LINES = ("session_meta", "turn_context", "response_item", "event_msg", "compacted")
# What Codex itself says in the user's role.
_CONTEXT = re.compile(r"\s*(?:<[a-zA-Z_ ]+>|# AGENTS\.md)")
_EXIT = re.compile(r"^(?:Process exited with code|Exit code:) (-?\d+)", re.MULTILINE)
_FAILED = (
    "apply_patch verification failed",
    "Script failed",
    "exec command rejected",
    "patch rejected",
)


def recognises(line: Json) -> bool:
    return kind_of(line) in _LINES and isinstance(line.get("payload"), dict)


def read(entries: Iterable[Entry], fields: Json, findings: Findings) -> Iterator[Transcript]:
    session = _Session(findings)
    for entry in recognised(entries, kind_of, "a line of Codex: it has no type", findings):
        session.add(entry.timed(entry.value.get("timestamp"), findings))
    yield Transcript(session.id, _FORMAT, session.items(), grows=True)


class _Session:
    """A response is held until the next begins, since its tokens may come before or after it."""

    def __init__(self, findings: Findings) -> None:
        self.id: str | None = None
        self._findings = findings
        self._done = Spool[Item]()
        # Where each live turn begins in `_done`, and the stretches that were rolled back.
        self._turns: list[int] = []
        self._abandoned: list[range] = []
        self._model: str | None = None
        self._total: object = None
        # A fork's copy of a turn names the same turn, or descends from the same thread.
        self._thread: str | None = None
        # The latest tokens from the running total, from a compaction, and of any response.
        self._counted: e.Usage | None = None
        self._compaction: e.Usage | None = None
        self._record: Json = {}
        self._response: list[Entry] = []
        self._results: list[Item] = []
        self._usage: e.Usage | None = None
        # Tokens that came before their response, as a `Late` in case that never comes.
        self._early: Item | None = None
        # A message in the user's role waits for the event which says that a person typed it.
        self._said: Item | None = None
        self._has_events = self._announced = False

    def add(self, entry: Entry) -> None:
        payload = obj(entry.value.get("payload"))
        if kind_of(entry.value) == "session_meta":
            self._thread = string(payload.get("forked_from_id") or payload.get("id"))
        match kind_of(entry.value):
            case "session_meta" if self.id is None:
                self.id = string(payload.get("id"))
                given = obj(payload.get("base_instructions")).get("text")
                if prompt := string(given or payload.get("instructions")):
                    self._keep(entry.item(e.Instructions(prompt)))
            case "turn_context":
                self._model = string(payload.get("model")) or self._model
                self._thread = string(payload.get("turn_id")) or self._thread
            case "token_usage_record":
                self._record = payload
            case "response_item":
                self._item(entry, without(payload, "internal_chat_message_metadata_passthrough"))
            case "compacted":
                self._close()
                # The server's own summary is encrypted, so nothing can stand in for the history.
                text = string(payload.get("message"))
                made = e.Summary(text, 0, by=_FORMAT) if text else e.Custom("compaction", payload)
                self._keep(entry.item(made))
                self._count_compaction(entry, payload.get("compaction_response_id"))
            case "event_msg":
                self._event(entry, payload)
            case kind if payload.keys() & {"role", "call_id"}:
                entry.lose(self._findings, f"the line has the unknown type {kind!r:.40}")

    def items(self) -> Iterator[Item]:
        self._announced = True
        self._close()
        for at, item in enumerate(self._done):
            yield item._replace(live=not any(at in taken for taken in self._abandoned))

    def _item(self, entry: Entry, item: Json) -> None:
        if item.get("role") in ("user", "developer", "system"):
            self._close()
            for event in parsed(entry, item, "openai-responses", self._findings):
                if isinstance(event, e.UserTurn):
                    self._said = entry.item(event)
                else:
                    self._keep(entry.item(event))
        elif kind_of(item).endswith("_output"):
            self._settle()
            events = parsed(entry, item, "openai-responses", self._findings)
            self._results += [entry.item(_judged(event)) for event in events]
        elif kind_of(item) != "ghost_snapshot":
            self._settle()
            if self._results or (self._response and self._early):
                self._end_response()
            if self._early and not self._response:
                late: Any = self._early.event
                self._usage, self._early = late.reply.usage, None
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
            self._keep(entry.item(e.Custom("interrupted", {"reason": event.get("reason")})))
        elif kind == "error":
            self._close()
            self._keep(entry.item(e.Failure(str(event.get("message")), overrules=True)))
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
            self._early = entry.item(e.Late(0, self._metered(e.Reply(""), usage)))

    def _count_compaction(self, entry: Entry, response: object) -> None:
        """The running total may leave out the request that made a compaction."""
        usage = _usage(self._record.get("usage"))
        if response and response == self._record.get("response_id") and usage != self._counted:
            self._compaction = usage
            self._keep(entry.item(e.Late(0, self._metered(e.Reply(""), usage))))

    def _metered(self, reply: e.Reply, usage: e.Usage | None) -> e.Reply:
        wire = reply.wire or e.Wire(_FORMAT, {})
        marked = e.Wire(wire.format, {**wire.data, THREAD: self._thread})
        return replace(reply, model=self._model, usage=usage, wire=marked)

    def _settle(self, typed: str | None = None) -> None:
        """Decide whether the waiting message is a turn. `typed` is what an event says it was."""
        if (said := self._said) is None:
            return
        turn = said.event
        assert isinstance(turn, e.UserTurn)
        if _CONTEXT.match(turn.text):
            is_turn = typed is not None and (typed in turn.text if typed else bool(turn.media))
        else:
            is_turn = self._announced or not self._has_events
        if is_turn:
            self._turns.append(len(self._done))
            self._announced = False
        elif turn.media:
            self._findings.lose_part(said.line, "an attachment outside a user turn")
        self._keep(said if is_turn else said._replace(event=e.Instructions(turn.text, inline=True)))
        self._said = None

    def _end_response(self) -> None:
        if self._response:
            first, items = self._response[0], [entry.value for entry in self._response]
            events = parsed(first, items, "openai-responses", self._findings)
            stop = "tool_calls" if events[1:] else "end"
            for event in events:
                if isinstance(event, e.Reply):
                    event = replace(self._metered(event, self._usage), stop=stop)
                self._keep(first.item(event))
        self._keep(*self._results)
        self._response, self._results, self._usage = [], [], None

    def _close(self) -> None:
        self._settle()
        self._end_response()
        if self._early:
            self._keep(self._early)
            self._early = None

    def _keep(self, *items: Item) -> None:
        for item in items:
            self._done.add(item, item.size)


def _usage(counts: object) -> e.Usage:
    return e.Usage(
        input=tokens(counts, "input_tokens"),
        output=tokens(counts, "output_tokens"),
        cached=tokens(counts, "cached_input_tokens"),
        reasoning=tokens(counts, "reasoning_output_tokens"),
        cache_write=tokens(counts, "cache_write_input_tokens"),
        partial=lacks(counts, "input_tokens", "output_tokens"),
    )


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
    if code or text.startswith(_FAILED):
        return replace(result, output=None, error=text, wire=None)
    return replace(result, flagged_ok=code == 0)
