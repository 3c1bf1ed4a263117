"""How long a new process takes to be of use, against `import agents`."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from . import harness
from .harness import interleave, scratch, timed, verdict

FIRST_APPEND = "import kernel, uuid; kernel.open(f'{uuid.uuid4()}.db').session().user('hi')"


def main(quick: bool) -> None:
    commands = {
        "import agents": [sys.executable, "-c", "import agents"],
        "kernel --help": [Path(sys.executable).with_name("kernel"), "--help"],
        "import kernel and a first append": [sys.executable, "-c", FIRST_APPEND],
    }
    with scratch() as folder:
        run = partial(subprocess.run, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        contenders = {name: partial(timed, partial(run, words)) for name, words in commands.items()}
        figures = interleave(contenders, 3 if quick else 11)
    for name, figure in figures.items():
        print(
            "{}: {:.0f} ms ({:.0f} to {:.0f})".format(
                name, *(s * 1000 for s in vars(figure).values())
            )
        )
    agents, *ours = figures
    for name, target in zip(ours, (3, 1.5), strict=True):
        verdict(
            f"  {agents} / {name}", figures[agents].median / figures[name].median, at_least=target
        )


if __name__ == "__main__":
    main(harness.quick())
