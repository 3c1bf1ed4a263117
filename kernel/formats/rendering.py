"""From an arranged conversation to a request: what is the same for every format."""

import re
from itertools import count
from typing import Any, TypeVar

import msgspec

from .anthropic_writer import AnthropicWriter
from .chat import MAX_ID
from .chat_writer import ChatWriter
from .gemini_writer import GeminiWriter
from .parsing import check_format
from .payloads import Json
from .responses_writer import ResponsesWriter
from .turns import Call, ModelTurn, Repair, Said, Turn, Writer

_T = TypeVar("_T")
_SAFE = "A-Za-z0-9_-"
_RULES: dict[str, tuple[type[Writer], re.Pattern[str], re.Pattern[str]]] = {
    writer.format: (writer, re.compile(call_id), re.compile(name))
    for writer, call_id, name in (
        (ChatWriter, rf"[^\ud800-\udfff]{{1,{MAX_ID}}}", f"[{_SAFE}]+"),
        (ResponsesWriter, r"[^\ud800-\udfff]{1,64}", f"[{_SAFE}]+"),
        (AnthropicWriter, f"[{_SAFE}]+", ".+"),
        (GeminiWriter, r"[^\ud800-\udfff]+", ".+"),
    )
}


def render(
    opening: Said | None, turns: list[Turn], format: str, *, repair: bool, version: int
) -> tuple[Json, list[Repair]]:
    """The request, and what had to be changed for it. It renames the calls in `turns`."""
    check_format(format)
    writer = _RULES[format][0](repair=repair, version=version)
    _name_calls(writer, turns, {})
    request = writer.request(opening, turns)
    return _sendable(writer, request) if repair else request, writer.repairs


class ChatMessages(msgspec.Struct, frozen=True):
    """OpenAI chat messages that can be continued, since there no turn changes an earlier one."""

    messages: list[Json] = []
    call_ids: dict[str, bool] = {}

    def followed_by(self, turns: list[Turn]) -> "ChatMessages":
        writer, call_ids = ChatWriter(repair=True), dict(self.call_ids)
        _name_calls(writer, turns, call_ids)
        return ChatMessages(self.messages + _sendable(writer, writer.messages(turns)), call_ids)

    def copy(self) -> list[Json]:
        """A deep copy, which msgspec makes several times as fast as Python would."""
        messages: list[Json] = msgspec.to_builtins(self.messages)
        return messages


def _sendable(writer: Writer, value: _T) -> _T:
    try:
        msgspec.json.encode(value, enc_hook=str)
    except UnicodeEncodeError:
        # The SDKs encode a request as UTF-8, and would raise here too.
        writer.note("text", 0, "lone surrogates were replaced with U+FFFD")
        value = encodable(value)
    return value


def _name_calls(writer: Writer, turns: list[Turn], reusable: dict[str, bool]) -> None:
    """Give each call an id and a name that fit. Only earlier calls decide, so prefixes hold.

    `reusable` has the ids that were given so far, and says of each whether it may come again.
    """
    _, valid_id, valid_name = _RULES[writer.format]
    for turn in turns:
        if not isinstance(turn, ModelTurn):
            continue
        in_turn: set[str] = set()
        for spoken in turn.spoken:
            # Chat takes an id again in a later message; so did a provider whose request has it.
            lenient = writer.format == "openai" or spoken.given_in(writer.format)
            for call in spoken.calls:
                if call.id is None:
                    if writer.format != "gemini" and (
                        writer.repair or not writer.marks(call.event)
                    ):
                        call.id = _fresh_id(writer, call, reusable)
                elif writer.repair and (
                    not (valid_id.fullmatch(call.id) or _is_servers_own(writer, call))
                    or call.id in in_turn
                    or (call.id in reusable and not (lenient and reusable[call.id]))
                ):
                    was, call.id = call.id, _fresh_id(writer, call, reusable)
                    writer.note("call_id", call.seq, f"{was!r} is sent as {call.id!r}")
                if call.id is not None:
                    in_turn.add(call.id)
                    reusable[call.id] = lenient
                if writer.repair and not valid_name.fullmatch(call.name):
                    was, call.name = call.name, re.sub(f"[^{_SAFE}]", "_", call.name) or "tool"
                    writer.note("call_name", call.seq, f"{was!r} is sent as {call.name!r}")


def _is_servers_own(writer: Writer, call: Call) -> bool:
    """Some chat servers issue longer ids than OpenAI takes, and may need them back."""
    return writer.format == "openai" and not writer.first_release and bool(writer.marks(call.event))


def _fresh_id(writer: Writer, call: Call, taken: dict[str, bool]) -> str:
    if writer.format == "openai" and not writer.first_release:
        # Mistral takes only nine letters and digits.
        ids = (f"c{number:08}" for number in count(call.seq))
    else:
        ids = (f"call_seq{call.seq}" + (f"_{n}" if n > 1 else "") for n in count(1))
    return next(id for id in ids if id not in taken)


def encodable(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {encodable(key): encodable(item) for key, item in value.items()}
    return [encodable(item) for item in value] if isinstance(value, list) else value
