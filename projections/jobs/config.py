"""From a table of jobs, or a TOML file that holds one, to checked specs."""

import os
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from kernel.errors import InvalidInput, NotFound

from .job_table import JobTable, choices
from .kinds import KINDS, Work, own_function
from .ledger import Timing

_LONGEST_NAME = 100
_LARGEST_FILE = 1 << 20
_EXAMPLE = '[jobs.refresh] with every = "1m"'


class JobSpec(Struct, frozen=True):
    name: str
    timing: Timing
    work: Work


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
    settings = JobTable(name, table, folder)
    kind = table.get("job", name)
    if isinstance(kind, str) and kind in KINDS:
        work = KINDS[kind](settings)
    elif "job" not in table:
        raise InvalidInput(
            f"jobs.{name}: no built-in job has this name. {choices(name, KINDS)} "
            'For your own, add job = "module:function".'
        )
    elif isinstance(kind, str) and ":" not in kind and "." not in kind:
        raise settings.wrong(
            "job", f'{kind!r} is neither built in nor "module:function". {choices(kind, KINDS)}'
        )
    else:
        work = own_function(settings)
    return JobSpec(name, settings.timing(), work)
