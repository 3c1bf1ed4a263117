"""The user's program, as the command line names it.

One in Python runs in this process, with the functions that `--tool` names marked. A command that
follows `--` runs behind the relay.
"""

import ast
import io
import os
import re
import runpy
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from .options import flag, option

if TYPE_CHECKING:
    from kernel.capture.relay import Command

ModuleOption = Annotated[bool, flag("-m", "The program is a module, as for python.")]
_TOOL = "Treat the program's function of this name as a @kernel.tool. May be repeated."
ToolOption = Annotated[list[str] | None, option("NAME", _TOOL, "--tool")]

_OURS = [Path(__file__).parents[1] / name for name in ("kernel", "projections", "cli")]
_INSTALLED = re.compile(r"[\\/](?:site|dist)-packages[\\/]")
_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (*_OURS, sysconfig.get_path("stdlib")))


class ProgramLast(TyperCommand):
    """What follows a program is that program's. Options may follow MODULE:FUNCTION."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.allow_interspersed_args = False
        given, _, _ = self.make_parser(ctx).parse_args(list(args))
        # The parser drops a `--`, so look for it just before the program's own words.
        words = given.get("arguments")
        own = 1 + (len(words) if isinstance(words, tuple | list) else 0)
        ctx.meta["relayed"] = args[:-own][-1:] == ["--"]
        name = given.get("program")
        is_function = isinstance(name, str) and ":" in name
        ctx.allow_interspersed_args = is_function and not is_python(name, given.get("module"))
        return super().parse_args(ctx, args)


def is_python(name: Any, is_module: object) -> bool:
    return is_module is True or os.path.isfile(name)


def command_given(ctx: typer.Context, *only_for_python: object) -> "Command | None":
    """The command after `--`, if there is one. With it, none of the other options may be set."""
    if not ctx.meta["relayed"]:
        return None
    if any(only_for_python):
        raise typer.BadParameter(
            "the relay cannot guard a command's tools, so -m, --tool and --resume are for Python "
            "programs. Name one without `--`."
        )
    from kernel.capture.relay import Command

    return Command([ctx.params["program"], *(ctx.params["arguments"] or ())])


class Program:
    """A script or a module, with its arguments. `command` tells it from other programs."""

    def __init__(
        self, name: str, arguments: Sequence[str], *, is_module: bool, tools: Sequence[str]
    ) -> None:
        self._module = name if is_module else None
        self._arguments, self._tools = list(arguments), set(tools)
        # As under Python, `__file__` still names the script after a change of folder.
        self._script = Path(name).absolute()
        self._folder = os.getcwd() if is_module else str(self._script.resolve().parent)
        self.command = [str(self._script), *arguments]
        if not (is_module or self._script.is_file()):
            raise typer.BadParameter(f"File {name!r} does not exist. A command goes after `--`.")
        # A module's own package is the program's code, even if it is installed.
        self._package: list[str] = []
        sys.path.insert(0, self._folder)
        if is_module:
            top = name.partition(".")[0]
            if not (spec := top.isidentifier() and find_spec(top)):
                raise typer.BadParameter(f"No module named {name!r} can be imported from here.")
            self._package = [*(spec.submodule_search_locations or [spec.origin or top])]
        self._require_tools()
        stdin = sys.stdin
        self._piped = cache(lambda: b"" if stdin is None or stdin.isatty() else stdin.buffer.read())

    def run(self) -> None:
        """In this process, so that its input, output and signals need no passing on."""
        from kernel.capture import tool_names

        sys.argv = [str(self._script), *self._arguments]
        earlier = set(threading.enumerate())
        with ExitStack() as ending:
            if self._tools:
                # A reply may ask for one before its module is imported.
                ending.callback(tool_names.difference_update, self._tools - tool_names)
                tool_names.update(self._tools)
                sys.meta_path.insert(0, self)
                ending.callback(sys.meta_path.remove, self)
            ending.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
            ending.callback(_wait_for_its_work, earlier)
            if self._module:
                runpy.run_module(self._module, run_name="__main__", alter_sys=True)
            else:
                main = sys.modules["__main__"] = ModuleType("__main__")
                main.__file__ = path = str(self._script)
                exec(_compiled(self._script.read_bytes(), path, self._tools), vars(main))

    def rerun(self, typed: bytes) -> None:
        """`run`, leaving nothing in its modules or its folder for the next time to find.

        It reads what is piped to the command or, with nothing there, what is `typed`.
        """
        imported, folder, stdin = set(sys.modules), os.getcwd(), sys.stdin
        given = _Input(lambda: self._piped() or typed)
        sys.stdin = io.TextIOWrapper(io.BufferedReader(given), "utf-8")
        try:
            self.run()
        except EOFError:
            pass  # The word that ended a chat was never sent to the model.
        except SystemExit as error:
            if error.code:
                raise
        finally:
            sys.stdin = stdin
            os.chdir(folder)
            for name in sys.modules.keys() - imported:
                if self._is_own(getattr(sys.modules[name], "__dict__", {}).get("__file__")):
                    del sys.modules[name]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """As the first of `sys.meta_path`, it has the program's own modules compiled anew."""
        finders = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (one.find_spec(name, path, target) for one in finders)), None)
        if spec and type(spec.loader) is SourceFileLoader and self._is_own(spec.origin):
            spec.loader = _Marking(name, spec.loader.path, self._tools)
        return spec

    def _is_own(self, path: str | None) -> bool:
        if not isinstance(path, str):
            return False
        is_library = path.startswith(_LIBRARIES) or _INSTALLED.search(path)
        return path.startswith(tuple(self._package)) or not is_library

    def _require_tools(self) -> None:
        """Before it starts, since a mistyped name would leave the real tool unguarded."""
        missing, files = set(self._tools), self._files()
        while missing and (file := next(files, None)):
            source = file.read_text("utf-8", "replace")
            missing -= {*re.findall(r"(?m)^\s*(?:async\s+)?def\s+(\w+)", source)}
        if missing:
            raise typer.BadParameter(
                f"the program's own code has no function named {', '.join(sorted(missing))}.",
                param_hint="--tool",
            )

    def _files(self) -> Iterator[Path]:
        """Its own source, the likeliest first."""
        yield from filter(Path.is_file, [self._script, *map(Path, self._package)])
        for root in dict.fromkeys([*self._package, *map(os.path.abspath, (*sys.path, "."))]):
            for folder, inside, names in os.walk(root):
                is_own = self._is_own(os.path.join(folder, "")) and "pyvenv.cfg" not in names
                inside[:] = [name for name in inside if is_own and name.isidentifier()]
                sources = (Path(folder, name) for name in names if is_own and name.endswith(".py"))
                yield from filter(Path.is_file, sources)


