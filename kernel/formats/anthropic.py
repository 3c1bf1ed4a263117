"""The Anthropic Messages API, the format named `anthropic`: reading and writing it."""

from itertools import groupby
from typing import Any, TypeAlias

from msgspec import field
from msgspec.structs import replace

from ..events import Event, Media, Usage, UserTurn
from .media import is_image, is_pdf, mime_of, padded
from .payloads import (
    Json,
    as_blocks,
    as_text,
    cut_short,
    kind_of,
    lacks,
    obj,
    objs,
    string,
    tier,
    tokens,
    units,
    unreadable,
    without,
    without_nulls,
)
from .turns import SAFE_WORD, Answer, Call, ModelTurn, Said, Sent, Spoken, Writer
from .wire import SLOT, THINKING, Draft, Hole, fill, holed, identifier, splice

Sourced: TypeAlias = list[tuple[Sent, Json]]

NAME = "anthropic"

# The stop of a reply that did not fit its schema, and must not be sent back.
_DISCARDED = "schema_enforcement_failed"
STOPS = {
    "end_turn": "end",
    "stop_sequence": "end",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "paused",
}
# These say more than the stop that stands for them.
_FINER_STOPS = ("stop_sequence", "model_context_window_exceeded")
_CUT_OFF = ("length", "interrupted", "refusal", "error")
# The blocks that are void if their model then gave way to a fallback.
_DECLINED = (*THINKING, "connector_text", "tool_use")
# Requests that the server made by itself, and that its totals leave out.
_INNER = ("compaction", "advisor_message")
_SDK_ONLY = ("parsed_output", "__json_buf")
_MAX_CACHE_MARKS = 4
# A list of Claude's messages may hold plain ones that OpenAI's SDK wrote, with keys of its own.
_CHAT_KEYS = ("name", "tool_calls", "tool_call_id")
_CHAT_REPLY_KEYS = ("refusal", "annotations", "audio", "function_call", "reasoning_content")


def read_request(request: Json) -> tuple[list[Event], Any]:
    """The events that a request holds outside its list of messages, and that list."""
    draft, events = Draft(NAME), list[Event]()
    if (prompt := request.get("system")) is not None:
        events.append(draft.instructions(draft.content(prompt, _block), inline=False))
    return events, request.get("messages")


def read_response(response: Json) -> list[Event]:
    reason = string(response.get("stop_reason")) or "interrupted"
    stop, content = STOPS.get(reason, reason), response.get("content") or []
    if isinstance(content, list):
        content = [without_nulls(b) if kind_of(b) in ("text", "tool_use") else b for b in content]
    draft = Draft(NAME)
    content, declined = _without_declined(content, [])
    form = {"role": "assistant", "content": _assistant(draft, content, stop)}
    unsent = declined + objs(response.get("incomplete_content"))
    rest = {key: response.get(key) for key in ("stop_sequence", "container")}
    rest["stop_reason"] = reason if reason in _FINER_STOPS else None
    marks = {"aside": response.get("stop_details"), "unsent": unsent, "rest": without_nulls(rest)}
    usage = read_usage(obj(response.get("usage")), string(response.get("model")))
    return draft.response(form, response, marks, usage=usage, stop=stop)


def _without_declined(content: Any, answered: list[Any]) -> tuple[Any, list[Json]]:
    """The content, less the calls and thinking of a model that gave way to a fallback; and those.

    A call that has a result stays: it did run.
    """
    blocks = objs(content)
    last = max((at for at, b in enumerate(blocks) if kind_of(b) == "fallback"), default=0)
    answered = [*answered, *(b["tool_use_id"] for b in blocks if "tool_use_id" in b)]
    declined = [
        block
        for block in blocks[:last]
        if (kind_of(block) in _DECLINED or kind_of(block).endswith("_tool_use"))
        and block.get("id") not in answered
    ]
    kept = [b for b in content if not any(b is d for d in declined)] if declined else content
    return kept, declined


