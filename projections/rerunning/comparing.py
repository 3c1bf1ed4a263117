"""What differs between a request and a recorded one, in words that a person reads at a glance."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import cached_property
from hashlib import sha256
from itertools import groupby, zip_longest
from os.path import commonprefix
from typing import Any, NamedTuple

from kernel.capture.requests import chunked, joined
from kernel.errors import InvalidInput
from kernel.events import (
    Custom,
    Erased,
    Event,
    Instructions,
    Reply,
    ToolCall,
    ToolResult,
    UserTurn,
    tag_of,
)
from kernel.formats.payloads import Json, kind_of, obj, objs
from kernel.formats.settings import tools_of
from kernel.formats.turns import ERASED
from kernel.redaction.masking import redact

from ..compaction.inserts import recalled_message

# Stands in a recorded result whose words, as the model read them, are not known.
ANY_ERROR = "Error: \ue000"
# OpenAI's tools that have no name, and that the program runs.
_BUILT_IN = ("shell", "local_shell", "apply_patch", "computer")
# Anthropic's tools that have a name, and that the provider runs.
_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor")
# How a reply is delivered does not change it.
_DELIVERY = ("stream", "stream_options")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=>)")
_RECALLED = recalled_message([]).text
_AROUND, _WIDEST, _MOST_LINES = 30, 160, 4


class Mismatch(NamedTuple):
    field: str
    diff: str


class SentRequest:
    """A request: its `settings`, the system `prompt`, and the other `messages` as events."""

    def __init__(self, events: Iterable[Event], settings: Json) -> None:
        # What is recalled depends on the rest of the log, which a rerun does not have.
        self.messages: list[Any] = [
            e for e in events if not (isinstance(e, UserTurn) and e.text.startswith(_RECALLED))
        ]
        # A rerun does not stream a reply in the chunks that it first came in.
        if rows := list(chunked(self.messages)):
            self.messages = joined(self.messages, rows)
        opens = self.messages and isinstance(self.messages[0], Instructions)
        self.prompt: Instructions | None = self.messages.pop(0) if opens else None
        self.settings = {name: v for name, v in settings.items() if name not in _DELIVERY}

    @cached_property
    def tools(self) -> dict[str, Json]:
        """The schemas of the tools that the program runs, by name."""
        return {n: s for n, s in _schemas(self.settings).items() if not _is_hosted(s)}


class Comparer:
    """Secrets are masked, and the `ignore` patterns blanked, on both sides."""

    def __init__(self, ignore: Iterable[str | re.Pattern[str]]) -> None:
        try:
            given = [ignore] if isinstance(ignore, str | re.Pattern) else ignore
            self._patterns = [re.compile(pattern) for pattern in (_ADDRESS, *given)]
        except (re.error, TypeError) as error:
            raise InvalidInput(
                rf'ignore takes regular expressions, such as [r"\d\d:\d\d"]: {error}.'
            ) from None

    def settings(self, old: Json, new: Json) -> Iterator[Mismatch]:
        for name in dict.fromkeys([*old, *new]):
            was, now = old.get(name), new.get(name)
            if was == now or name in _DELIVERY:
                continue
            if not (found := self.values(name, {name: was}, {name: now})):
                continue
            if name == "tools":
                found = self.values(name, _schemas(old), _schemas(new)) or found
            yield found

    def values(self, field: str, old: object, new: object) -> Mismatch | None:
        """For JSON. Each line of the diff has the path to a value."""
        if old == new:
            return None
        was, now = ("\n".join(_leaves(redact(Custom("", v)).data, "")) for v in (old, new))
        return self._texts(field, was, now)

    def messages(self, old: list[Any], new: list[Any], *, exact: bool) -> Mismatch | None:
        """The first message that differs. Unless `exact`, a result's JSON may be laid out anew."""
        for was, now in zip_longest(_in_order(old), _in_order(new)):
            if found := self.message(was, now, exact=exact):
                return found
        return None

    def message(self, was: Any, now: Any, *, exact: bool = True) -> Mismatch | None:
        if type(was) is type(now) and _facts(was) == _facts(now):
            return None
        loosely = not exact and isinstance(was, ToolResult) and isinstance(now, ToolResult)
        if loosely and (
            ANY_ERROR in was.text or (_data(was), was.media) == (_data(now), now.media)
        ):
            return None
        field, other = tag_of(was or now), type(was) is not type(now)
        if isinstance(was, Erased) or ERASED in getattr(was, "text", ""):
            field = "erased"
        old, new = (_words(event, labelled=other) for event in (was, now))
        return self._texts(field, old, new)

    def _texts(self, field: str, old: str, new: str) -> Mismatch | None:
        for pattern in self._patterns:
            old, new = pattern.sub("…", old), pattern.sub("…", new)
        return None if old == new else Mismatch(field, diff(old, new))


