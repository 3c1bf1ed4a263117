"""What differs between a request and a recorded one, in words that a person reads at a glance."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from functools import cached_property
from hashlib import sha256
from itertools import groupby, zip_longest
from os.path import commonprefix
from typing import Any, NamedTuple

from msgspec.structs import replace

from kernel.capture import ModelCall, Parsed, Reading, joined, replies_in_a_row
from kernel.errors import InvalidInput, NotFound
from kernel.events import (
    Custom,
    Erased,
    Event,
    Instructions,
    Receipt,
    Record,
    Reply,
    ToolCall,
    ToolResult,
    UserTurn,
    tag_of,
)
from kernel.formats import ERASED, PROMPT, Json, kind_of, obj, objs, parse, tools_of
from kernel.journal import Policy
from kernel.log import Session, stream_of
from kernel.redaction import redact
from kernel.runs import basis_of, offered, settings_at

from ..contexts.assembly import recalled_message, undated
from ..contexts.explain import explain, requested
from ..conversation import Conversation, history
from .recording import RecordedCall, RecordedStep, Setup

# Stands in a recorded result whose words, as the model read them, are not known.
_ANY_ERROR = "Error: \ue000"
# OpenAI's tools that have no name, and that the program runs.
_BUILT_IN = ("shell", "local_shell", "apply_patch", "computer")
# Anthropic's tools that have a name, and that the provider runs.
_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor")
# How a reply is delivered does not change it.
_DELIVERY = ("stream", "stream_options")
# These settings say which conversation a request goes on with, so they are no part of its setup.
_LINKS = ("previous_response_id", "conversation", "thread", "container", "continuationToken")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=>)")
_RECALLED = recalled_message([]).text
_AROUND, _WIDEST, _MOST_LINES = 30, 160, 4


class Mismatch(NamedTuple):
    field: str
    diff: str


class SentRequest:
    """A request: its `settings`, the system `prompt`, and the other `messages` as events.

    `follows` is the id of the response that the provider is asked to continue.
    """

    def __init__(self, events: Iterable[Event], settings: Json, follows: str | None = None) -> None:
        # What is recalled depends on the rest of the log, which a rerun lacks. Its notes are new.
        self.messages: list[Any] = [
            undated(e) if isinstance(e, UserTurn) else e
            for e in events
            if not (isinstance(e, UserTurn) and e.text.startswith(_RECALLED))
        ]
        # A rerun does not stream a reply in the chunks that it first came in.
        if rows := replies_in_a_row(self.messages):
            self.messages = joined(self.messages, rows)
        opens = self.messages and isinstance(self.messages[0], Instructions)
        self.prompt: str | None = self.messages.pop(0).text if opens else None
        self.settings, self.follows = settings, follows

    @cached_property
    def tools(self) -> dict[str, Json]:
        """The schemas of the tools that the program runs, by name."""
        return {
            n: s for n, s in _schemas(self.settings).items() if not kind_of(s).startswith(_HOSTED)
        }


def request_of(step: RecordedStep) -> SentRequest:
    """What a captured step sent."""
    assert step.asked is not None
    request, among, settings, own = step.asked
    held, _ = requested(request, among.items_of(request), among.stored)
    follows = getattr(request.event, "follows", None)
    return SentRequest((record.event for record in held), settings | own, follows)


class RequestReader:
    """Reads an agent's requests. What one shares with the one before is not parsed again."""

    def __init__(self) -> None:
        self._last = Parsed()
        # The last request's other members as they came, such as its schemas, and their reading.
        self._stated: tuple[object, Reading] | None = None

    def read(self, call: ModelCall) -> SentRequest:
        said = {name: raw for name, raw in call.members.items() if name in (call.key, *PROMPT)}
        stated = call.model, [(n, bytes(raw)) for n, raw in call.members.items() if n not in said]
        if self._stated and self._stated[0] == stated:
            reading = Reading(ModelCall(call.format, call.key, said), Policy(redact=False))
        else:
            self._stated = stated, (reading := Reading(call, Policy(redact=False)))
        start, of_settings = reading.shared_with(self._last), self._stated[1]
        kept, rest = self._last.before(start), reading.after(start)
        stops = {at: len(kept) + count for at, count in rest.stops.items()}
        self._last = Parsed(reading.hashes, kept + rest.values, stops)
        events = [*filter(None, [reading.opening]), *self._last.values]
        return SentRequest(events, of_settings.settings, of_settings.follows)


