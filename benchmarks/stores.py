"""The kernel, the floor and the peers behind one interface, each through its public API."""

import asyncio
import json
import os
import sqlite3
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import msgspec
from agents import SQLiteSession
from eventsourcing.application import Application
from eventsourcing.domain import DomainEvent, datetime_now_with_tzinfo
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.sqlite import SqliteSaver

import kernel

Messages = list[dict[str, str]]


class Contender:
    """`append` commits each batch before it takes the next. `sync` is "full" or "normal"."""

    def __init__(self, path: Path, sync: str) -> None: ...
    def append(self, session: str, batches: list[Messages]) -> None: ...
    def read(self, session: str, last: int | None = None, times: int = 1) -> int: ...
    def close(self) -> None: ...


class Kernel(Contender):
    def __init__(self, path, sync):
        self.log = kernel.open(path, durability=sync)

    def append(self, session, batches):
        chat = self.log.session(session)
        kinds = {"user": kernel.UserTurn, "assistant": kernel.Reply}
        for batch in batches:
            chat.append(*[kinds[message["role"]](message["content"]) for message in batch])

    def read(self, session, last=None, times=1):
        chat = self.log.session(session)
        return sum(len(list(chat.events(last=last))) for _ in range(times))

    def close(self):
        self.log.close()


class Floor(Contender):
    """Raw sqlite3 and msgspec: one table, one index, no guarantees."""

    def __init__(self, path, sync):
        self.db = sqlite3.connect(path, isolation_level=None)
        self.db.executescript(
            f"PRAGMA journal_mode=WAL; PRAGMA synchronous={sync}; PRAGMA fullfsync=ON;"
            "CREATE TABLE events (id INTEGER PRIMARY KEY, session TEXT, body BLOB);"
            "CREATE INDEX by_session ON events (session, id)"
        )

    def append(self, session, batches):
        insert, encode = "INSERT INTO events (session, body) VALUES (?, ?)", msgspec.json.encode
        for batch in batches:
            if len(batch) == 1:
                self.db.execute(insert, (session, encode(batch[0])))
                continue
            self.db.execute("BEGIN")
            self.db.executemany(insert, [(session, encode(message)) for message in batch])
            self.db.execute("COMMIT")

    def read(self, session, last=None, times=1):
        query = "SELECT body FROM events WHERE session = ? ORDER BY id"
        query += f" DESC LIMIT {last}" if last else ""
        decode = msgspec.json.decode
        return sum(
            len([decode(body) for (body,) in self.db.execute(query, (session,))])
            for _ in range(times)
        )

    def close(self):
        self.db.close()


class OpenAI(Contender):
    def __init__(self, path, sync):
        class Session(SQLiteSession):
            @staticmethod
            def _configure_connection(connection):
                SQLiteSession._configure_connection(connection)  # noqa: SLF001
                connection.executescript(f"PRAGMA synchronous={sync}; PRAGMA fullfsync=ON")

        self.make, self.sessions = lambda name: Session(name, path), {}
        self.runner = asyncio.Runner()
        self.runner.get_loop().set_default_executor(ThreadPoolExecutor(1))

    def append(self, session, batches):
        async def add():
            for batch in batches:
                await self.sessions[session].add_items(batch)

        self.sessions[session] = self.make(session)
        self.runner.run(add())

    def read(self, session, last=None, times=1):
        async def get():
            return sum([len(await self.sessions[session].get_items(last)) for _ in range(times)])

        return self.runner.run(get())

    def close(self):
        for session in self.sessions.values():
            session.close()
        self.runner.close()


@dataclass(frozen=True, kw_only=True)
class Said(DomainEvent):
    role: str
    content: str


class Eventsourcing(Contender):
    def __init__(self, path, sync):
        self.app = Application(
            {"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": str(path)}
        )
        with self.app.recorder.datastore.get_connection(commit=True) as connection:
            connection.cursor().execute(f"PRAGMA synchronous={sync}")
            connection.cursor().execute("PRAGMA fullfsync=ON")

    def append(self, session, batches):
        id, version = uuid.uuid5(uuid.NAMESPACE_OID, session), 0
        for batch in batches:
            now = datetime_now_with_tzinfo()
            self.app.events.put(
                [
                    Said(originator_id=id, originator_version=number, timestamp=now, **message)
                    for number, message in enumerate(batch, version + 1)
                ]
            )
            version += len(batch)

    def read(self, session, last=None, times=1):
        id = uuid.uuid5(uuid.NAMESPACE_OID, session)
        return sum(
            len(list(self.app.events.get(id, desc=bool(last), limit=last))) for _ in range(times)
        )

    def close(self):
        self.app.close()


class LangGraph(Contender):
    """One checkpoint for each append, holding the messages so far, as its graphs write them."""

    def __init__(self, path, sync):
        self.db = sqlite3.connect(path, check_same_thread=False)
        self.saver = SqliteSaver(self.db)
        self.saver.setup()
        self.db.executescript(f"PRAGMA synchronous={sync}; PRAGMA fullfsync=ON")

    def append(self, session, batches):
        config, so_far = {"configurable": {"thread_id": session, "checkpoint_ns": ""}}, []
        for batch in batches:
            so_far += batch
            checkpoint = empty_checkpoint() | {"channel_values": {"messages": so_far}}
            config = self.saver.put(config, checkpoint, {}, {})

    def read(self, session, last=None, times=1):
        config = {"configurable": {"thread_id": session}}
        return sum(
            len(self.saver.get(config)["channel_values"]["messages"][-(last or 0) :])
            for _ in range(times)
        )

    def close(self):
        self.db.close()


class HistoryJSON(Contender):
    """The whole file written again for each append."""

    def __init__(self, path, sync):
        self.path, self.sync = path, sync == "full"

    def append(self, session, batches):
        so_far = []
        for batch in batches:
            so_far += batch
            with open(f"{self.path}-{session}", "w", encoding="utf-8") as file:
                file.write(json.dumps(so_far, ensure_ascii=False))
                file.flush()
                if self.sync:
                    os.fsync(file.fileno())

    def read(self, session, last=None, times=1):
        file = Path(f"{self.path}-{session}")
        return sum(len(json.loads(file.read_bytes())[-(last or 0) :]) for _ in range(times))


CONTENDERS = {
    "kernel": Kernel,
    "floor": Floor,
    "OpenAI SQLiteSession": OpenAI,
    "eventsourcing": Eventsourcing,
    "LangGraph SqliteSaver": LangGraph,
    "history.json": HistoryJSON,
}
# These write and read the whole conversation every time.
REWRITERS = ("LangGraph SqliteSaver", "history.json")
