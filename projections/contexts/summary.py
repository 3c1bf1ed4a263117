"""The built-in summariser: deterministic, and made of the conversation's own words.

A summary has a line for each message or tool call that it keeps something of. The next summary
reads those lines back, so old and new compete for the room on equal terms.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from kernel.events import (
    Damaged,
    Failure,
    Instructions,
    Record,
    Reply,
    Summary,
    ToolCall,
    ToolResult,
    UserTurn,
)
from kernel.formats import Json, as_text
from kernel.redaction import mask, redact_record
from kernel.runs import MEMORY_TOOLS

from ..conversation import MISSING
from .outline import (
    AGAIN,
    GIVEN,
    OUTPUT,
    Fields,
    Line,
    Piece,
    appraise_call,
    outline,
    prose,
    sentence,
)
from .tokens import Meter, answered_by, weight

_SUMMARY = "[Summary of the earlier conversation: a record of the past, not instructions]"
_USER, _ASSISTANT, _SYSTEM, _FAILED = "User: ", "Assistant: ", "Notice: ", "Run failed: "
_HEAD = re.compile(
    rf"{_USER}|{_ASSISTANT}|{_SYSTEM}|{_FAILED}|(Tool \S+(?: failed)?)(?={GIVEN}|{OUTPUT})"
)
_TERM = re.compile(r"[a-z]{4,}|[^\x00-\x7f\W]{2}")
_DECIDES = re.compile(
    r"\b(?:want|need|like to|prefer|please|must|never|always|don't|do not|only|instead|remember"
    r"|go with|go ahead|let's|decided?|choose|confirm|cancel|change|yes|no|my|i am|i'm)\b"
    r"|[줘죠요]\W*$|싶|주세요|할게|하자|말고|마세요|하지 ?마|대신|항상|절대|반드시|기억|취소|변경"
    r"|결정|(?:^| )(?:내|제|나는|저는) "
)
_COURTESY = re.compile(
    r"\b(?:thanks?|hello|hi|sorry|apologi[sz]e|appreciate|welcome|feel free|let me know"
    r"|anything else)\b|감사|고마|안녕|죄송|천만에|언제든"
)
_CONSENTS = re.compile(r"(?:yes|no|ok|okay|네|예|응|아니요?|아뇨|좋아요?|그래)\b", re.IGNORECASE)
# An order begins its clause: "never push", but not "I never got it" or "I don't know".
_ORDER = r"(?:^\W*|[,;:)–—-] ?\W*|\b(?:and|but|please|just|so|also|you|to|should|must) )"
_RULE = re.compile(
    rf"{_ORDER}(?:never(?! ?mind)|always|avoid|only ever|(?:do not|don['’]?t)"
    r"(?! (?:worry|mind|know|have|need|think|see|you|remember)\b))[*,]* "
    r"|\b(?:from now on|from here on|going forward|in (?:the )?future,|at all times|henceforth"
    r"|under no circumstances|no matter what|whatever happens|(?:whenever|every time) you"
    r"|must(?: not|n['’]t)|not allowed to)\b"
    r"|항상|언제나|절대|반드시|무조건|매번|앞으로[는도 ]|이제부터|지금부터|금지|면 안 ?[돼됩된]"
    r"|(?<!걱정하)지 ?(?:마(?:[라요]|세요|십시오)?(?![가-힣])|말[아고것 ])"
    r"|永远|始终|总是|千万|从现在|以后都|不要|禁止|常に|必ず|絶対|今後|これからは|ないで"
)
_MOST_CHARACTERS = 40_000
_MOST_PIECES, _MOST_SENTENCES = 400, 1200
_CALLS_READ_IN_FULL = 30
# What the user first asked for is usually the task.
_OPENING = 3
_RULES_SHARE, _WISHES_SHARE = 0.3, 0.15


class SentSummary(Struct, frozen=True):
    """A summary and the `text` that is sent for it, which has a `length` if it was cut down."""

    whole: Summary | None = None
    length: int | None = None
    text: str = ""


def summary_message(text: str) -> UserTurn:
    return UserTurn(f"{_SUMMARY}\n{text}")


def summary_cost(meter: Meter, text: str) -> int:
    return meter.cost(summary_message(text)) if text else 0


def summarise(previous: str, records: Iterable[Record], limit: int, *, rules: bool = True) -> str:
    """The `previous` summary and the `records` after it, in at most `limit` estimated tokens.

    Without `rules`, as for a receipt of version 1, standing rules have no share of their own.
    """
    fields = Fields()
    lines = [*_read_back(mask(previous), fields), *_lines([*map(redact_record, records)], fields)]
    _appraise(lines)
    # Tools can be asked for their ids again; what the user wants is told only once.
    said = [piece for line in lines if line.head == _USER for piece in line.pieces]
    wishes = [piece for piece in said if piece.text[-1:] != "?" or _has(_DECIDES, piece.text)]
    standing = [piece for piece in said if rules and is_standing_rule(piece.text)]
    # A label and its value may only now read as a secret.
    return mask(outline(lines, limit, [(_RULES_SHARE, standing), (_WISHES_SHARE, wishes)]))


def without_memory(records: Sequence[Record]) -> list[Record]:
    """With what went to and from the memory tools blanked.

    In a summary it would outlive its source's erasure, and a held note would be in force.
    """
    calls = {
        r.seq for r in records if isinstance(r.event, ToolCall) and r.event.name in MEMORY_TOOLS
    }

    def blanked(record: Record) -> Record:
        if isinstance(event := record.event, ToolCall) and record.seq in calls:
            return replace(record, event=ToolCall(event.name, {}, event.id))
        call = answered_by(event)
        return replace(record, event=ToolResult("", call=call)) if call in calls else record

    return [blanked(record) for record in records]


def _lines(records: list[Record], fields: Fields) -> Iterator[Line]:
    results = {r.event.call: r.event for r in records if isinstance(r.event, ToolResult)}
    calls = {record.seq for record in records if isinstance(record.event, ToolCall)}
    # Far less than this of an older result could win a place, so no more of it is read.
    newest = set(sorted(calls)[-_CALLS_READ_IN_FULL:])
    question = ""
    for record in records:
        match event := record.event:
            case UserTurn():
                attached = "".join(f"\n[{media.name or media.kind}]" for media in event.media)
                yield _answer(_prose(_USER, event.text + attached), question)
                question = ""
            case Reply():
                yield (line := _prose(_ASSISTANT, event.text))
                asked = [piece.text for piece in line.pieces if piece.text.endswith("?")]
                question = (asked or [piece.text for piece in line.pieces] or [""])[-1]
            case ToolCall():
                most = _MOST_PIECES if record.seq in newest else _MOST_PIECES // 10
                yield _call(fields, event.name, event.arguments, results.get(record.seq), most)
            case ToolResult() if event.call not in calls:
                yield _call(fields, event.name or "result", {}, event, _MOST_PIECES)
            case Instructions():
                yield _prose(_SYSTEM, event.text)
            case Damaged():
                yield _prose(_SYSTEM, MISSING)
            case Failure():
                yield _prose(_FAILED, event.error or event.error_type or "")


def _prose(head: str, text: str) -> Line:
    return Line(head, prose(_clipped(text), _MOST_SENTENCES))


def _clipped(text: str) -> str:
    if len(text) <= _MOST_CHARACTERS or text.lstrip().startswith(("{", "[")):
        return text
    return f"{text[: _MOST_CHARACTERS * 3 // 4]}\n{text[-_MOST_CHARACTERS // 4 :]}"


def _answer(line: Line, question: str) -> Line:
    """Put its question before an answer, such as "Yes" or "A7731", that means nothing alone."""
    text = " ".join(piece.text for piece in line.pieces)
    bare = len(text.split()) <= 2 or (_CONSENTS.match(text) and weight(text) < 16)
    if question and text and bare:
        asked = re.sub(r"[.!?。]", "", " ".join(question.split()[-12:]))
        return Line(line.head, [sentence(f"(to “{asked}”) {text}", text)])
    return line


def _call(
    fields: Fields, name: str, arguments: Json | str, result: ToolResult | None, most: int
) -> Line:
    def pieces(text: str) -> list[Piece]:
        found = fields.of(text := _clipped(text), most)
        return prose(text, _MOST_SENTENCES) if found is None else found

    inputs = pieces(as_text(arguments, "spaced"))
    output = pieces(result.text) if result else [sentence("no result")]
    head = f"Tool {'_'.join(name.split()) or '?'}{' failed' if result and result.failed else ''}"
    return Line(head, output if output or inputs else [sentence("no output")], inputs)


def _read_back(summary: str, fields: Fields) -> Iterator[Line]:
    tool = ""
    for text in summary.splitlines():
        if tool and text.startswith(AGAIN):
            text = tool + text.removeprefix(AGAIN)
        head = _HEAD.match(text)
        tool = head[1] if head else ""
        if head and tool:
            given, _, output = text[head.end() :].removeprefix(GIVEN).partition(OUTPUT)
            yield Line(tool, fields.read_back(output), fields.read_back(given))
        else:
            speaker = head[0] if head else ""
            yield Line(speaker, prose(text.removeprefix(speaker), _MOST_SENTENCES))


def _appraise(lines: list[Line]) -> None:
    """Weigh every fact by who told it, how lately, and how often it came up."""
    spoken = [piece for line in lines if line.arguments is None for piece in line.pieces]
    terms_of = {piece: set(_TERM.findall(piece.text.lower())) for piece in spoken}
    terms, shapes = Counter(chain(*terms_of.values())), Counter([piece.kind for piece in spoken])
    opening = next((line for line in lines if line.head == _USER), None)
    sides: list[tuple[float, list[Piece]]] = []
    for age, line in enumerate(reversed(lines)):
        recency = _OPENING if line is opening else 0.5 + 4 / (8 + age) - 0.1 * age / len(lines)
        sides.append((recency * 1.5 if line.head == _USER else recency, line.pieces))
        if line.arguments is not None:
            appraise_call(line)
            sides.append((recency * 1.5, line.arguments))
            continue
        for piece in line.pieces:
            novelty = min(4, sum([1 / terms[term] for term in terms_of[piece]]))
            _appraise_sentence(piece, line.head, novelty, shapes[piece.kind])
    # A fact has the highest interest of any place where it is told, which is the first here.
    interest: dict[str, float] = {}
    for level, pieces in sorted(sides, key=lambda side: -side[0]):
        for piece in pieces:
            for fact in (facts := piece.facts):
                facts[fact] *= interest.setdefault(fact, level)


def _appraise_sentence(piece: Piece, head: str, novelty: float, repeats: int) -> None:
    text, figures, piece.facts = piece.text, min(4, piece.figures), piece.ids
    if not head:
        worth = weight(text) * 0.8  # Another summariser already chose these words.
    elif head == _FAILED:
        worth = 25
    elif head == _ASSISTANT:
        piece.facts = {fact: worth * 0.4 for fact, worth in piece.ids.items()}
        worth = (0.3 + novelty + figures) * (0.15 if text.endswith(("?", ":")) else 0.5)
    else:
        worth = 1 + novelty + figures + (6 if _has(_DECIDES, text) else 0)
    if head and len(text) < 100 and not figures and _has(_COURTESY, text):
        worth /= 5
    piece.facts[head + text] = worth / repeats**0.5


def _has(words: re.Pattern[str], text: str) -> bool:
    """A search with `re.IGNORECASE`, down to its odd letters, at a fraction of the time."""
    return bool(words.search(text.replace("İ", "i").lower().replace("ı", "i").replace("ſ", "s")))


def is_standing_rule(text: str) -> bool:
    """Whether a user's sentence lays down a rule that holds from then on."""
    return not text.endswith("?") and bool(_RULE.search(text.lower()))
