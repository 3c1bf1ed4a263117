"""Reading the Anthropic Messages API: the format named `anthropic`.

Writing a request for the Anthropic Messages API.
"""

from itertools import groupby
from typing import Any, TypeAlias

from msgspec.structs import replace

from ..events import Event, Instructions, Media, Usage, UserTurn
from .media import is_image, is_pdf, mime_of, padded
from .payloads import (
    Json,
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
from .turns import Answer, Call, ModelTurn, Said, Spoken, Turn, Writer, hoisted
from .wire import SLOT, THINKING, Draft, Hole, fill, holed, identifier, splice

NAME = "anthropic"

DISCARDED = "schema_enforcement_failed"
_STOPS = {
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
_DECLINED = (*THINKING, "connector_text", "tool_use")
# Requests that the server made by itself, and that its totals leave out.
_INNER = ("compaction", "advisor_message")
_SDK_ONLY = ("parsed_output", "__json_buf")


def read_request(request: Json) -> tuple[list[Event], Any]:
    """The events that a request holds outside its list of messages, and that list."""
    if (prompt := request.get("system")) is None:
        return [], request.get("messages")
    draft = Draft(NAME)
    return [draft.instructions(_content(draft, prompt), inline=False)], request.get("messages")


def read_response(response: Json) -> list[Event]:
    reason = string(response.get("stop_reason")) or "interrupted"
    stop, content = _STOPS.get(reason, reason), response.get("content") or []
    if isinstance(content, list):
        content = [without_nulls(b) if kind_of(b) in ("text", "tool_use") else b for b in content]
    draft = Draft(NAME)
    content, declined = _without_declined(content, [])
    form = {"role": "assistant", "content": _assistant(draft, content, stop)}
    model = string(response.get("model"))
    unsent = declined + objs(response.get("incomplete_content"))
    rest = {key: response.get(key) for key in ("stop_sequence", "container")}
    rest["stop_reason"] = reason if reason in _FINER_STOPS else None
    marks = {"aside": response.get("stop_details"), "unsent": unsent, "rest": without_nulls(rest)}
    usage = read_usage(obj(response.get("usage")), model)
    id = string(response.get("id")) or None
    return [*draft.reply(form, marks, id=id, model=model, usage=usage, stop=stop)]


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
        elif role == "system":
            events.append(draft.instructions({**message, "content": _content(draft, content)}))
        else:
            events += _user(draft, message)
    return events


def _user(draft: Draft, message: Json) -> list[Event]:
    content = message.get("content")
    if not isinstance(content, list):
        return [draft.user({**message, "content": _content(draft, content)})]
    envelope = without(message, "role", "content")
    return draft.results_and_user(message, "content", envelope, _result, _block)


def _result(block: Any, marks: Json) -> Event | None:
    if kind_of(block) != "tool_result":
        return None
    draft, form, content = Draft(NAME), holed(block, id="tool_use_id"), block.get("content")
    id, flag = identifier(block.get("tool_use_id")), block.get("is_error")
    if isinstance(content, str) or (isinstance(content, list) and all(map(kind_of, content))):
        form["content"] = _content(draft, content)
    elif content is not None and flag:
        form["content"] = draft.text(as_text(content))
    elif content is not None:
        return draft.result({**form, "content": Hole("output")}, marks, output=content, id=id)
    return draft.result(form, marks, id=id, failed=bool(flag), flagged_ok=flag is False)


def _content(draft: Draft, content: Any) -> Any:
    if isinstance(content, list):
        return [_block(draft, block) for block in content]
    if not isinstance(content, str):
        raise unreadable(NAME, f'"content" is {type(content).__name__}, not text or a list')
    return draft.text(content)


def _assistant(draft: Draft, content: Any, stop: str | None = None) -> Any:
    if not isinstance(content, list):
        return _content(draft, content)
    blocks, before = [], ""
    for at, block in enumerate(content, 1):
        if (kind := kind_of(block)) == "tool_use":
            unfit = stop == DISCARDED or (stop in _CUT_OFF and at == len(content))
            blocks.append(_call(draft, without(block, *_SDK_ONLY), unfit))
        else:
            # Citations split one sentence over neighbouring blocks.
            blocks.append(_block(draft, block, "" if before == "text" else "\n\n"))
        before = kind
    return blocks


def _call(draft: Draft, block: Json, unfit: bool) -> Hole:
    form, given = holed(block, id="id", name="name"), block.get("input", {})
    arguments = given if isinstance(given, dict) else as_text(given)
    if unfit:
        arguments = cut_short(arguments)
    else:
        form["input"] = Hole("arguments")
    return draft.call(form, block.get("name"), arguments, block.get("id"))


def _block(draft: Draft, block: Any, gap: str = "\n") -> Any:
    if not isinstance(block, dict):
        return draft.text(block, gap) if isinstance(block, str) else draft.other(block)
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
            return {**source, "content": _content(draft, content)}
    draft.attach(Media(kind, name=string(title)))
    return source


Sent: TypeAlias = list[tuple[Said | Spoken | Answer, Json]]

_MAX_CACHE_MARKS = 4
# A list of Claude's messages may hold plain ones that OpenAI's SDK wrote, with keys of its own.
_CHAT_KEYS = ("name", "tool_calls", "tool_call_id")
_CHAT_REPLY_KEYS = ("refusal", "annotations", "audio", "function_call", "reasoning_content")


class AnthropicWriter(Writer):
    format = NAME

    def borrows(self, form: Any) -> bool:
        return (
            obj(form).keys() == {"role", "content"}
            and form["role"] in ("user", "assistant")
            and isinstance(form["content"], list)
            and all(obj(part).keys() == {"type", "text"} for part in form["content"])
        )

    def request(self, opening: Said | None, turns: list[Turn]) -> Json:
        leading, turns = hoisted(opening, turns)
        sent: Sent = []
        for turn in turns:
            if isinstance(turn, ModelTurn):
                sent += [(spoken, self._assistant(spoken)) for spoken in turn.spoken]
                self._results(sent, turn.answers)
            elif isinstance(turn.event, UserTurn):
                self._user(sent, turn, turn.event)
            elif message := self._system(turn):
                sent.append((turn, message))
        request = self._prompt(leading)
        if self.repair:
            self._pair_server_calls(sent)
            sent = self._with_valid_endings(sent)
            self._place_system_messages(sent)
        messages = [m for source, m in sent if m["content"] or self.marks(source.event)]
        if self.repair:
            if not messages and (leading or turns):
                messages.append({"role": "user", "content": self.placeholder(0)})
            self._limit_cache_marks(request.get("system"), messages)
        return {"messages": messages, **request}

    def _prompt(self, leading: list[Said]) -> Json:
        if len(leading) == 1 and isinstance(self.marks(leading[0].event).get("form"), str | list):
            own = self.own(leading[0].seq, leading[0].event)
            valid = self._valid_content(leading[0].seq, own, "system")
            return {"system": valid} if valid or valid == own else {}
        text = "\n\n".join(said.event.text for said in leading if said.event.text.strip())
        return {"system": text} if text else {}

    def _message(self, seq: int, own: Json, role: str) -> Json:
        if not self.repair:
            return own
        return {
            **without(own, *_CHAT_KEYS, *(() if self.first_release else _CHAT_REPLY_KEYS)),
            "content": self._valid_content(seq, own["content"], role),
        }

    def _valid_content(self, seq: int, content: Any, role: str) -> Any:
        if not self.repair:
            return content
        if isinstance(content, str):
            return content if content.strip() else ""
        blocks = []
        for block in content:
            block = {"type": "text", "text": block} if isinstance(block, str) else block
            if block is SLOT or _is_valid(block, role):
                blocks.append(block)
            else:
                self.note("left_out", seq, f"an empty or invalid {kind_of(block)} block")
        return blocks

    def _system(self, said: Said) -> Json | None:
        if isinstance(own := self.own(said.seq, said.event), dict):
            return self._message(said.seq, own, "system")
        # Only the newest models take a system message in the middle.
        text = said.event.text.strip() and self.as_user_text(said)
        return {"role": "user", "content": text} if text else None

    def _user(self, sent: Sent, said: Said, turn: UserTurn) -> None:
        if (own := self.own(said.seq, turn)) is None:
            message = {"role": "user", "content": self._blocks(said.seq, turn.text, turn.media)}
        else:
            message = self._message(said.seq, own, "user")
        content = message["content"]
        if isinstance(content, list) and SLOT in content:
            results = sent.pop()[1]["content"] if sent and isinstance(sent[-1][0], Answer) else []
            others = [block for block in content if block is not SLOT]
            message["content"] = results + others if self.repair else splice(content, results)
        if self.repair and not message["content"]:
            message["content"] = self.placeholder(said.seq)
        sent.append((said, message))

    def _blocks(self, seq: int, text: str, media: tuple[Media, ...]) -> Any:
        text = text if text.strip() or not self.repair else ""
        if not media:
            return text
        return _as_blocks(text) + [self._media(seq, attachment) for attachment in media]

    def _media(self, seq: int, media: Media) -> Json:
        if not is_image(media) and not is_pdf(media):
            return {"type": "text", "text": self.instead_of(seq, media)}
        source: Json = {"type": "url", "url": media.url}
        if media.data:
            source = {"type": "base64", "media_type": mime_of(media), "data": padded(media)}
        return {"type": "image" if is_image(media) else "document", "source": source}

    def _assistant(self, spoken: Spoken) -> Json:
        seq, reply = spoken.seq, spoken.event
        if (own := self.own(seq, reply)) is None:
            message = {
                "role": "assistant",
                "content": self._blocks(seq, self.reply_text(spoken), ()),
            }
        else:
            message = self._message(seq, own, "assistant")
        content = message["content"]
        if self.repair and reply.stop == DISCARDED:
            self.note("left_out", seq, "a reply that did not fit its schema")
            content = []
        if self.repair and own and (spoken.stale or self.marks(reply).get("altered")):
            # A signature binds a thinking block to its own text and to all that came before it.
            blocks = _as_blocks(content)
            if len(kept := [b for b in blocks if kind_of(b) not in THINKING]) < len(blocks):
                self.note("left_out", seq, "thinking whose signature no longer holds")
                content = kept
        if spoken.calls or isinstance(content, list):
            content = splice(_as_blocks(content), [self._call(call) for call in spoken.calls])
        return {**message, "content": content}

    def _call(self, call: Call) -> Json:
        own: Json | None = self.own(call.seq, call.event, call.id, call.name)
        if own and not self.repair:
            return own
        block = {"type": "tool_use", **(own or {}), "id": call.id, "name": call.name}
        if not isinstance(block.get("input"), dict):
            block["input"] = self.arguments_object(call)
        return block

    def _results(self, sent: Sent, answers: list[Answer]) -> None:
        for at, answer in enumerate(answers):
            marks = self.marks(answer.event)
            if at == 0 or (marks and not marks.get("joins")):
                extra = fill(marks.get("message", {}), None)
                message = self._message(
                    answer.seq, {"role": "user", "content": [], **extra}, "user"
                )
                sent.append((answer, message))
            sent[-1][1]["content"].append(self._result(answer))

    def _result(self, answer: Answer) -> Json:
        def valid(own: Json) -> bool:
            content = own.get("content", "")
            if own.get("tool_use_id") != answer.id or not isinstance(content, str | list):
                return False
            blocks = content if isinstance(content, list) else []
            if own.get("is_error") and (not content or any(kind_of(b) != "text" for b in blocks)):
                return False
            return all(_is_valid(block, "user") for block in blocks)

        seq, result = answer.seq, answer.event
        own: Json | None = self.sound(seq, self.own(seq, result, answer.id), valid)
        if own is not None:
            return own
        block: Json = {"type": "tool_result", "tool_use_id": answer.id}
        if result.error is None:
            return {**block, "content": self._blocks(seq, result.text, result.media)}
        text = result.error if result.error.strip() else "The tool failed."
        mentions = [self.instead_of(seq, media) for media in result.media]
        return {**block, "content": "\n".join([text, *mentions]), "is_error": True}

    def _pair_server_calls(self, sent: Sent) -> None:
        """A server tool's call and result go together, unless it may still be running."""
        running: dict[Any, tuple[int, list[Json], Json]] = {}
        for source, message in sent:
            blocks = message["content"]
            if message["role"] != "assistant":
                if any(kind_of(block) != "tool_result" for block in _as_blocks(blocks)):
                    for seq, home, block in running.values():
                        self.note("left_out", seq, "a server tool call without its result")
                        home[:] = [other for other in home if other is not block]
                    running.clear()
                continue
            for block in objs(blocks):
                kind = kind_of(block)
                if kind.endswith("_tool_use") and block["id"] not in running:
                    running[block["id"]] = (source.seq, blocks, block)
                elif kind.endswith(("_tool_use", "_tool_result")) and not running.pop(
                    string(block.get("tool_use_id")), None
                ):
                    self.note("left_out", source.seq, f"a {kind} block without its partner")
                    blocks[:] = [other for other in blocks if other is not block]

    def _with_valid_endings(self, sent: Sent) -> Sent:
        """No empty message, no turn that ends in thinking, no final whitespace."""
        kept: Sent = []
        for source, message in reversed(sent):
            content = message["content"]
            if message["role"] == "assistant" and not (kept and kept[-1][1]["role"] == "assistant"):
                while isinstance(content, list) and content and kind_of(content[-1]) == "thinking":
                    self.note("left_out", source.seq, "thinking that led to nothing")
                    content.pop()
            if message["role"] == "assistant" and content and not kept:
                holder, key = (message, "content") if string(content) else (content[-1], "text")
                if string(holder.get(key)) and holder[key][-1].isspace():
                    self.note("text", source.seq, "final whitespace was removed")
                    holder[key] = holder[key].rstrip()
            if content:
                kept.append((source, message))
        return kept[::-1]

    def _place_system_messages(self, sent: Sent) -> None:
        """One goes after a user turn, and then comes last or before an assistant turn."""
        turns = [(role, list(turn)) for role, turn in groupby(sent, lambda pair: pair[1]["role"])]
        for at, (role, turn) in enumerate(turns):
            around = [role for role, _ in turns[max(at - 1, 0) : at + 2]]
            if role != "system" or (around[0] == "user" and around[2:] != ["user"]):
                continue
            for source, message in turn:
                said = Said(source.seq, Instructions(source.event.text))
                message.clear()
                message.update(role="user", content=self.as_user_text(said))

    def _limit_cache_marks(self, system: Any, messages: list[Json]) -> None:
        """Keep the prompt's marks and the latest ones: those cache the most."""
        blocks = [block for message in messages for block in objs(message["content"])]
        blocks = blocks if self.first_release else _with_nested(blocks)
        marked = [block for block in blocks + objs(system) if block.get("cache_control")]
        for block in marked[:-_MAX_CACHE_MARKS]:
            self.note("left_out", 0, f"a cache_control mark over the limit of {_MAX_CACHE_MARKS}")
            del block["cache_control"]


def _with_nested(blocks: list[Json]) -> list[Json]:
    """Each block, after those inside it: a result's content, say, or a document's."""
    found = []
    for block in blocks:
        inner = block.get("content") or obj(block.get("source")).get("content")
        found += [*_with_nested(objs(inner)), block]
    return found


def _as_blocks(content: Any) -> list[Any]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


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
