"""A program in any language, run as a child process whose model calls come through the relay."""

import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from ..errors import NotFound
from .relay import Relay, upstreams

# The keyboard sends the first three to every process in the foreground. A system has some of these.
_TYPED = ("SIGINT", "SIGQUIT", "SIGBREAK")
_SIGNALS = (*_TYPED, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


class Command:
    """Making one checks that it can be run. `command` tells it from other programs.

    It was `interrupted` if a signal has told it to stop.
    """

    def __init__(self, words: Sequence[str]) -> None:
        # Windows finds `npx.cmd` only by its whole name.
        if not (program := shutil.which(words[0])):
            raise NotFound(f"{words[0]} is not a program that can be run. Check its name and PATH.")
        self._words, self._upstreams = [program, *words[1:]], upstreams()
        self.command, self.interrupted = [os.getcwd(), *words], False

    def run(self, stdin: IO[bytes] | None = None, stdout: int | None = None) -> int:
        """Inside a capture or a rerun. Gives its exit code, or minus the signal that ended it."""
        with Relay(self._upstreams) as relay:
            environment = os.environ | relay.variables | _past_any_proxy()
            # It inherits what we inherited. The files that Python opens are never passed on.
            child = subprocess.Popen(
                self._words, stdin=stdin, stdout=stdout, env=environment, close_fds=False
            )

            def pass_on(number: int) -> None:
                name = signal.Signals(number).name
                self.interrupted |= not name.startswith("SIGUSR")
                if not (name in _TYPED and _shares_the_keyboard()):
                    child.send_signal(number)

            with handling(_SIGNALS, pass_on):
                return child.wait()


@contextmanager
def handling(names: Sequence[str], handler: Callable[[int], object]) -> Iterator[None]:
    """Give `handler` these signals, but for any that is ignored, as under `nohup`."""
    with ExitStack() as restoring:
        for number in (getattr(signal, name) for name in names if hasattr(signal, name)):
            if signal.getsignal(number) is not signal.SIG_IGN:
                before = signal.signal(number, lambda got, _: handler(got))
                restoring.callback(signal.signal, number, before)
        yield


def _shares_the_keyboard() -> bool:
    """If so, the child has had Ctrl+C already, and many programs take a second as "quit now"."""
    if os.name == "nt":
        return True
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _past_any_proxy() -> dict[str, str]:
    """A company's proxy cannot reach this machine's loopback, and must not see the token."""
    given = {name.lower(): value for name, value in os.environ.items() if value}
    exempt = given.get("no_proxy", "")
    if exempt == "*" or not given.keys() & {"http_proxy", "https_proxy", "all_proxy"}:
        return {}
    names = ["NO_PROXY"] if os.name == "nt" else ["NO_PROXY", "no_proxy"]
    return dict.fromkeys(names, f"{exempt},127.0.0.1".lstrip(","))