class _Input(io.RawIOBase):
    """Made at the first read, so that a program with no input does not wait for an open pipe."""

    def __init__(self, make: Callable[[], bytes]) -> None:
        self._content = cache(lambda: io.BytesIO(make()))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._content().readinto(buffer)


class _Marking(SourceFileLoader):
    def __init__(self, name: str, path: str, tools: set[str]) -> None:
        super().__init__(name, path)
        self._tools = tools

    def get_code(self, fullname: str) -> CodeType:
        """Python's cache is neither read nor written, so a plain start finds nothing marked."""
        return _compiled(self.get_data(self.path), self.path, self._tools)


def _compiled(source: bytes, path: str, tools: set[str]) -> CodeType:
    tree = ast.parse(source, path)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name in tools:
            if "kernel.tool" in (ast.unparse(d).partition("(")[0] for d in node.decorator_list):
                continue
            mark = ast.parse("__import__('kernel').tool", mode="eval").body
            for part in ast.walk(mark):
                ast.copy_location(part, node)
            node.decorator_list.append(mark)
    return compile(tree, path, "exec", dont_inherit=True)


def report(error: BaseException) -> None:
    """Print the program's exception as Python would, without the frames that started it."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__") != "__main__":
        trace = trace.tb_next
    traceback.print_exception(type(error), error, trace)


def _wait_for_its_work(earlier: set[threading.Thread]) -> None:
    from kernel.capture import pool_jobs

    while (started := [*filter(_is_waited_for, {*threading.enumerate()} - earlier)]) or pool_jobs:
        for thread in started:
            thread.join()
        wait(pool_jobs.copy())


def _is_waited_for(thread: threading.Thread) -> bool:
    """Python waits for threads before it exits. A pool's idle ones would wait for that exit."""
    module = getattr(getattr(thread, "_target", None), "__module__", type(thread).__module__)
    return thread.is_alive() and not (thread.daemon or module.startswith(("concurrent.", "anyio.")))
