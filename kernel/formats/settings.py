"""A request's settings: all that it holds beside the conversation."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import InvalidInput
from ..values import plain
from .payloads import Json, as_data, kind_of, obj, string, without

_CONVERSATION = {"messages", "input", "contents", "previous_response_id"}
PROMPT = {"system", "instructions", "system_instruction", "systemInstruction"}
# An SDK's own options. They are no part of the body, and may hold a key.
_TRANSPORT = {"extra_headers", "extra_query", "timeout", "api_key", "http_options", "httpOptions"}
# What a provider is given to reach an MCP server or a search service in the caller's name.
_CREDENTIALS = {"headers", "authorization", "authorization_token"}
_CREDENTIALS |= {"api_key", "apiKey", "api_key_string", "apiKeyString"}
_TOOL_LISTS = ("tools", "functions", "function_declarations", "functionDeclarations")


def settings_of(request: object) -> Json:
    """From a request's body, or from the keyword arguments that were given to an SDK."""
    if not isinstance(request, Mapping):
        raise InvalidInput(
            'request is a dict of what was sent beside the messages, such as {"model": "..."}.'
        )
    settings = _settings(request, _CONVERSATION | PROMPT | _TRANSPORT)
    # The google-genai SDK takes the prompt and its options inside `config`.
    if isinstance(config := settings.get("config"), dict):
        settings["config"] = _settings(config, PROMPT | _TRANSPORT)
    stored: Json = plain(settings, lenient=True)
    return stored


def tools_of(settings: Json) -> Iterator[Json]:
    """The tools that a request in any format offers, each out of its group and its wrapper."""
    for holder in settings, obj(settings.get("config")):
        for listed in map(holder.get, _TOOL_LISTS):
            for given in listed if isinstance(listed, list) else filter(None, [obj(listed)]):
                # A Python function that was handed to the Gemini SDK is stored by its name.
                tool = {"name": given} if isinstance(given, str) else obj(given)
                own = obj(tool.get("function") or tool.get("custom"))
                yield from list(tools_of(tool)) or [without(tool, "function", "custom") | own]


def reply_continued(request: Json) -> str | None:
    """The id of the reply that a request goes on from, if the provider keeps the conversation."""
    in_thread = obj(request.get("thread")).get("previous_message_id")
    return string(request.get("previous_response_id") or in_thread)


def _settings(request: Mapping[str, Any], keys: set[str]) -> Json:
    return {
        key: _storable(as_data(value))
        for key, value in request.items()
        if key not in keys and type(value).__name__ not in ("NotGiven", "Omit")
    }


def _storable(value: Any) -> Any:
    """Without credentials, and with a function or class by its name, since its `repr` varies."""
    if isinstance(value, dict):
        return {
            key: _storable(item)
            for key, item in value.items()
            if key not in _CREDENTIALS or not _is_credential(value, key)
        }
    if isinstance(value, list):
        return [_storable(item) for item in value]
    return getattr(value, "__name__", value) if callable(value) else value


def _is_credential(holder: Json, key: str) -> bool:
    """A tool's parameter may have such a name too. Its value is then a schema, never text."""
    if key == "headers":
        return bool(holder[key]) and (kind_of(holder) == "mcp" or type(holder.get("url")) is str)
    return type(holder[key]) is str
