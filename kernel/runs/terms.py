"""The terms on which a call may run: what its tool declares and takes, and what its caller asks.

During a rerun the terms are the rerun's: it stands in for every tool of the process.
"""

import inspect
import typing
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property, partial
from pathlib import PurePath
from threading import Thread, current_thread
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, cast
from weakref import WeakKeyDictionary

import msgspec
from msgspec import Struct

from ..errors import InvalidInput
from ..events import PendingCall
from ..folds.calls import HOW_TO_REPORT
from ..folds.effects import comparable
from ..journal.stream import Stream
from ..values import copied
from .outcomes import Outcome, describe_error

Tool: TypeAlias = Callable[..., Any]
Check: TypeAlias = Callable[[PendingCall], Any]
OnUncertain: TypeAlias = Literal["raise", "report"]
_T = TypeVar("_T", bound=Tool)

FRAMEWORK_REPORTS = 'uncertain="report"'


class Refusal(Struct, frozen=True):
    """Why a call cannot be run: an error type, and a text for the model."""

    kind: str
    text: str


MASKED = Refusal(
    "MaskedArguments",
    "The arguments have [REDACTED] in place of a secret, so the call was not run. "
    "Ask again with the real value.",
)
# The hints of an MCP tool, as its SDK and its JSON spell them.
_HARMLESS = ("read_only_hint", "idempotent_hint", "readOnlyHint", "idempotentHint")
_signatures: WeakKeyDictionary[CodeType, tuple[list[int], inspect.Signature]] = WeakKeyDictionary()


class Terms(Struct, frozen=True, dict=True):
    """`tool` is the function, or the framework's object, that holds the tool's marks.

    `refusal` is why the tool cannot be run with this call. `hold` picks a call that must wait for
    a person. `with_id` puts the provider's id on a result that the guard writes, for a framework
    that needs it. `how_to_report` is the caller's own spelling of `uncertain="report"`.
    """

    tool: Any = None
    uncertain: OnUncertain = "raise"
    refusal: Refusal | None = None
    hold: Callable[[PendingCall], bool] | None = None
    with_id: bool = False
    how_to_report: str = HOW_TO_REPORT

    @cached_property
    def repeatable(self) -> bool:
        return is_repeatable(self.tool)

    @property
    def identity(self) -> tuple[str, ...] | None:
        return cast("tuple[str, ...] | None", _mark(self.tool, "__kernel_identity__"))

    @property
    def check(self) -> Check | None:
        return cast("Check | None", _mark(self.tool, "__kernel_check__"))

    def defaults(self) -> dict[str, Any]:
        """What the tool takes for each argument that a call may leave out."""
        return {
            name: comparable(parameter.default)
            for name, parameter in _parameters(self.tool).items()
            if isinstance(parameter.default, str | int | float | list | dict)
        }


def check_policy(uncertain: object, *, framework: bool = True) -> None:
    """Check `uncertain`. Every user of the guard begins here, so a rerun learns of it here too."""
    if stand_in := rerun():
        stand_in.guarded(framework=framework)
    if uncertain not in ("raise", "report"):
        raise InvalidInput(f'uncertain must be "raise" or "report", not {uncertain!r}.')


def repeatable(tool: _T) -> _T:
    """Mark a tool as safe to run again: when nobody knows whether it ran, or on an equal call."""
    try:
        tool.__kernel_repeatable__ = True  # type: ignore[attr-defined]
    except AttributeError:
        raise InvalidInput(
            "This callable cannot be marked. Put @kernel.repeatable on a def that calls it."
        ) from None
    return tool


