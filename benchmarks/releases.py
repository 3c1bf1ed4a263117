"""Running one piece of work on this checkout and on the first release, turn about."""

import io
import os
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .harness import scratch

FIRST_RELEASE = "d9df1042207bdcad08a600bffd4cfae9f2aa26c5"
ROOT = Path(__file__).parents[1]

# Gives the figure that a function of a benchmark returns, from a process of its own.
Runner = Callable[..., float]


@contextmanager
def first_release() -> Iterator[Path]:
    """A folder with its code. It needs this repository's history."""
    command = ["git", "archive", FIRST_RELEASE, "kernel", "projections", "cli"]
    archive = subprocess.run(command, cwd=ROOT, check=True, capture_output=True).stdout
    with scratch() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
        yield folder


@contextmanager
def releases(module: str) -> Iterator[dict[str, Runner]]:
    """A runner for each of the two."""
    with first_release() as first:
        yield {"first release": _runner(module, first), "now": _runner(module, ROOT)}


def _runner(module: str, code: Path) -> Runner:
    def run(function: str, *arguments: object) -> float:
        program = f"import {module} as m; print(m.{function}(*{arguments!r}))"
        environment = os.environ | {"PYTHONPATH": f"{code}{os.pathsep}{ROOT}"}
        command = [sys.executable, "-c", program]
        return float(subprocess.check_output(command, cwd=code, env=environment))

    return run
