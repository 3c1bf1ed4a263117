"""The messages that every store is given."""

import json
import random

_ENGLISH = (
    "The order was shipped from our warehouse and should arrive by Friday. Please check stock for "
    "item 4471, the refund policy and the customer's reservation on flight HAT069 at $129.50."
)
_KOREAN = (
    "주문하신 상품은 창고에서 출고되어 금요일까지 도착합니다. "
    "4471 품목의 재고와 환불 규정을 확인해 주세요."
)


# The least and the most bytes of a message. The short ones have the median of real chats.
SIZES = {"short": (30, 1000), "long": (100, 8000)}


def messages(count: int, sizes: str = "long", seed: int = 1) -> list[dict[str, str]]:
    """User and assistant in turn: half English, a quarter Korean, a quarter JSON.

    Their sizes are evenly spread on a log scale.
    """
    chance, (least, most) = random.Random(seed), SIZES[sizes]
    english, korean = (
        " ".join(chance.choices(words.split(), k=20_000)).encode() for words in (_ENGLISH, _KOREAN)
    )
    rows = [
        {"order_id": f"A-{chance.randrange(10**6)}", "status": "shipped", "total": number * 1.5}
        for number in range(2000)
    ]
    texts = [english, english, korean, json.dumps(rows).encode()]
    made = []
    for number in range(count):
        text, size = chance.choice(texts), int(least * (most / least) ** chance.random())
        start = chance.randrange(len(text) - size)
        content = text[start : start + size].decode(errors="ignore")
        made.append({"role": ("user", "assistant")[number % 2], "content": content})
    return made