def declare(tool: Tool, identity: Iterable[str] | None, check: Check | None) -> None:
    """Keep the options of `@kernel.tool` on the function, where every guard finds them."""
    if identity is not None:
        many = isinstance(identity, Iterable) and not isinstance(identity, str)
        names, known = tuple(identity) if many else (identity,), _parameters(tool)
        takes_any = any(each.kind is each.VAR_KEYWORD for each in known.values())
        if not (names and all(type(n) is str and (takes_any or n in known) for n in names)):
            raise InvalidInput(
                f"identity must name arguments of {tool.__name__}, which takes "
                f"({', '.join(known)}), not {identity!r}."
            )
        tool.__kernel_identity__ = names  # type: ignore[attr-defined]
    if check is not None:
        if not callable(check):
            raise InvalidInput(f"check takes a function of a PendingCall, not {check!r}.")
        tool.__kernel_check__ = check  # type: ignore[attr-defined]


def is_repeatable(tool: object) -> bool:
    """Whether it has `@kernel.repeatable`, or is an MCP tool that is read-only or idempotent."""
    for layer in _layers(tool):
        hints = getattr(layer, "annotations", None)
        if getattr(layer, "__kernel_repeatable__", False) or (
            hints and any(_field(hints, name) is True for name in _HARMLESS)
        ):
            return True
    return False


def is_async(tool: Tool) -> bool:
    if isinstance(tool, partial):
        return is_async(tool.func)
    if inspect.iscoroutinefunction(tool):
        return True
    return type(tool) is not FunctionType and inspect.iscoroutinefunction(type(tool).__call__)


def _layers(tool: object) -> list[object]:
    """A tool, and the functions inside it if it is a `partial` or a LangChain tool."""
    if tool is None:
        return []
    if type(tool) is FunctionType or inspect.isroutine(tool):
        return [tool]
    return [tool, *_layers(getattr(tool, "func", None)), *_layers(getattr(tool, "coroutine", None))]


def _mark(tool: object, name: str) -> Any:
    return next(filter(None, (getattr(layer, name, None) for layer in _layers(tool))), None)


def _field(holder: object, name: str) -> object:
    return holder.get(name) if isinstance(holder, dict) else getattr(holder, name, None)


def _parameters(tool: object) -> Mapping[str, inspect.Parameter]:
    functions = (layer for layer in _layers(tool) if inspect.isroutine(layer))
    try:
        return inspect.signature(next(functions, tool)).parameters  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return {}


def _signature(tool: Tool) -> inspect.Signature:
    """Kept by the function's code, since a tool is often a closure that each request makes anew."""
    if type(tool) is not FunctionType or vars(tool).keys() & {"__wrapped__", "__signature__"}:
        return inspect.signature(tool)
    # The signature holds these objects, so no others can get their ids.
    defaults = *(tool.__defaults__ or ()), *(tool.__kwdefaults__ or {}).values()
    ids = list(map(id, (*defaults, None, *tool.__annotations__.values())))
    known = _signatures.get(tool.__code__)
    if known is None or known[0] != ids:
        known = _signatures[tool.__code__] = ids, inspect.signature(tool)
    return known[1]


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
        signature = _signature(tool)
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
    """The parameter's type. It is resolved alone, so that one bad annotation spoils no other."""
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


class StandIn(Protocol):
    """What the guard asks of a rerun. See projections/reruns."""

    def guarded(self, *, framework: bool) -> None:
        """The program has set up the guard."""

    def answers(self, name: str) -> bool:
        """Whether this tool is answered from the record, and so cannot repeat a side effect."""

    def claimed(self, stream: Stream, seq: int, tool: Callable[..., Any] | None) -> Outcome | None:
        """Store the recorded outcome of the call at `seq`. None if its tool is really to run."""


in_context: ContextVar[StandIn | None] = ContextVar("kernel_rerun", default=None)
in_process: list[StandIn] = []
# The rerun in which each thread began. It goes on refusing that thread after it has ended.
of_thread: WeakKeyDictionary[Thread, StandIn] = WeakKeyDictionary()


def rerun() -> StandIn | None:
    """The rerun of this context or, for a thread that was started without it, the latest."""
    found = in_context.get() or next(reversed(in_process), None)
    return found or of_thread.get(current_thread())
