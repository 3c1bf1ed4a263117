"""A throwaway PostgreSQL on loopback, from the installed binaries. A pytest plugin."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest

# Its input ends when we do, however we die, so no server is ever left behind.
_JANITOR = 'read _; "$0" stop -D "$1/data" -m immediate; rm -rf "$1"'
_MEMORY = "/dev/shm"


def binaries():
    """The folder of the server's programs, or None. Debian keeps them off the PATH."""
    found = [Path(path).resolve() for path in filter(None, [shutil.which("initdb")])]
    found += sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)
    return next((path.parent for path in found if path.with_name("postgres").exists()), None)


def why_unavailable():
    if os.name != "posix":
        return "the throwaway PostgreSQL server needs a POSIX system"
    if find_spec("psycopg") is None:
        return 'psycopg is not installed: pip install ".[postgres]"'
    if binaries() is None:
        return "PostgreSQL's server programs are not installed: apt-get install postgresql"
    return None


class Server:
    def __init__(self, folder, fsync):
        self.folder, self.data = folder, folder / "data"
        self.password = secrets.token_hex(12)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"postgresql://tester:{self.password}@127.0.0.1:{self.port}/postgres"
        self.settings = {
            "listen_addresses": "'127.0.0.1'",
            "port": self.port,
            "unix_socket_directories": "''",
            "fsync": "on" if fsync else "off",
            "max_connections": 200,
        }
        # The server refuses to run as root.
        self.process_options = {"cwd": folder, "env": {"PATH": os.defpath, "LC_ALL": "C"}}
        if os.geteuid() == 0:
            self.process_options |= {"user": 65534, "group": 65534, "extra_groups": []}
            os.chown(folder, 65534, 65534)

    def create(self):
        (self.folder / "password").write_text(self.password)
        (self.folder / "password").chmod(0o644)
        options = ["--auth=md5", "--pwfile=password", "--encoding=UTF8", "--no-sync"]
        self.run("initdb", "-D", self.data, "-U", "tester", *options)
        with (self.data / "postgresql.conf").open("a") as file:
            file.writelines(f"{name} = {value}\n" for name, value in self.settings.items())

    def start(self):
        self.run("pg_ctl", "start", "-D", self.data, "-l", self.folder / "server.log")

    def stop(self, mode):
        self.run("pg_ctl", "stop", "-D", self.data, "-m", mode)

    def fresh_url(self):
        return f"{self.url}?schema=log_{secrets.token_hex(6)}"

    def connect(self):
        import psycopg

        return psycopg.connect(self.url, autocommit=True)

    def run(self, program, *arguments):
        command = [binaries() / program, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, **self.process_options)
        if done.returncode:
            log = self.folder / "server.log"
            raise RuntimeError(f"{program}: {done.stderr}{log.read_text() if log.exists() else ''}")
        return done.stdout


@contextmanager
def throwaway(fsync=False):
    """A running server. Without `fsync` it survives its own crash, but not the machine's."""
    # Removing the thousands of files that a test run makes takes seconds on a disk.
    in_memory = not fsync and os.access(_MEMORY, os.W_OK) and shutil.disk_usage(_MEMORY).free > 4e9
    folder = tempfile.mkdtemp(prefix="kernel-postgres-", dir=_MEMORY if in_memory else None)
    server = Server(Path(folder), fsync)
    janitor = subprocess.Popen(
        ["sh", "-c", _JANITOR, binaries() / "pg_ctl", server.folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        **server.process_options,
    )
    try:
        server.create()
        server.start()
        yield server
    finally:
        janitor.communicate(b"\n")


@pytest.fixture(scope="session")
def postgres():
    """This test process's server. A test may restart it, and must leave it running."""
    if reason := why_unavailable():
        (pytest.fail if os.environ.get("KERNEL_REQUIRE_POSTGRES") else pytest.skip)(reason)
    with throwaway() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """Where a new log can go: a schema that does not exist yet."""
    return postgres.fresh_url()
