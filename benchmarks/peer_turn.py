"""A whole turn, beside the same turn in two frameworks and in DBOS, each on its own SQLite store.

Each framework is also timed with its store in memory, which leaves its own share of the turn.
"""

import asyncio
import json
import sqlite3
import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path

from agents import Agent, FunctionTool, RunConfig, Runner, SessionSettings, SQLiteSession
from agents.testing import ScriptedModel, assistant_message, function_call
from dbos import DBOS
from langchain_core.messages import RemoveMessage
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph

import kernel
import projections

from . import harness
from .harness import interleave, scratch, timed
from .turn import WARM_UP, Turn, airline_turns, play

Play = Callable[[Turn], object]


@contextmanager
def ours(path: Path | str, window: int) -> Iterator[Play]:
    with kernel.open(path) as log:
        yield partial(play, log)


@contextmanager
def agents_sdk(path: Path | str, window: int) -> Iterator[Play]:
    session = SQLiteSession("support", path, session_settings=SessionSettings(limit=window))
    config = RunConfig(tracing_disabled=True)

    async def one(turn: Turn) -> None:
        async def answer(*_: object) -> str:
            return turn.output

        call = turn.call["tool_calls"][0]
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        asked = function_call(name, arguments, call_id=f"call-{next(numbers)}")
        model = ScriptedModel([[asked], [assistant_message(turn.answer["content"])]])
        tool = FunctionTool(name, "", {}, answer, strict_json_schema=False)
        agent = Agent("Support", model=model, tools=[tool])
        await Runner.run(agent, turn.question, session=session, run_config=config)

    numbers = iter(range(10**9))
    with closing(session), asyncio.Runner() as runner:
        yield lambda turn: runner.run(one(turn))


@contextmanager
def langgraph(path: Path | str, window: int) -> Iterator[Play]:
    script: list[object] = []

    def model(state: MessagesState) -> dict[str, object]:
        old = [RemoveMessage(id=message.id) for message in state["messages"][:-window]]
        return {"messages": [*old, script.pop(0)]}

    def tools(state: MessagesState) -> dict[str, object]:
        id = state["messages"][-1].tool_calls[0]["id"]
        return {"messages": [{"role": "tool", "content": script.pop(0), "tool_call_id": id}]}

    def one(turn: Turn) -> None:
        script[:] = [turn.call | {"content": ""}, turn.output, turn.answer]
        question = {"messages": [{"role": "user", "content": turn.question}]}
        compiled.invoke(question, {"configurable": {"thread_id": "support"}})
        assert not script

    graph = StateGraph(MessagesState).add_node(model).add_node(tools).add_edge(START, "model")
    graph.add_conditional_edges("model", lambda s: "tools" if s["messages"][-1].tool_calls else END)
    with closing(sqlite3.connect(path, check_same_thread=False)) as database:
        compiled = graph.add_edge("tools", "model").compile(checkpointer=SqliteSaver(database))
        yield one


@contextmanager
def dbos(path: Path, window: int) -> Iterator[Play]:
    """A workflow of three steps. It keeps no history and builds no context, which flatters it."""
    script: list[object] = []
    DBOS(
        config={
            "name": "support",
            "system_database_url": f"sqlite:///{path}",
            "log_level": "ERROR",
            "enable_otlp": False,
        }
    )

    @DBOS.step()
    def step() -> object:
        return script.pop(0)

    @DBOS.workflow()
    def workflow(question: str) -> None:
        for _ in ("model", "tool", "model"):
            step()

    def one(turn: Turn) -> None:
        script[:] = [turn.call, turn.output, turn.answer]
        workflow(turn.question)
        assert not script

    DBOS.launch()
    try:
        yield one
    finally:
        DBOS.destroy(destroy_registry=True)


def dbos_with_wal(path: Path, window: int) -> AbstractContextManager[Play]:
    """DBOS leaves a new file in SQLite's slower journal mode, but keeps WAL if the file has it."""
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode=WAL")
    return dbos(path, window)


def our_window(turns: list[Turn]) -> int:
    """The mean number of messages that fit our budget."""
    sizes = []
    with kernel.open(":memory:") as log:
        for turn in turns:
            play(log, turn)
            context = projections.context(log.session("support"), budget=8000)
            sizes.append(len(context.to("openai")["messages"]))
    return round(statistics.mean(sizes[WARM_UP:]))


def main(quick: bool) -> None:
    turns, disk = airline_turns(60 if quick else 200), {}
    window = our_window(turns)

    def mean_ms(contender: Callable[..., object], on_disk: bool) -> float:
        with scratch() as folder:
            with contender(folder / "store" if on_disk else ":memory:", window) as one:
                times = [timed(partial(one, turn)) for turn in turns]
            if on_disk:
                disk[contender.__name__] = sum(f.stat().st_size for f in folder.iterdir()) / 1e6
        return statistics.mean(times[WARM_UP:]) * 1000

    contenders = {
        f"{contender.__name__}{'' if on_disk else ', in memory'}": partial(
            mean_ms, contender, on_disk
        )
        for contender in (ours, agents_sdk, langgraph)
        for on_disk in (True, False)
    } | {each.__name__: partial(mean_ms, each, True) for each in (dbos, dbos_with_wal)}
    print(f"Mean of {len(turns) - WARM_UP} turns, with a window of {window} messages")
    figures = interleave(contenders, 1 if quick else 5)
    for name, f in figures.items():
        ratio = f.median / figures["ours"].median
        print(f"  {name:<24}{f.median:6.2f} ms ({f.low:.2f} to {f.high:.2f})  {ratio:.2f}x")
    print("MB on disk:", json.dumps({name: round(size, 2) for name, size in disk.items()}))


if __name__ == "__main__":
    main(harness.quick())
