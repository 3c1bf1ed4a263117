"""The messages that every store is given."""

import random

_WORDS = (
    "the order was shipped from our warehouse and should arrive by Friday please check stock for "
    "item 4471 refund policy customer reservation flight 2026-03-01 $129.50 HAT069 "
    "주문 재고 확인 환불"
)


def messages(count: int, seed: int = 1) -> list[dict[str, str]]:
    """User and assistant in turn, of 100 bytes to 8 KB, evenly spread on a log scale."""
    chance = random.Random(seed)
    words = _WORDS.split()
    text = " ".join(chance.choices(words, k=40_000)).encode()
    made = []
    for number in range(count):
        size = int(100 * 80 ** chance.random())
        start = chance.randrange(len(text) - size)
        content = text[start : start + size].decode(errors="ignore")
        made.append({"role": ("user", "assistant")[number % 2], "content": content})
    return made
