"""The disk that a LangGraph conversation takes, here and in LangGraph's own SQLite saver."""

import random
from pathlib import Path
from typing import Any

from langchain_core.messages import AIMessage
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph

import kernel
from kernel.adapters.langgraph import KernelSaver

from . import harness

_WORDS = ["order", "stock", "refund", "the", "of", "is", "shipped", "part", "warehouse", "today"]


def talk(saver: BaseCheckpointSaver[Any], first: int, last: int) -> None:
    """Turns `first` to `last`: a question of 12 words, and an answer of 40."""

    def words(seed: int, count: int) -> str:
        return " ".join(random.Random(seed).choices(_WORDS, k=count))

    def model(state: MessagesState) -> dict[str, Any]:
        return {"messages": [AIMessage(words(len(state["messages"]), 40))]}

    graph = StateGraph(MessagesState).add_node(model).add_edge(START, "model")
    compiled = graph.compile(checkpointer=saver)
    for turn in range(first, last + 1):
        question: Any = {"messages": [{"role": "user", "content": words(turn, 12)}]}
        state = compiled.invoke(question, {"configurable": {"thread_id": "chat"}})
    assert len(state["messages"]) == 2 * last


def megabytes(folder: Path, stem: str) -> float:
    return sum(file.stat().st_size for file in folder.glob(f"{stem}*")) / 1e6


def main(quick: bool) -> None:
    turns = 50 if quick else 500
    with harness.scratch() as folder:
        ours = []
        for first, last in (1, turns), (turns + 1, 2 * turns):
            with kernel.open(folder / "ours.db") as log:
                talk(KernelSaver(log), first, last)
            ours.append(megabytes(folder, "ours"))
            print(f"KernelSaver, {last:,} turns: {ours[-1]:.2f} MB", flush=True)
        with SqliteSaver.from_conn_string(str(folder / "theirs.db")) as saver:
            talk(saver, 1, turns)
        theirs = megabytes(folder, "theirs")
        print(f"SqliteSaver, {turns:,} turns: {theirs:.2f} MB")
    if quick:
        print("SqliteSaver grows with the square of the turns: the first target is for 500.")
    harness.verdict(f"% of SqliteSaver's disk at {turns} turns", 100 * ours[0] / theirs, at_most=2)
    harness.verdict("Disk for twice the turns", ours[1] / ours[0], at_most=2.2)


if __name__ == "__main__":
    main(harness.quick())
