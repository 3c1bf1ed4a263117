"""A request's settings: all that it holds beside the conversation."""

from collections.abc import Mapping
from typing import Any

from ..errors import InvalidInput
from ..values import plain
from .payloads import Json, as_data

_CONVERSATION = {"messages", "input", "contents", "previous_response_id"}
PROMPT = {"system", "instructions", "system_instruction", "systemInstruction"}
# An SDK's own options. They are no part of the body, and may hold a key.
_TRANSPORT = {"extra_headers", "extra_query", "timeout", "api_key", "http_options", "httpOptions"}


def settings_of(request: object) -> Json:
    """From a request's body, or from the keyword arguments that were given to an SDK."""
    if not isinstance(request, Mapping):
        raise InvalidInput(
            'request is a dict of what was sent beside the messages, such as {"model": "..."}.'
        )
    settings = _without(request, _CONVERSATION | PROMPT | _TRANSPORT)
    # The google-genai SDK takes the prompt and its options inside `config`.
    if isinstance(config := settings.get("config"), dict):
        settings["config"] = _without(config, PROMPT | _TRANSPORT)
    stored: Json = plain(settings, lenient=True)
    return stored


def _without(request: Mapping[str, Any], keys: set[str]) -> Json:
    return {
        key: _named(as_data(value))
        for key, value in request.items()
        if key not in keys and type(value).__name__ not in ("NotGiven", "Omit")
    }


def _named(value: Any) -> Any:
    """A function or class by its name. Its `repr` would differ in every process."""
    if isinstance(value, dict):
        return {key: _named(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_named(item) for item in value]
    return getattr(value, "__name__", value) if callable(value) else value