def diff(old: str, new: str) -> str:
    """The lines that differ: recorded ones after a minus, and new ones after a plus."""
    was, now = (text.split("\n") if text else [] for text in (old, new))
    lines = []
    for kind, a, b, c, d in SequenceMatcher(None, was, now).get_opcodes():
        if kind != "equal":
            same = len(commonprefix([was[a], now[c]])) if kind == "replace" else 0  # noqa: RUF071
            skip = same - _AROUND if same > _WIDEST // 2 else 0
            lines += [*_shown("-", was[a:b], skip), *_shown("+", now[c:d], skip)]
    more = ["  …"] if len(lines) > 3 * _MOST_LINES else []
    return "\n".join(lines[: 3 * _MOST_LINES] + more)


def described(events: Sequence[Event]) -> str:
    return "\n".join(filter(None, (_words(event, labelled=True) for event in events)))


def _shown(sign: str, lines: list[str], skip: int) -> Iterator[str]:
    for at, line in enumerate(lines[:_MOST_LINES]):
        line = "…" + line[skip:] if skip and not at else line
        line = line[:_WIDEST] + "…" * (len(line) > _WIDEST)
        yield f"{sign} {line if line and line == line.rstrip() else repr(line)}"
    if len(lines) > _MOST_LINES:
        yield f"{sign} … and {len(lines) - _MOST_LINES} more"


def _facts(event: Any) -> object:
    if isinstance(event, ToolCall):
        return event.name, event.arguments
    return event and (getattr(event, "text", None), getattr(event, "media", ()))


def _words(event: Any, *, labelled: bool) -> str:
    if event is None or isinstance(event, Erased):
        return ERASED if event else ""
    event = redact(event)
    if isinstance(event, ToolCall):
        return f"{event.name}({json.dumps(event.arguments, ensure_ascii=False, sort_keys=True)})"
    attached = (
        f"[{media.kind} {media.url or sha256((media.data or '').encode()).hexdigest()[:8]}]"
        for media in getattr(event, "media", ())
    )
    text = "\n".join(
        filter(None, [getattr(event, "text", None) or getattr(event, "error", ""), *attached])
    )
    return f"{tag_of(event)}: {text}" if labelled and (text or type(event) is not Reply) else text


def _data(result: ToolResult) -> object:
    """A result's JSON value, without the object that Gemini needs around it."""
    value = result.text
    try:
        data = json.loads(value)
    except ValueError:
        return value
    return next(iter(data.values())) if obj(data).keys() in ({"result"}, {"output"}) else data


def _in_order(events: list[Any]) -> Iterator[Any]:
    """With each round's results in the order of their calls, whichever finished first."""
    places: dict[str | None, int] = {}
    for are_results, group in groupby(events, lambda event: isinstance(event, ToolResult)):
        if are_results:
            yield from sorted(
                group, key=lambda r: (places.get(r.id, -1), r.id or r.name or "", r.text)
            )
            continue
        for event in group:
            if isinstance(event, ToolCall) and event.id:
                places[event.id] = len(places)
            yield event


def _leaves(value: object, path: str) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for key in sorted(value):
            yield from _leaves(value[key], f"{path}.{key}" if path else key)
    elif isinstance(value, list) and objs(value):
        for at, item in enumerate(value):
            yield from _leaves(item, f"{path}[{at}]")
    elif value is not None and path:
        yield f"{path}: {json.dumps(value, ensure_ascii=False)}"


def _schemas(settings: Json) -> dict[str, Json]:
    found = {}
    for tool in tools_of(settings):
        if isinstance(name := tool.get("name"), str):
            found[name] = tool
        elif (kind := kind_of(tool).removesuffix("_use_preview")) in _BUILT_IN:
            found[kind] = tool
    return found


def _is_hosted(tool: Json) -> bool:
    return kind_of(tool).startswith(_HOSTED)
