"""What looking for secrets adds to a durable append, and what sealing one costs."""

import os
from functools import partial
from itertools import count
from pathlib import Path

import kernel

from .harness import interleave, quick, scratch, timed, verdict
from .messages import SIZES, messages

_SECRET = " The API key is sk-proj-Zq7Xw2Lm9Rt4Vb8Nc3Kd6Hf1."
_numbers = count()


def micros_each(folder: Path, texts: list[str], redact: bool | None) -> float:
    with kernel.open(folder / f"{next(_numbers)}.db", redact=redact) as log:
        chat = log.session()
        chat.user(texts[0])

        def append() -> None:
            for turn, reply in zip(texts[::2], texts[1::2], strict=True):
                chat.user(turn)
                chat.reply(reply)

        return timed(append) / len(texts) * 1e6


def main() -> None:
    os.environ["KERNEL_KEY"] = "the key of this benchmark"
    appends, rounds = (100, 3) if quick() else (1000, 15)
    for sizes in SIZES:
        texts = [message["content"] for message in messages(appends, sizes)]
        with scratch() as folder:
            contenders = {
                "redact=False": partial(micros_each, folder, texts, False),
                "default, no secret": partial(micros_each, folder, texts, None),
                "default, a secret in each": partial(
                    micros_each, folder, [text + _SECRET for text in texts], None
                ),
            }
            found = interleave(contenders, rounds)
        for name, figure in found.items():
            spread = f"{figure.low:.0f} to {figure.high:.0f}"
            print(f"{sizes} messages, {name}: {figure.median:.0f} µs an append ({spread})")
        ratio = found["default, no secret"].median / found["redact=False"].median
        verdict(f"{sizes} messages with no secret, against redact=False", ratio, at_most=1.1)


if __name__ == "__main__":
    main()
