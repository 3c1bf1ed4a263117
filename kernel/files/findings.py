"""What an import has to tell: its counts, what it left out, and its warnings."""

from msgspec import Struct

from ..errors import InvalidInput

_MOST_LISTED = 10_000


class Skipped(Struct, frozen=True):
    """Something that was left out: its `file`, its `line` (None for the whole file), and why.

    `column` is where it begins, if something else comes before it on that line.
    """

    file: str
    line: int | None
    reason: str
    column: int | None = None

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}, line {self.line}"
        place += f", column {self.column}" if self.column else ""
        return f"{place}: {self.reason}"


class Imported(Struct):
    """What an import did.

    It added `events` to `sessions` sessions, whose ids are `names`, and wrote `notes` notes.
    `known` conversations were in the log already.
    """

    sessions: int = 0
    events: int = 0
    notes: int = 0
    known: int = 0
    names: list[str] = []
    skipped: list[Skipped] = []
    warnings: list[str] = []


class Findings:
    """The losses and warnings of one file. Readers add one to `read` for each good entry.

    `lost` counts the entries that were left out whole, and `foreign` those of them that are sound
    JSON objects. A `recognised` file is a known product's, which may hold nothing but bookkeeping.
    """

    def __init__(self, file: str) -> None:
        self.file = file
        self.read = 0
        self.lost = self.foreign = 0
        self.recognised = False
        self.warnings: list[str] = []
        self._skipped: list[Skipped] = []
        self._garbled: dict[int, Skipped] = {}
        self._unlisted = 0

    def lose(self, line: int | None, reason: str, last: int = 0, column: int | None = None) -> None:
        """Something that begins on `line`, and may go on through `last`, is left out."""
        self.lost += 1
        if line is not None:
            for covered in range(line, max(line, last) + 1) if self._garbled else ():
                self._garbled.pop(covered, None)
            reason += f" (through line {last})" if last > line else ""
        if len(self._skipped) < _MOST_LISTED:
            self._skipped.append(Skipped(self.file, line, reason, column))
        elif self.read:
            self._unlisted += 1
        else:
            raise InvalidInput(f"its first {_MOST_LISTED:,} entries are all unreadable")

    def lose_part(self, line: int | None, what: str, column: int | None = None) -> None:
        """A part of an entry is left out, and the rest is kept."""
        if len(self._skipped) < _MOST_LISTED:
            self._skipped.append(Skipped(self.file, line, what, column))
        else:
            self._unlisted += 1

    def garble(self, line: int) -> None:
        """The line had bytes that mean nothing. That is worth telling only if it is kept."""
        if len(self._garbled) < _MOST_LISTED:
            reason = "bytes that are not text; \ufffd stands in for them"
            self._garbled[line] = Skipped(self.file, line, reason)
        else:
            self._unlisted += 1

    def warn(self, text: str) -> None:
        self.warnings.append(f"{self.file}: {text}")

    def skipped(self) -> list[Skipped]:
        listed = sorted([*self._skipped, *self._garbled.values()], key=lambda loss: loss.line or 0)
        if self._unlisted:
            listed.append(Skipped(self.file, None, f"{self._unlisted:,} more were left out"))
        return listed
