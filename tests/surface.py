"""Everything that a program can depend on, one fact a line.

`fixtures/surface.txt` holds what has been promised. `make reference` adds to it and never removes.
"""

import contextlib
import inspect
import io
import json
import shlex
import shutil
import tempfile
from pathlib import Path

from cli.main import run
from tests import reference

FIXTURES = Path(__file__).parent / "fixtures"
PROMISED = FIXTURES / "surface.txt"

# Run in this order on a copy of the frozen log, each with --json.
INVOCATIONS = """
replay support
replay --all
tail
sessions
runs
failures --unbacked
usage --by run
score shop thumbs -1
compare --by day
pending
context shop --budget 500
explain shop 3
search refund
notes
notes add "Invoices are in won." --scope project
export shop --out shop.md
export --out all.jsonl
import all.jsonl
report --out page.html
jobs run --once --config kernel.toml
jobs list --config kernel.toml
compact shop --over 1 --keep 1
settle crashed 2 --output paid
fork shop
verify
backup backup.db
copy log.db copy.db
erase --user kim --yes
recover
"""
# What lies under these keys is the user's data or a provider's format, not our naming.
_NOT_OURS = {"arguments", "data", "output", "scores", "settings", "tags", "wire"}


def current():
    return {*library(), *command_line(), *json_keys()}


def library():
    for name, what in reference.public().items():
        yield name
        if inspect.isclass(what):
            yield from _class(name, what)
        elif callable(what):
            yield from _function(name, what)


def command_line():
    for name, command in reference.commands().items():
        yield f"kernel {name}"
        yield from (f"kernel {name} {flag}" for flag in reference.flags(command))
        arguments = [option for option in command.params if not option.opts[0].startswith("-")]
        yield from (f"kernel {name} <{n}: {a.name}>" for n, a in enumerate(arguments, 1))


def json_keys():
    found = set()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copy(FIXTURES / "format-1.db", "log.db")
        Path("kernel.toml").write_text('[jobs.refresh]\nevery = "15m"\n')
        for line in INVOCATIONS.strip().splitlines():
            words = shlex.split(line)
            out = io.StringIO()
            with contextlib.redirect_stdout(out), contextlib.redirect_stderr(io.StringIO()) as err:
                status = run([*words, "--json", *["--log", "log.db"] * (words[0] != "copy")])
            assert status == 0, (line, err.getvalue())
            for printed in out.getvalue().splitlines():
                found |= {f"kernel {words[0]} --json {k}" for k in _keys(json.loads(printed), "")}
    return found


def promised():
    return set(PROMISED.read_text("utf-8").splitlines())


def extend():
    PROMISED.write_text("".join(f"{line}\n" for line in sorted(promised() | current())))


def _class(name, kind):
    yield from (f"{name}.{field}" for field in reference.fields(kind))
    if issubclass(kind, Exception):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-3])
    elif reference.constructed(name, kind):
        yield from _function(name, kind)
    for member_name, member in reference.members(kind).items():
        yield f"{name}.{member_name}"
        if type(member) is not property:
            yield from _function(f"{name}.{member_name}", member)


def _function(name, function):
    for number, parameter in enumerate(reference.parameters(function), 1):
        place = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{number}: "
        yield f"{name}({place}{parameter.name}{'=' * (parameter.default is not parameter.empty)})"


def _keys(value, path):
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key not in _NOT_OURS:
                yield from _keys(item, f"{path}.{key}")