class Comparison(NamedTuple):
    """What was `found` to differ between a request and a step's.

    If that is `only_setup`, a fixture that had the `wanted` setup in place of the `stored` one
    would match. `texts` has the prompt and last message of each side.
    """

    found: list[Mismatch]
    only_setup: bool
    stored: Setup
    wanted: Setup
    texts: tuple[str, str]

    def distance(self) -> tuple[bool, int, float]:
        """For picking the step that a request is most like."""
        old, new = (text.split() for text in self.texts)
        return not self.only_setup, len(self.found), -SequenceMatcher(None, old, new).quick_ratio()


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

    def outline(self, request: SentRequest) -> int:
        """The same for any two requests whose messages match, so that one finds the other."""
        said = [event for event in _in_order(request.messages) if type(event) is not Instructions]
        return hash((len(said), self._blanked(described(said[-1:]))))

    def digest(self, request: SentRequest) -> str:
        words = self._blanked(described(list(_in_order(request.messages))))
        return sha256(words.encode(errors="replace")).hexdigest()[:12]

    def is_refitted(self, step: RecordedStep, sent: SentRequest, format: str, new: Session) -> bool:
        """Whether the request is a context of the recorded history, in the recorded budget.

        Beside a prompt of another length, such a context is cut or shortened elsewhere.
        """
        old, basis = getattr(step.event, "receipt", None), basis_of(context := offered())
        if not (old and basis and _limits(old) == _limits(basis.receipt)):
            return False
        recorded = history(step.chat, upto=step.record.seq - 1)
        built, was, now = (_as_request(one, format) for one in (context, recorded, history(new)))
        pairs = (built.messages, sent.messages), (was.messages, now.messages)
        return not any(self._messages(*pair, exact=False) for pair in pairs)

    def request(
        self,
        step: RecordedStep,
        sent: SentRequest,
        format: str = "",
        live: Collection[int] = (),
        *,
        whole: bool = False,
    ) -> Comparison:
        """Hold a request to as much as the recording knows of the step's.

        The rest matters only if the step was not captured. Its request is then rebuilt in `format`,
        and `live` has the calls whose results may be new, by seq. Its settings are held to the
        request only if they are `whole`: a framework records them in its own terms.
        """
        old, known = (request_of(step), True) if step.asked else _rebuilt(step, format, live)
        was, now = (m if known else _last_run(m) for m in (old.messages, sent.messages))
        stored = Setup([old.prompt, *_later_prompts(was)], old.settings)
        expected = step.setup or stored
        prompts, settings = [sent.prompt, *_later_prompts(now)], sent.settings
        if not step.asked:
            # The program may have added a prompt, or settings, that it did not record.
            prompts[0] = None if expected.prompts[0] is None else sent.prompt
            stated = expected.settings.keys() & settings.keys() if whole else ()
            settings = expected.settings | {name: settings[name] for name in stated}
        in_settings = list(self.settings(expected.settings, settings))
        pairs = list(zip(expected.prompts, prompts, strict=False))
        in_prompts = [self._message(*map(_as_prompt, pair)) for pair in pairs]
        links = ({_LINKS[0]: one.follows if step.asked else None} for one in (old, sent))
        fits = step.window and step.window == self.digest(sent)
        in_messages = None if fits else self._messages(was, now, exact=bool(step.asked))
        others = [*self.settings(*links), in_messages]
        return Comparison(
            found=list(filter(None, [*in_settings, *in_prompts, *others])),
            only_setup=not (any(others) or any(found.field in _LINKS for found in in_settings)),
            stored=stored,
            wanted=Setup(
                [pair[bool(found)] for pair, found in zip(pairs, in_prompts, strict=True)],
                settings if in_settings else expected.settings,
            ),
            texts=(_gist(expected.prompts[0], was), _gist(sent.prompt, now)),
        )

    def same_call(
        self, made: ToolCall, calls: list[RecordedCall], *, exact: bool = False
    ) -> RecordedCall | None:
        """The first with these arguments. Unless `exact`, a program may add to the model's."""

        def has(call: RecordedCall, given: object) -> bool:
            return not self.values("", {"of": call.made.arguments or {}}, {"of": given})

        same = (call for call in calls if has(call, made.arguments or {}))
        asked = (call for call in calls if not (exact or call.made.direct))
        loose = (c for c in asked if has(c, _as_asked(c.made.arguments or {}, made.arguments)))
        return next(same, None) or next(loose, None)

    def settings(self, old: Json, new: Json) -> Iterator[Mismatch]:
        for name in dict.fromkeys([*old, *new]):
            was, now = old.get(name), new.get(name)
            if name not in _DELIVERY and (found := self.values(name, {name: was}, {name: now})):
                # The diff of the tools is easier to read by their names than by their places.
                by_name = name == "tools" and self.values(name, _schemas(old), _schemas(new))
                yield by_name or found

    def values(self, field: str, old: object, new: object) -> Mismatch | None:
        """For JSON. Each line of the diff has the path to a value."""
        if old == new:
            return None
        was, now = ("\n".join(_leaves(redact(Custom("", v)).data, "")) for v in (old, new))
        return self._texts(field, was, now)

    def _messages(self, old: list[Any], new: list[Any], *, exact: bool) -> Mismatch | None:
        """The first message that differs. Unless `exact`, a result's JSON may be laid out anew."""
        for was, now in zip_longest(_in_order(old), _in_order(new)):
            are_prompts = type(was) is type(now) is Instructions  # Those are compared apart.
            if not are_prompts and (found := self._message(was, now, exact=exact)):
                return found
        return None

    def _message(self, was: Any, now: Any, *, exact: bool = True) -> Mismatch | None:
        if type(was) is type(now) and _facts(was) == _facts(now):
            return None
        loosely = not exact and isinstance(was, ToolResult) and isinstance(now, ToolResult)
        is_any_error = loosely and _ANY_ERROR in was.text
        if is_any_error or (loosely and (_data(was), was.media) == (_data(now), now.media)):
            return None
        field, other = tag_of(was or now), type(was) is not type(now)
        if isinstance(was, Erased) or ERASED in getattr(was, "text", ""):
            field = "erased"
        old, new = (_words(event, labelled=other) for event in (was, now))
        return self._texts(field, old, new)

    def _texts(self, field: str, old: str, new: str) -> Mismatch | None:
        old, new = self._blanked(old), self._blanked(new)
        return None if old == new else Mismatch(field, diff(old, new))

    def _blanked(self, text: str) -> str:
        for pattern in self._patterns:
            text = pattern.sub("…", text)
        return text


