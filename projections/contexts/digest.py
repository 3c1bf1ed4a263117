"""The digest of what is sent, and what it tells about signed thinking.

The digest runs through the request from its start. Where it reaches a reply with the value that
the reply's receipt holds, all that precedes the reply is as the model saw it.

The start of a request, with its tokens, digest and messages, kept for the next request.

One request usually repeats the one before it. So only what follows the kept start is worked out.
"""

from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from itertools import groupby
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from kernel import receipts_v1 as first_release
from kernel.events import (
    RECEIPT_VERSION,
    Damaged,
    Done,
    Erased,
    Event,
    Failure,
    Record,
    Reply,
    UserTurn,
)
from kernel.formats import without_reasoning
from kernel.formats.providers import ChatMessages
from kernel.formats.turns import Said
from kernel.journal.journal import Journal
from kernel.journal.view import View
from kernel.redaction.sealing import keyed
from kernel.store.codec import dump

from ..conversation import Arrangement, arrange
from .tokens import Count, answered_by, costs

_NEARBY = 256


def salts_of(journal: Journal, records: Iterable[Record]) -> dict[tuple[str, int], bytes]:
    """The records' salts, by session and seq. An erased one has none."""
    places = sorted({(record.session, record.seq) for record in records if record.seq})
    salts: dict[tuple[str, int], bytes] = {}
    for (session, _), near in groupby(places, lambda place: (place[0], place[1] // _NEARBY)):
        seqs = [seq for _, seq in near]
        found = journal.store.salts(session, seqs[0] - 1, seqs[-1])
        salts |= {(session, seq): keyed(found.get(seq) or b"") for seq in seqs}
    return salts


class Digest:
    """The digest of a request's start. It is never changed: `after` gives a longer one."""

    def __init__(self) -> None:
        self.hash = sha256()

    def text(self, version: int) -> str:
        """As a receipt of this version holds it.

        The first release knows of no versions, so a later receipt's digest must never match there.
        """
        if version == first_release.VERSION:
            return self.hash.hexdigest()[:32]
        return sha256(self.hash.digest() + b"%d" % version).hexdigest()[:32]

    def after(
        self,
        arranged: Arrangement,
        salts: Mapping[int, bytes],
        stand_ins: Mapping[int, bytes],
        whole_upto: int,
    ) -> tuple["Digest", dict[int, Reply]]:
        """The digest with these turns, and the replies that have to lose their thinking, by seq.

        `stand_ins` are digested in place of the events with those `id`s. A reply with no receipt
        is taken to have seen the plain history. This request equals that only through seq
        `whole_upto`, so a later such reply loses its thinking.
        """
        digest, stripped = Digest(), dict[int, Reply]()
        digest.hash = self.hash.copy()

        def add(seq: int, event: Event) -> None:
            data = stand_ins.get(id(event)) or salts.get(seq, b"") + dump(event)
            digest.hash.update(len(data).to_bytes(8) + data)

        for turn in [*([arranged.opening] if arranged.opening else []), *arranged.turns]:
            if isinstance(turn, Said):
                add(turn.seq, turn.event)
                continue
            for spoken in turn.spoken:
                reply = spoken.event
                if reply.wire and reply.wire.format == "anthropic":
                    holds = spoken.seq <= whole_upto
                    if receipt := reply.receipt:
                        holds = receipt.digest == digest.text(receipt.version)
                    if not holds and (bare := without_reasoning(reply)) != reply:
                        stripped[spoken.seq] = reply = bare
                add(spoken.seq, reply)
                for call in spoken.calls:
                    add(call.seq, call.event)
            for answer in turn.answers:
                add(answer.seq, answer.event)
        return digest, stripped


_LOST = {Erased, Damaged}
_UNSENT = {Done, Failure}


class Prefix(Struct):
    """The first records of a request, as they were `given` and as they are `sent`.

    They differ where a reply had to lose its thinking. `last` is the highest seq of a reply among
    them. `rendered` is how many of them have been made into messages so far, and those messages.
    """

    given: list[Record]
    sent: list[Record]
    tokens: int
    digest: Digest
    last: int = 0
    rendered: tuple[int, ChatMessages] = (0, ChatMessages())

    def chat_messages(self, records: Sequence[Record]) -> list[dict[str, Any]]:
        """The OpenAI chat messages of `records`, which begin with the ones that are `sent`."""
        count, messages = self.rendered
        if count < len(self.sent):
            messages = _rendered(messages, self.sent[count:])
            self.rendered = len(self.sent), messages
        rest = records[len(self.sent) :]
        return (_rendered(messages, rest) if rest else messages).copy()


def whole_and_start(
    view: View,
    records: list[Record],
    lasting: int,
    stand_ins: Mapping[int, bytes],
    whole_upto: int,
    count: Count,
    key: object,
    version: int,
) -> tuple[Prefix, Prefix]:
    """All of `records` worked out, and the start of them that is kept.

    Only the first `lasting` may be in the next request too. `key` stands for all else that their
    digest and tokens depend on. See `Digest.after` for `stand_ins` and `whole_upto`.
    """
    whole_upto = min([whole_upto, *(r.seq for r in records if type(r.event) in _LOST)])
    start = Prefix([], [], 0, Digest())
    if kept := view.derived.get("prefix"):
        its_key, its_whole_upto, prefix = kept
        size, same_past = len(prefix.given), min(whole_upto, prefix.last) == its_whole_upto
        continues = size <= lasting and _begins_message(records[size:])
        if its_key == key and same_past and continues and records[:size] == prefix.given:
            start = prefix
        else:
            view.derived.pop("prefix", None)
    size = len(start.given)
    salts = {seq: salt for (_, seq), salt in salts_of(view.journal, records[size:]).items()}

    def extended(prefix: Prefix, part: list[Record], arranged: Arrangement) -> Prefix:
        digest, stripped = prefix.digest.after(arranged, salts, stand_ins, whole_upto)
        sent = [replace(r, event=stripped[r.seq]) if r.seq in stripped else r for r in part]
        last = max([prefix.last, *(r.seq for r in part if type(r.event) is Reply)])
        tokens = prefix.tokens + sum(costs(sent, count))
        given, sent = prefix.given + part, prefix.sent + sent
        return Prefix(given, sent, tokens, digest, last, prefix.rendered)

    # Usually all of it lasts. If not, the part that is kept ends where a message begins.
    ends = range(lasting, size, -1)
    if end := next((at for at in ends if _begins_message(records[at:])), None):
        part = records[size:end]
        arranged = arrange(part, repair=True, version=version)
        if _stands_alone(part, arranged):
            start, size = extended(start, part, arranged), end
            view.derived["prefix"] = key, min(whole_upto, start.last), start
    if rest := records[size:]:
        return extended(start, rest, arrange(rest, repair=True, version=version)), start
    return start, start


def _stands_alone(part: list[Record], arranged: Arrangement) -> bool:
    """Whether no later record can change how these are sent."""
    if any(repair.kind == "unanswered_call" for repair in arranged.repairs):
        return False
    return not any((answered_by(record.event) or 0) > record.seq for record in part)


def _begins_message(rest: list[Record]) -> bool:
    """Whether the `rest` of a request leaves the last message before it as it is."""
    kind = next((type(r.event) for r in rest if type(r.event) not in _UNSENT), UserTurn)
    return kind is UserTurn or kind is Reply


def _rendered(before: ChatMessages, records: Sequence[Record]) -> ChatMessages:
    arranged = arrange(records, repair=True, version=RECEIPT_VERSION)
    return before.followed_by([*filter(None, [arranged.opening]), *arranged.turns])
