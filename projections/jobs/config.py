"""From a table of jobs, or a TOML file that holds one, to checked specs.

Whatever is wrong is refused by its place, as in `jobs.compact.over`, before any job runs.
"""

import os
import pkgutil
import re
import sys
import tomllib
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import msgspec
from cronsim import CronSimError
from msgspec import Struct

from kernel.errors import InvalidInput, NotFound
from kernel.inputs import seconds_in, zone

from .kinds import KINDS, Kind, OwnFunction, checking, wrong
from .ledger import Cron, Every, Timing

_LONGEST_NAME = 100
_LARGEST_FILE = 1 << 20
_EXAMPLE = '[jobs.refresh] with every = "1m"'
_COMMON_KEYS = ("every", "cron", "timezone", "job")
# What follows the refusal of a key that is missing, or has a value of the wrong type.
_ADVICE = {
    "before": 'before = "90d" erases sessions idle that long.',
    "handler": 'Give your loop, such as "app:serve".',
    "to": 'Give a list of Apprise\'s URLs, such as ["slack://..."].',
    "pause": 'Give an interval such as "30s".',
    "tags": 'Give a table, such as { prompt = "v7" }.',
    "scores": "Give a table, such as { thumbs = -1 }.",
    "out": 'Give one such as "report.html".',
    "path": 'Give one such as "backups".',
}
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


class JobSpec(Struct, frozen=True):
    name: str
    timing: Timing
    kind: Kind


def specs_of(jobs: object, folder: Path) -> list[JobSpec]:
    """Relative paths start from `folder`."""
    if not isinstance(jobs, Mapping) or not jobs:
        raise InvalidInput(f"jobs: give a table for each job, by name, such as {_EXAMPLE}.")
    return [_spec(name, table, folder) for name, table in jobs.items()]


def read_specs(path: Path) -> list[JobSpec]:
    """Paths and modules that the file names are looked for beside it, wherever we were started."""
    path = Path(os.path.expanduser(path))
    config = _read(path)
    folder = path.absolute().parent
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        for key in config:
            if key != "jobs":
                raise InvalidInput(f"{key}: there is no such key. The file holds only [jobs.NAME].")
        return specs_of(config.get("jobs"), folder)
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from error


def _read(path: Path) -> dict[str, object]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except FileNotFoundError:
        raise NotFound(
            f"There is no {path}. Write one that holds, say, {_EXAMPLE}, or name it with --config."
        ) from None
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}. Check --config.") from None
    if len(data) > _LARGEST_FILE:
        raise InvalidInput(f"{path} is over 1 MiB, too large for a config. Check --config.")
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path} is not TOML in UTF-8: {error}. Correct it.") from None


def _spec(name: object, table: object, folder: Path) -> JobSpec:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
        raise InvalidInput(f"jobs.{name!r}: a name is 1 to {_LONGEST_NAME} printable characters.")
    if callable(table):
        raise InvalidInput(f'jobs.{name}: say when it runs: {{"job": function, "every": "15m"}}.')
    if not isinstance(table, Mapping):
        raise InvalidInput(f"jobs.{name}: a job is a table, such as {_EXAMPLE}.")
    kind = table.get("job", name)
    is_built_in = isinstance(kind, str) and kind in KINDS
    if not (is_built_in or "job" in table):
        raise InvalidInput(
            f"jobs.{name}: no built-in job has this name. {_choices(name, KINDS)} "
            'For your own, add job = "module:function".'
        )
    own = {str(key): value for key, value in table.items() if key not in _COMMON_KEYS}
    try:
        work = _converted(own, KINDS[kind]) if is_built_in else _own_function(kind, own)
        work.prepare(folder)
        if ("every" in table) != ("cron" in table):
            return JobSpec(name, _every(table) if "every" in table else _cron(table), work)
    except InvalidInput as error:
        raise InvalidInput(f"jobs.{name}.{error}") from error.__cause__
    raise InvalidInput(
        f'jobs.{name}: give either every or cron, such as every = "15m" or cron = "0 3 * * *".'
    )


def _own_function(job: object, keys: dict[str, Any]) -> Kind:
    if isinstance(job, str) and ":" not in job and "." not in job:
        raise wrong(
            "job", f'{job!r} is neither built in nor "module:function". {_choices(job, KINDS)}'
        )
    # It goes first, since a mistyped built-in job would otherwise be blamed on its keys.
    return _converted({"job": job, **keys}, OwnFunction)


def _converted(keys: dict[str, Any], kind: type[Kind]) -> Kind:
    try:
        return msgspec.convert(keys, kind, dec_hook=_path_or_function)
    except msgspec.ValidationError as error:
        # msgspec names the key only in its message.
        said = str(error)
        if named := re.fullmatch(r"Object contains unknown field `(.*)`", said, re.DOTALL):
            known = dict.fromkeys((*_COMMON_KEYS, *kind.__struct_fields__))
            problem = f"this job has no such key. {_choices(named[1], known)}"
            raise wrong(named[1], problem) from None
        if named := re.fullmatch(r"Object missing required field `(.*)`", said):
            key, problem = named[1], "it is required"
        else:
            problem, _, place = said.replace(" | null`", "`").rpartition(" - at ")
            key = re.findall(r"\$\.(\w+)", place)[0]
        advice = "" if ". Give " in problem else _ADVICE.get(key, "")
        raise wrong(key, f"{problem}. {advice}".strip()) from error


def _path_or_function(wanted: type, value: object) -> object:
    """The values that msgspec cannot convert. It adds the key to a `ValueError`."""
    if wanted is Path:
        name = os.fspath(value) if isinstance(value, str | os.PathLike) else None
        if not isinstance(name, str) or not name or "\0" in name or "://" in name:
            raise ValueError(f"{value!r} is not a path")
        return Path(os.path.expanduser(name))
    try:
        function = pkgutil.resolve_name(value) if isinstance(value, str) else value
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f'cannot import {value!r} ({cause}). Give "module:function"') from error
    if not callable(function):
        raise ValueError(f'{value!r} is not a function. Give one, or "module:function"')
    return function


def _every(table: Mapping[str, Any]) -> Every:
    value = table["every"]
    if not isinstance(value, str) or (seconds := seconds_in(value)) is None:
        raise wrong(
            "every", f'{value!r} is not an interval. Give "30s", "15m", "6h", "1d" or "2w".'
        )
    if not _SHORTEST <= seconds <= _LONGEST:
        raise wrong("every", f'{value!r} is not from "0.01s" to "3650d".')
    if "timezone" in table:
        raise wrong("timezone", "an interval has no time zone. Remove it, or use cron.")
    return Every(value.strip().lower(), seconds)


def _cron(table: Mapping[str, Any]) -> Cron:
    value, tz = table["cron"], str(table.get("timezone", "UTC"))
    with checking("timezone"):
        zone(tz)
    fields = _NICKNAMES.get(value.strip(), value).split() if isinstance(value, str) else []
    cron, problem = Cron(" ".join(fields), tz), "not five fields"
    try:
        if len(fields) == 5:
            cron.first(datetime.now(UTC))
            return cron
    except (CronSimError, ValueError) as error:
        problem = str(error).lower()
    except StopIteration:
        problem = "no such day ever comes"
    raise wrong(
        "cron",
        f"{value!r} cannot be used ({problem}). Give minute, hour, day, month and weekday, "
        'such as "0 9 * * 1-5".',
    )


def _choices(word: str, known: Collection[str]) -> str:
    near = get_close_matches(word, known, 1)
    return f'Did you mean "{near[0]}"?' if near else f"Use one of: {', '.join(known)}."