def _rebuilt(step: RecordedStep, format: str, live: Collection[int]) -> tuple[SentRequest, bool]:
    """The request of a step that was not captured, and whether a receipt says all that it held."""
    chat, seq, records = step.chat, step.record.seq, None
    with suppress(NotFound):
        records = list(explain(chat, seq))
    said = Conversation(_less_errors(records or list(history(chat, upto=seq - 1)), live))
    return _as_request(said, format, settings_at(stream_of(chat).at(seq))), records is not None


def _as_asked(asked: Any, given: Any) -> Any:
    """What a program passed, less what it added to the model's arguments or converted in them."""
    if isinstance(asked, dict) and isinstance(given, dict):
        if asked and asked.keys().isdisjoint(given):
            given = next((item for item in given.values() if isinstance(item, dict)), given)
        return {name: _as_asked(asked[name], given[name]) for name in asked if name in given}
    if isinstance(asked, list) and isinstance(given, list) and len(asked) == len(given):
        return list(map(_as_asked, asked, given))
    return asked if str(asked) == str(given) else given


def _as_request(said: Conversation, format: str, settings: Json | None = None) -> SentRequest:
    return SentRequest(parse(said.to(format), format), settings or {})


def _limits(receipt: Receipt) -> object:
    return receipt.budget, receipt.turns, receipt.past_tools


def _less_errors(records: list[Record], live: Collection[int]) -> list[Record]:
    """Lets any wording of a recorded exception match, unless a live tool may have changed it."""
    return [
        replace(record, event=replace(result, error=_ANY_ERROR, wire=None))
        if isinstance(result := record.event, ToolResult)
        and result.error is not None
        and result.call not in live
        else record
        for record in records
    ]


def _last_run(messages: list[Any]) -> list[Any]:
    """From the last user turn on. With no receipt, how much else was sent is not known."""
    turns = [at for at, event in enumerate(messages) if isinstance(event, UserTurn)]
    return messages[turns[-1] :] if turns else messages


def _as_prompt(text: str | None) -> Instructions | None:
    return None if text is None else Instructions(text)


def _later_prompts(messages: list[Any]) -> list[str]:
    return [event.text for event in messages if type(event) is Instructions]


def _gist(prompt: str | None, messages: list[Any]) -> str:
    return " ".join([prompt or "", *(getattr(event, "text", "") for event in messages[-1:])])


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
    said = getattr(event, "text", None) or getattr(event, "error", "")
    text = "\n".join(filter(None, [said, *attached]))
    return f"{tag_of(event)}: {text}" if labelled and (text or type(event) is not Reply) else text


def _data(result: ToolResult) -> object:
    """A result's JSON value, without the object that Gemini needs around it."""
    try:
        data = json.loads(result.text)
    except ValueError:
        return result.text
    return next(iter(data.values())) if obj(data).keys() in ({"result"}, {"output"}) else data


def _in_order(events: list[Any]) -> Iterator[Any]:
    """With each round's results in the order of their calls, whichever finished first."""
    places: dict[str | None, int] = {}

    def order(result: ToolResult) -> tuple[int, str, str]:
        return places.get(result.id, -1), result.id or result.name or "", result.text

    for are_results, group in groupby(events, lambda event: isinstance(event, ToolResult)):
        for event in sorted(group, key=order) if are_results else group:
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
