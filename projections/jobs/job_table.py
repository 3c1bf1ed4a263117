"""One job's table, read key by key, so that whatever is wrong is refused by its key."""

import os
import pkgutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from cronsim import CronSimError

from kernel.errors import InvalidInput, LimitExceeded
from kernel.inputs import seconds_in, zone

from .ledger import Cron, Every, Timing

_SHORTEST, _LONGEST = 0.01, 3650 * 86_400
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def choices(word: object, known: Collection[str]) -> str:
    near = get_close_matches(str(word), known, 1)
    return f'Did you mean "{near[0]}"?' if near else f"Use one of: {', '.join(known)}."


class JobTable:
    """Relative paths in `table` start from `folder`."""

    def __init__(self, name: str, table: Mapping[str, Any], folder: Path) -> None:
        self.name, self.table, self.folder = name, table, folder

    def wrong(self, key: str, problem: str) -> InvalidInput:
        return InvalidInput(f"jobs.{self.name}.{key}: {problem}")

    @contextmanager
    def checking(self, key: str) -> Iterator[None]:
        """Names the key in the refusal of a check that is made elsewhere."""
        try:
            yield
        except (InvalidInput, LimitExceeded) as error:
            raise self.wrong(key, str(error)) from None

    def allow(self, *keys: str) -> None:
        known = ("every", "cron", "timezone", "job", *keys)
        for key in self.table:
            if key not in known:
                raise self.wrong(key, f"this job has no such key. {choices(key, known)}")

    def count(self, key: str, default: int, least: int) -> int:
        number = self.table.get(key, default)
        if type(number) is not int or not least <= number < 2**63:
            raise self.wrong(key, f"{number!r} is not a whole number from {least} up.")
        return number

    def path(self, key: str, default: str) -> Path:
        value = self.table.get(key, default)
        name = os.fspath(value) if isinstance(value, str | os.PathLike) else None
        if not isinstance(name, str) or not name or "\0" in name or "://" in name:
            raise self.wrong(key, f'{value!r} is not a path. Give one such as "{default}".')
        return self.folder / os.path.expanduser(name)

    def function(self, key: str) -> Callable[..., Any]:
        """A callable, or the one that "module:function" names."""
        value = found = self.table[key]
        if isinstance(value, str):
            try:
                found = pkgutil.resolve_name(value)
            except (Exception, SystemExit) as error:
                cause = f"{type(error).__name__}: {error}"
                raise self.wrong(
                    key, f'cannot import {value!r} ({cause}). Give "module:function".'
                ) from error
        if not callable(found):
            raise self.wrong(key, f'{value!r} is not a function. Give one, or "module:function".')
        return found  # type: ignore[no-any-return]

    def timing(self) -> Timing:
        if ("every" in self.table) == ("cron" in self.table):
            raise InvalidInput(
                f"jobs.{self.name}: give either every or cron, "
                'such as every = "15m" or cron = "0 3 * * *".'
            )
        return self._every() if "every" in self.table else self._cron()

    def _every(self) -> Every:
        value = self.table["every"]
        if (seconds := seconds_in(value) if isinstance(value, str) else None) is None:
            raise self.wrong(
                "every", f'{value!r} is not an interval. Give "30s", "15m", "6h", "1d" or "2w".'
            )
        if not _SHORTEST <= seconds <= _LONGEST:
            raise self.wrong("every", f'{value!r} is not from "0.01s" to "3650d".')
        if "timezone" in self.table:
            raise self.wrong("timezone", "an interval has no time zone. Remove it, or use cron.")
        return Every(str(value).strip().lower(), seconds)

    def _cron(self) -> Cron:
        value, tz = self.table["cron"], self.table.get("timezone", "UTC")
        with self.checking("timezone"):
            zone(str(tz))
        fields = _NICKNAMES.get(value.strip(), value).split() if isinstance(value, str) else []
        cron, problem = Cron(" ".join(fields), str(tz)), "not five fields"
        try:
            if len(fields) == 5:
                cron.first(datetime.now(UTC))
                return cron
        except (CronSimError, ValueError) as error:
            problem = str(error).lower()
        except StopIteration:
            problem = "no such day ever comes"
        raise self.wrong(
            "cron",
            f"{value!r} cannot be used ({problem}). Give minute, hour, day, month and weekday, "
            'such as "0 9 * * 1-5".',
        )
