"""Put a context together. The next call and the explanation of a past one both end here."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from kernel.actions.recording import Basis
from kernel.events import Damaged, Erased, Receipt, Record, Summary, ToolResult, UserTurn
from kernel.session import Session
from kernel.view import tag_of

from ..conversation import Conversation
from .costs import cost, costs
from .digest import salts_of, seal
from .inserts import Recalled, notes_message, recalled_message, summary_message
from .steps import SENT, without_past_tools
from .tail import last_run
from .tokens import Count

Fate = Literal["kept", "shortened", "summarised", "dropped", "added"]
_NO_TIME = datetime.fromtimestamp(0, UTC)


class Part(Struct, frozen=True):
    """What became of the events from seq `first` to `last`, `why`, and the `tokens` sent for them.

    `kind` is an event's tag, or `history`, `notes` or `recalled`. The last two have no seq.
    """

    first: int | None
    last: int | None
    kind: str
    fate: Fate
    why: str
    tokens: int


class Context(Conversation):
    """A conversation for one model call.

    `tokens` is its size, `budget` what it was allowed, and `parts` what was kept, shortened,
    summarised or dropped. `exact` is false when `explain` can no longer rebuild what was sent.
    """

    tokens: int
    budget: int | None
    parts: tuple[Part, ...]
    exact: bool

    def __init__(
        self, records: Iterable[Record], parts: Iterable[Part], basis: Basis, *, exact: bool
    ) -> None:
        super().__init__(records)
        self.tokens, self.budget = basis.receipt.tokens, basis.receipt.budget
        self.parts, self.exact, self._basis = tuple(parts), exact, basis

    def __repr__(self) -> str:
        return f"<Context of {len(self._records)} records, {self.tokens} tokens>"


class Contents(Struct):
    """What a receipt names. `history` follows the cut, and `summary_text` is what is sent."""

    opening: list[Record]
    notes: list[Record]
    summary: Summary | None
    summary_text: str
    pin: Record | None
    history: list[Record]
    shortened: dict[int, ToolResult]
    recalled: list[Recalled]


def assemble(chat: Session, receipt: Receipt, contents: Contents, count: Count) -> Context:
    """The context. A receipt that has no digest yet gets one, and its count of tokens."""
    kept = contents.history if receipt.past_tools else without_past_tools(contents.history)
    sent = {record.seq for record in kept}
    left_out = [record for record in contents.history if record.seq not in sent]
    kept = [replace(r, event=contents.shortened.get(r.seq, r.event)) for r in kept]
    body = [*([contents.pin] if contents.pin else []), *kept]
    current = len(body) - len(last_run(body))

    inserts = _Inserts(chat, receipt, contents, count)
    records = [*contents.opening, *inserts.ahead, *body[:current], *inserts.late, *body[current:]]
    changed = [*contents.shortened, *(record.seq for record in left_out)]
    changed += [0] if inserts.ahead or receipt.cut else []
    changed += [record.seq for record in body[current:][:1] if inserts.late]
    digest, stripped = seal(chat, records, inserts.stand_ins, min(changed, default=receipt.seen))
    records = [replace(r, event=stripped[r.seq]) if r.seq in stripped else r for r in records]

    parts = [*inserts.parts, *_missing(receipt, contents, left_out)]
    for record, tokens in zip(records, costs(records, count), strict=True):
        if record.seq and (tag_of(record.event) in SENT or type(record.event) is Damaged):
            fate, why = _fate(record, contents, record.seq in stripped)
            parts.append(Part(record.seq, record.seq, tag_of(record.event), fate, why, tokens))
    prompt = {record.seq for record in contents.opening}
    parts.sort(key=lambda part: _place(part, prompt, body[current:]))

    exact = receipt.digest in ("", digest)
    if not receipt.digest:
        receipt = replace(receipt, digest=digest, tokens=sum(part.tokens for part in parts))
    fresh = contents.summary if receipt.summary == 0 else None
    return Context(records, parts, Basis(chat.id, receipt, fresh), exact=exact)


class _Inserts:
    """The added messages: those that go `ahead` of the history, and before the current turn."""

    def __init__(self, chat: Session, receipt: Receipt, contents: Contents, count: Count) -> None:
        self._chat, self._count = chat, count
        self.ahead: list[Record] = []
        self.late: list[Record] = []
        self.parts: list[Part] = []
        self.stand_ins: dict[int, bytes] = {}
        if contents.notes:
            message = notes_message(contents.notes)
            tokens = self._add(self.ahead, message, self._keyed(message, contents.notes))
            why = f"{len(contents.notes)} in force"
            self.parts.append(Part(None, None, "notes", "added", why, tokens))
        if receipt.notes_left_out:
            why = f"{receipt.notes_left_out} over their share of the budget"
            self.parts.append(Part(None, None, "notes", "dropped", why, 0))
        if (summary := contents.summary) and contents.summary_text:
            # Its words stay out of the digest: a new summary has no salt yet, and they could be
            # guessed after the erasure of an event that it covers.
            size = f"summary {summary.upto} {len(contents.summary_text)}".encode()
            tokens = self._add(self.ahead, summary_message(contents.summary_text), size)
            why = f"{_why_cut(receipt)}; summary by {summary.by}"
            why += "" if receipt.summary_length is None else ", shortened to fit"
            self.parts.append(Part(1, summary.upto, "history", "summarised", why, tokens))
        if contents.recalled:
            message = recalled_message(contents.recalled)
            sources = [record for record, _ in contents.recalled]
            tokens = self._add(self.late, message, self._keyed(message, sources))
            why = "relevant: " + ", ".join(f"{r.session} {r.seq}" for r in sources)
            self.parts.append(Part(None, None, "recalled", "added", why, tokens))

    def _add(self, place: list[Record], message: UserTurn, stand_in: bytes) -> int:
        place.append(Record(0, self._chat.id, 0, _NO_TIME, message))
        self.stand_ins[id(message)] = stand_in
        return cost(message, self._count)

    def _keyed(self, message: UserTurn, sources: list[Record]) -> bytes:
        salts = b"".join(salts_of(self._chat, sources).values())
        return salts + message.text.encode("utf-8", "surrogatepass")


def _why_cut(receipt: Receipt) -> str:
    reasons = [] if receipt.turns is None else [f"outside turns={receipt.turns}"]
    reasons += [] if receipt.budget is None else ["too old for the budget"]
    return " or ".join(reasons) or "compacted"


def _missing(receipt: Receipt, contents: Contents, left_out: list[Record]) -> Iterator[Part]:
    covered = contents.summary.upto if contents.summary and contents.summary_text else 0
    if receipt.cut > covered:
        yield Part(covered + 1, receipt.cut, "history", "dropped", _why_cut(receipt), 0)
    for record in left_out:
        if (tag := tag_of(record.event)) in SENT:
            yield Part(record.seq, record.seq, tag, "dropped", "past_tools=False", 0)


def _fate(record: Record, contents: Contents, stripped: bool) -> tuple[Fate, str]:
    if isinstance(record.event, Damaged):
        return "dropped", "damaged"
    if isinstance(record.event, Erased):
        return "dropped", "erased"
    if record.seq in contents.shortened:
        return "shortened", "bulky output"
    if stripped:
        return "shortened", "its thinking was signed for another start"
    if record in contents.opening:
        return "kept", "instructions"
    return "kept", "opens the run that was cut" if record is contents.pin else "recent"


def _place(part: Part, prompt: set[int], current: Sequence[Record]) -> tuple[int, float]:
    """Where a part comes in the request."""
    if part.kind == "recalled":
        return 3, current[0].seq - 0.5 if current else 0
    if part.kind in ("notes", "history"):
        return (1 if part.kind == "notes" else 2), part.first or 0
    return (0 if part.first in prompt else 3), part.first or 0