def read_usage(usage: Json, model: str | None) -> Usage | None:
    if not usage:
        return None
    steps = [step for step in objs(usage.get("iterations")) if kind_of(step) in _INNER]
    inner = tuple((string(step.get("model")) or model, _sum([step])) for step in steps)
    return replace(
        _sum([usage, *steps]),
        inner=inner,
        tier=tier(usage.get("service_tier"), usage.get("speed")),
        units=units(web_searches=tokens(usage, "server_tool_use", "web_search_requests")),
        partial=lacks(usage, "input_tokens", "output_tokens"),
    )


def _sum(usages: list[Json]) -> Usage:
    def count(*path: str) -> int:
        return sum(tokens(usage, *path) for usage in usages)

    read, written = count("cache_read_input_tokens"), count("cache_creation_input_tokens")
    return Usage(
        input=count("input_tokens") + read + written,
        output=count("output_tokens"),
        cached=read,
        reasoning=count("output_tokens_details", "thinking_tokens"),
        cache_write=written,
        cache_write_1h=count("cache_creation", "ephemeral_1h_input_tokens"),
    )


def read_messages(messages: list[Json]) -> list[Event]:
    events: list[Event] = []
    for at, message in enumerate(messages, 1):
        draft, role, content = Draft(NAME), message.get("role"), message.get("content")
        if role not in ("user", "assistant", "system"):
            raise unreadable(NAME, f"a message has the role {role!r:.40}")
        if message.get("tool_calls"):
            raise unreadable(NAME, 'a message has "tool_calls"')
        if role == "assistant":
            after = [block for m in messages[at : at + 1] for block in objs(m.get("content"))]
            answered = [block["tool_use_id"] for block in after if "tool_use_id" in block]
            content, declined = _without_declined(content, answered)
            form = {**message, "content": _assistant(draft, content)}
            events += draft.reply(form, {"unsent": declined})
        elif role == "user" and isinstance(content, list):
            envelope = without(message, "role", "content")
            events += draft.results_and_user(message, "content", envelope, _result, _block)
        else:
            form = {**message, "content": draft.content(content, _block)}
            events.append(draft.user(form) if role == "user" else draft.instructions(form))
    return events


def _result(block: Any, marks: Json) -> Event | None:
    if kind_of(block) != "tool_result":
        return None
    draft, form, content = Draft(NAME), holed(block, id="tool_use_id"), block.get("content")
    id, flag = identifier(block.get("tool_use_id")), block.get("is_error")
    if isinstance(content, str) or (isinstance(content, list) and all(map(kind_of, content))):
        form["content"] = draft.content(content, _block)
    elif content is not None and flag:
        form["content"] = draft.text(as_text(content))
    elif content is not None:
        return draft.result({**form, "content": Hole("output")}, marks, output=content, id=id)
    return draft.result(form, marks, id=id, failed=bool(flag), flagged_ok=flag is False)


def _assistant(draft: Draft, content: Any, stop: str | None = None) -> Any:
    if not isinstance(content, list):
        return draft.content(content, _block)
    blocks, before = [], ""
    for at, block in enumerate(content, 1):
        if (kind := kind_of(block)) == "tool_use":
            unfit = stop == _DISCARDED or (stop in _CUT_OFF and at == len(content))
            blocks.append(_call(draft, without(block, *_SDK_ONLY), unfit))
        else:
            # Citations split one sentence over neighbouring blocks.
            blocks.append(_block(draft, block, "" if before == "text" else "\n\n"))
        before = kind
    return blocks


def _call(draft: Draft, block: Json, unfit: bool) -> Hole:
    """An `unfit` call was cut off or discarded, so its arguments are stored as broken text."""
    form, given = holed(block, id="id", name="name"), block.get("input", {})
    arguments = given if isinstance(given, dict) else as_text(given)
    if unfit:
        arguments = cut_short(arguments)
    else:
        form["input"] = Hole("arguments")
    return draft.call(form, block.get("name"), arguments, block.get("id"))


