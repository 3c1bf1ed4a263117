"""How much of a question's evidence `search` finds, on LoCoMo ($KERNEL_CORPUS/data/locomo.json).

The ranking was tuned on the first three conversations. The others are reported apart.
"""

import json
import os
import re
from datetime import UTC, datetime
from pathlib import Path
from statistics import mean
from typing import Any

import kernel
import projections

from . import harness

CHARACTERS = 8000
TUNED_ON = 3


def evidence_found(conversation: dict[str, Any], date_in_text: bool = True) -> list[float]:
    """For each question, the share of its evidence turns among the hits that fit."""
    with kernel.open(":memory:") as log:
        chat, turn_ids = log.session("locomo"), {}
        for sitting in conversation["sessions"]:
            when = sitting["date_time"]
            at = datetime.strptime(when, "%I:%M %p on %d %B, %Y").replace(tzinfo=UTC)
            for turn in sitting["turns"]:
                text = f"{turn['speaker']}: {turn['text']}"
                text += f" [photo: {turn['image_caption']}]" if turn.get("image_caption") else ""
                text += f" ({when})" if date_in_text else ""
                first = turn["speaker"] == conversation["speakers"][0]
                (record,) = chat.append((kernel.UserTurn if first else kernel.Reply)(text), at=at)
                turn_ids[record.seq] = turn["dia_id"]
        shares = []
        for question in conversation["questions"]:
            evidence = set(re.findall(r"D\d+:\d+", " ".join(question["evidence"])))
            if evidence and question["category"] <= 4:
                found, used = set(), 0
                for hit in projections.search(chat, question["question"], limit=80):
                    if (used := used + len(hit.text)) <= CHARACTERS:
                        found.add(turn_ids[hit.seq])
                shares.append(len(evidence & found) / len(evidence))
        return shares


def main(quick: bool) -> None:
    if not os.environ.get("KERNEL_CORPUS"):
        print("Skipped: $KERNEL_CORPUS does not name a folder with data/locomo.json.")
        return
    conversations = json.loads(Path(os.environ["KERNEL_CORPUS"], "data/locomo.json").read_bytes())
    for date_in_text in [True] if quick else [True, False]:
        print("The date in each turn's text" if date_in_text else "The date only as its time")
        shares = [evidence_found(conversation, date_in_text) for conversation in conversations]
        parts = {"tuned on": shares[:TUNED_ON], "held out": shares[TUNED_ON:], "all": shares}
        for name, part in parts.items():
            pooled = [share for conversation in part for share in conversation]
            what = f"  {name}, % of evidence for {len(pooled)} questions"
            harness.verdict(what, 100 * mean(pooled), at_least=87)


if __name__ == "__main__":
    main(harness.quick())
