"""What a reply remembers of the context that it answered."""

from msgspec import Struct


class Receipt(Struct, frozen=True, omit_defaults=True):
    """Enough to rebuild a context from the log, which had reached seq `seen`. It holds no text.

    The history after seq `cut` was sent, behind the user turn at seq `turn` if the cut fell
    inside a run. `summary` is the seq of the summary that stood for the rest, or 0 for the one
    stored with this reply. `shortened` pairs a seq with the estimated tokens left of its event,
    and `summary_length` says the same of the summary. `notes` are seqs by session, and `recalled`
    gives session, seq, and the start and end of an excerpt. `digest` is keyed with the salts of
    the events that were sent, so it gives nothing away once one of them is erased.
    """

    seen: int
    digest: str = ""
    tokens: int = 0
    budget: int | None = None
    turns: int | None = None
    past_tools: bool = True
    cut: int = 0
    turn: int | None = None
    summary: int | None = None
    summary_length: int | None = None
    shortened: tuple[tuple[int, int], ...] = ()
    notes: tuple[tuple[str, tuple[int, ...]], ...] = ()
    notes_left_out: int = 0
    recalled: tuple[tuple[str, int, int, int], ...] = ()