def _block(draft: Draft, block: Any, gap: str = "\n") -> Any:
    if not isinstance(block, dict):
        return draft.other(block, gap)
    kind, block = kind_of(block), without(block, *_SDK_ONLY)
    if kind == "text" and isinstance(block.get("text"), str):
        return {**block, "text": draft.text(block["text"], gap)}
    if kind in ("image", "document") and obj(block.get("source")):
        return {**block, "source": _source(draft, block)}
    if kind not in THINKING:
        return draft.other(block, gap)
    draft.private("reasoning")
    if kind == "thinking" and "thinking" in block:
        return {**block, "thinking": draft.reasoning(block["thinking"])}
    return block


def _source(draft: Draft, block: Json) -> Any:
    kind, source, title = block["type"], block["source"], block.get("title")
    match source:
        case {"type": "base64", "data": data}:
            return {**source, "data": draft.data(kind, data, source.get("media_type"), title)}
        case {"type": "url", "url": url}:
            return {**source, "url": draft.url(kind, url, name=title)}
        case {"type": "text", "data": text}:
            return {**source, "data": draft.text(text)}
        case {"type": "content", "content": str() | list() as content}:
            return {**source, "content": draft.content(content, _block)}
    draft.attach(Media(kind, name=string(title)))
    return source


class RequestWriter(Writer):
    format, valid_id = NAME, SAFE_WORD
    # What each of the messages was made from.
    sources: list[Sent] = field(default_factory=list)

    def borrows(self, form: Any) -> bool:
        match form:
            case {"role": "user" | "assistant", "content": list(parts)} if len(form) == 2:
                return all(obj(part).keys() == {"type", "text"} for part in parts)
        return False

    def finish(self) -> Json:
        rest, sent = self._system_prompt(), list(zip(self.sources, self.messages, strict=True))
        if self.repair:
            self._pair_server_calls(sent)
            sent = self._with_valid_endings(sent)
            self._place_system_messages(sent)
        self.messages = [m for source, m in sent if m["content"] or self.marks(source)]
        if self.repair:
            self._limit_cache_marks(objs(rest.get("system")))
        return rest

    def system(self, said: Said) -> None:
        if isinstance(own := self.own(said), dict):
            self._send(said, self._valid_message(said, own, "system"))
        elif said.event.text.strip():
            # Only the newest models take a system message in the middle.
            self._send(said, self.system_as_user(said.seq, said.event.text))

    def user(self, said: Said, turn: UserTurn) -> None:
        if (own := self.own(said)) is None:
            message = self.from_user(self.content(said.seq, turn.text, turn.media))
        else:
            message = self._valid_message(said, own, "user")
        content = message["content"]
        if isinstance(content, list) and SLOT in content:
            # It came in one message with the results before it.
            results = []
            if self.sources and isinstance(self.sources[-1], Answer):
                _, results = self.sources.pop(), self.messages.pop()["content"]
            others = [block for block in content if block is not SLOT]
            message["content"] = results + others if self.repair else splice(content, results)
        if self.repair and not message["content"]:
            message["content"] = self.placeholder(said.seq)
        self._send(said, message)

    def model_turn(self, turn: ModelTurn) -> None:
        for spoken in turn.spoken:
            self._send(spoken, self._assistant(spoken))
        for at, answer in enumerate(turn.answers):
            marks = self.marks(answer)
            if at == 0 or (marks and not marks.get("joins")):
                message = self.from_user([]) | fill(marks.get("message", {}), None)
                self._send(answer, self._valid_message(answer, message, "user"))
            self.messages[-1]["content"].append(self._result(answer))

    def content(self, seq: int, text: str, media: tuple[Media, ...]) -> Any:
        return super().content(seq, text if text.strip() or not self.repair else "", media)

    def media_part(self, media: Media) -> Json | None:
        if not is_image(media) and not is_pdf(media):
            return None
        source: Json = {"type": "url", "url": media.url}
        if media.data:
            source = {"type": "base64", "media_type": mime_of(media), "data": padded(media)}
        return {"type": "image" if is_image(media) else "document", "source": source}

    def _send(self, source: Sent, message: Json) -> None:
        self.sources.append(source)
        self.messages.append(message)

    def _system_prompt(self) -> Json:
        match self.prompt:
            case [said] if isinstance(self.marks(said).get("form"), str | list):
                valid = self._valid_content(said, own := self.own(said), "system")
                return {"system": valid} if valid or valid == own else {}
        text = "\n\n".join(said.event.text for said in self.prompt if said.event.text.strip())
        return {"system": text} if text else {}

    def _valid_message(self, source: Sent, own: Json, role: str) -> Json:
        if not self.repair:
            return own
        message = without(own, *_CHAT_KEYS, *(() if self.version_1 else _CHAT_REPLY_KEYS))
        return {**message, "content": self._valid_content(source, own["content"], role)}

    def _valid_content(self, source: Sent, content: Any, role: str) -> Any:
        if not self.repair:
            return content
        if isinstance(content, str):
            return content if content.strip() else ""
        blocks = []
        for block in content:
            block = self.text_part(block) if isinstance(block, str) else block
            if block is SLOT or _is_valid(block, role):
                blocks.append(block)
            else:
                self.note("left_out", source.seq, f"an empty or invalid {kind_of(block)} block")
        return blocks

    def _assistant(self, spoken: Spoken) -> Json:
        seq, own = spoken.seq, self.own(spoken)
        if own is None:
            text = self.content(seq, self.reply_text(spoken), ())
            message = {"role": "assistant", "content": text}
        else:
            message = self._valid_message(spoken, own, "assistant")
        content = message["content"]
        if self.repair and spoken.event.stop == _DISCARDED:
            self.note("left_out", seq, "a reply that did not fit its schema")
            content = []
        if self.repair and own and (spoken.stale or self.marks(spoken).get("altered")):
            # A signature binds a thinking block to its own text and to all that came before it.
            blocks = as_blocks(content)
            if len(kept := [b for b in blocks if kind_of(b) not in THINKING]) < len(blocks):
                self.note("left_out", seq, "thinking whose signature no longer holds")
                content = kept
        if spoken.calls or isinstance(content, list):
            content = splice(as_blocks(content), [self._call(call) for call in spoken.calls])
        return {**message, "content": content}

    def _call(self, call: Call) -> Json:
        own: Json | None = self.own(call)
        if own and not self.repair:
            return own
        block = {"type": "tool_use", **(own or {}), "id": call.id, "name": call.name}
        if not isinstance(block.get("input"), dict):
            block["input"] = self.arguments_object(call)
        return block

    def _result(self, answer: Answer) -> Json:
        def valid(own: Json) -> bool:
            content = own.get("content", "")
            if own.get("tool_use_id") != answer.id or not isinstance(content, str | list):
                return False
            blocks = content if isinstance(content, list) else []
            if own.get("is_error") and (not content or any(kind_of(b) != "text" for b in blocks)):
                return False
            return all(_is_valid(block, "user") for block in blocks)

        if own := self.own(answer, valid):
            return obj(own)
        seq, result = answer.seq, answer.event
        block: Json = {"type": "tool_result", "tool_use_id": answer.id}
        if result.error is None:
            return {**block, "content": self.content(seq, result.text, result.media)}
        text = result.error if result.error.strip() else "The tool failed."
        mentions = [self.instead_of(seq, media) for media in result.media]
        return {**block, "content": "\n".join([text, *mentions]), "is_error": True}

    def _pair_server_calls(self, sent: Sourced) -> None:
        """Leave out a server tool's call or result that lacks the other, unless it may yet come."""
        running: dict[Any, tuple[int, list[Json], Json]] = {}
        for source, message in sent:
            blocks = message["content"]
            if message["role"] != "assistant":
                if running and any(kind_of(b) != "tool_result" for b in as_blocks(blocks)):
                    for seq, home, block in running.values():
                        self.note("left_out", seq, "a server tool call without its result")
                        home[:] = [other for other in home if other is not block]
                    running.clear()
                continue
            for block in objs(blocks):
                if not (kind := kind_of(block)).endswith(("_tool_use", "_tool_result")):
                    continue
                if kind.endswith("_tool_use") and block["id"] not in running:
                    running[block["id"]] = (source.seq, blocks, block)
                elif not running.pop(string(block.get("tool_use_id")), None):
                    self.note("left_out", source.seq, f"a {kind} block without its partner")
                    blocks[:] = [other for other in blocks if other is not block]

    def _with_valid_endings(self, sent: Sourced) -> Sourced:
        """No empty message, no turn that ends in thinking, no final whitespace."""
        kept: Sourced = []
        for source, message in reversed(sent):
            content, from_model = message["content"], message["role"] == "assistant"
            ends_turn = from_model and not (kept and kept[-1][1]["role"] == "assistant")
            while ends_turn and content and kind_of(content[-1]) == "thinking":
                self.note("left_out", source.seq, "thinking that led to nothing")
                content.pop()
            if from_model and content and not kept:
                holder, key = (message, "content") if string(content) else (content[-1], "text")
                if string(holder.get(key)) and holder[key][-1].isspace():
                    self.note("text", source.seq, "final whitespace was removed")
                    holder[key] = holder[key].rstrip()
            if content:
                kept.append((source, message))
        return kept[::-1]

    def _place_system_messages(self, sent: Sourced) -> None:
        """Claude takes one only after a user turn and not before one. Others become user text."""
        turns = [(role, list(turn)) for role, turn in groupby(sent, lambda pair: pair[1]["role"])]
        roles = [None, *(role for role, _ in turns), None]
        for before, (role, turn), after in zip(roles, turns, roles[2:], strict=False):
            if role == "system" and (before != "user" or after == "user"):
                for source, message in turn:
                    message.clear()
                    message |= self.system_as_user(source.seq, getattr(source.event, "text", ""))

    def _limit_cache_marks(self, prompt: list[Json]) -> None:
        """Keep the prompt's marks and the latest ones: those cache the most."""
        blocks = [block for message in self.messages for block in objs(message["content"])]
        blocks = blocks if self.version_1 else _with_nested(blocks)
        marked = [block for block in blocks + prompt if block.get("cache_control")]
        for block in marked[:-_MAX_CACHE_MARKS]:
            self.note("left_out", 0, f"a cache_control mark over the limit of {_MAX_CACHE_MARKS}")
            del block["cache_control"]


def _with_nested(blocks: list[Json]) -> list[Json]:
    """Each block, after those inside it: a result's content, say, or a document's."""
    found = []
    for block in blocks:
        inner = block.get("content") or obj(block.get("source")).get("content")
        found += [*_with_nested(objs(inner)), block] if isinstance(inner, list) else [block]
    return found


def _is_valid(block: Any, role: str) -> bool:
    kind = kind_of(block)
    if kind == "text":
        return bool((string(block.get("text")) or "").strip())
    if kind in ("image", "document"):
        return role != "assistant"
    if kind == "thinking":
        signed = block.get("signature") and isinstance(block.get("thinking"), str)
        return role == "assistant" and bool(signed)
    if kind == "redacted_thinking":
        return role == "assistant" and bool(block.get("data"))
    if kind.endswith("_tool_use"):
        named = all(string(block.get(key)) for key in ("id", "name"))
        return role == "assistant" and named and isinstance(block.get("input"), dict)
    if kind.endswith("_tool_result"):
        return role == "assistant"
    return kind not in ("", "tool_use", "tool_result")
