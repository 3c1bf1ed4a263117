"""The digest of what is sent, and what it tells about signed thinking.

The digest runs through the request from its start. Where it reaches a reply with the value that
the reply's receipt holds, all that precedes the reply is as the model saw it.
"""

from collections.abc import Iterable, Mapping
from hashlib import sha256
from itertools import groupby

from kernel import first_release
from kernel.events import Event, Record, Reply
from kernel.formats import without_reasoning
from kernel.formats.turns import Said
from kernel.journal.journal import Journal
from kernel.redaction.sealing import keyed
from kernel.store.codec import dump

from ..arrangement import Arrangement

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
