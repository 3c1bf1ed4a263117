"""Fitting the arguments that a model wrote to a Python function."""

import inspect
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import msgspec
from msgspec import Struct

from ..values import copied
from .outcomes import describe_error


class Refusal(Struct, frozen=True):
    """Why a call cannot be run: an error type, and a text for the model."""

    kind: str
    text: str


def fit(
    tool: Callable[..., Any], name: str, arguments: dict[str, Any] | str
) -> dict[str, Any] | Refusal:
    """Keyword arguments for `tool`, checked against its signature and converted to its types."""
    try:
        return _fit(tool, copied(arguments))
    except ValueError as error:
        return Refusal("InvalidArguments", f"The arguments do not fit {name}: {error}.")


def as_returned(tool: Callable[..., Any], value: Any) -> Any:
    """A stored result as the type that `tool` says it returns. Raises `ValueError` if it is not."""
    hint = inspect.signature(tool).return_annotation
    result = inspect.Parameter("result", inspect.Parameter.KEYWORD_ONLY, annotation=hint)
    if isinstance(value, dict) and value.keys() == {"base64"} and _hint(result, tool) is bytes:
        value = value["base64"]
    return _converted(value, result, tool)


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
    parameters = signature.parameters
    return {
        name: _converted(value, parameters[name], tool) if name in parameters else value
        for name, value in arguments.items()
    }


def _converted(value: Any, parameter: inspect.Parameter, tool: Callable[..., Any]) -> Any:
    hint = _hint(parameter, tool)
    if value is parameter.default or (hint is float and type(value) is int):
        return value
    try:
        return msgspec.convert(value, hint, strict=False, dec_hook=_custom)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ValueError(f"{parameter.name}: {error}") from None
    except (TypeError, NameError):
        # A type that msgspec cannot check.
        return value
    except Exception as error:
        # The type's own validation. If this escaped, no resume could get past the call.
        raise ValueError(f"{parameter.name}: {describe_error(error)[0]}") from None


def _hint(parameter: inspect.Parameter, tool: Callable[..., Any]) -> Any:
    """Resolved alone, so that an annotation that cannot be leaves the others checked."""
    while isinstance(tool, partial):
        tool = tool.func
    variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    if parameter.annotation is not parameter.empty and not variadic:
        with suppress(Exception):
            tool = inspect.unwrap(tool)
            names = getattr(tool, "__globals__", None) or vars(inspect.getmodule(tool))
            alone = SimpleNamespace(__annotations__={"hint": parameter.annotation})
            return typing.get_type_hints(alone, names)["hint"]
    return Any


def _custom(kind: Any, value: Any) -> Any:
    if hasattr(kind, "model_validate"):
        # A result is stored by its fields' names, not their aliases. Pydantic 2.11 can read those.
        by_name = "by_name" in inspect.signature(kind.model_validate).parameters
        return kind.model_validate(value, by_name=True) if by_name else kind.model_validate(value)
    return kind(value) if isinstance(kind, type) and issubclass(kind, PurePath) else value
