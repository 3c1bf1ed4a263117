"""Fitting the arguments that a model wrote to a Python function."""

import inspect
import typing
from collections.abc import Callable
from typing import Any

import msgspec


class Refusal(Exception):
    """A call cannot be run. Its arguments are an error type, and a text for the model."""


def fit(tool: Callable[..., Any], name: str, arguments: dict[str, Any] | str) -> dict[str, Any]:
    """Keyword arguments for `tool`, checked against its signature and converted to its types."""
    try:
        return _fit(tool, arguments)
    except ValueError as error:
        raise Refusal("InvalidArguments", f"The arguments do not fit {name}: {error}.") from None


def _fit(tool: Callable[..., Any], arguments: dict[str, Any] | str) -> dict[str, Any]:
    if isinstance(arguments, str):
        if arguments.strip():
            raise ValueError("they are not a JSON object")
        arguments = {}
    try:
        signature = inspect.signature(tool)
    except (TypeError, ValueError):
        return arguments
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise ValueError(f"{error}; it takes ({', '.join(signature.parameters)})") from None
    try:
        hints = typing.get_type_hints(tool if inspect.isroutine(tool) else tool.__call__)  # type: ignore[operator]
    except Exception:
        # An annotation that cannot be resolved is the tool's business.
        return arguments
    return {
        name: _converted(name, value, hints[name], signature.parameters[name].default)
        if name in hints and name in signature.parameters
        else value
        for name, value in arguments.items()
    }


def _converted(name: str, value: Any, hint: Any, default: Any) -> Any:
    if value is default or (hint is float and type(value) is int):
        return value
    try:
        return msgspec.convert(value, hint, strict=False, dec_hook=_custom)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ValueError(f"{name}: {error}") from None
    except TypeError:
        # A type that msgspec cannot check.
        return value


def _custom(kind: Any, value: Any) -> Any:
    return kind.model_validate(value) if hasattr(kind, "model_validate") else value
