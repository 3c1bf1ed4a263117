"""A plain agent that plays the assistant of a transcript, with ways to change it."""

import json
from dataclasses import dataclass, field

import kernel
from tests.provider import says

TRANSCRIPT = [
    {"role": "system", "content": "Help with orders.\nBe brief."},
    {"role": "user", "content": "Hello"},
    says("Hi."),
    {"role": "user", "content": "주문 7은 어디에 있나요?"},
    says(None, ("find_user", {"id": "kim"}), ("find_order", {"id": "7"})),
    {"role": "tool", "content": '{"name": "Kim"}'},
    {"role": "tool", "content": "Error: no such order"},
    says(None, ("find_order", {"id": "7"})),
    {"role": "tool", "content": "shipped"},
    says("배송되었습니다."),
]


def until_last_answer(messages):
    last = max(at for at, m in enumerate(messages) if m["role"] == "assistant" and not calls(m))
    return messages[: last + 1]


def calls(message):
    return message.get("tool_calls") or []


@dataclass
class Desk:
    """Its tools give the transcript's results in turn. `entered` lists the bodies that ran."""

    client: object
    transcript: list
    settings: dict = field(default_factory=dict)
    prompt: object = str
    question: object = str
    arguments: object = dict
    result: object = str
    window: int | None = None
    description: str = "A tool."
    before_tool: object = None
    after_turn: object = None

    def __post_init__(self):
        self.entered, self.past = [], []
        self.results = [m["content"] for m in self.transcript if m["role"] == "tool"]
        self.questions = [m["content"] for m in self.transcript if m["role"] == "user"]
        names = sorted({call["function"]["name"] for m in self.transcript for call in calls(m)})
        self.tools = {name: self._tool(name) for name in names}

    def _tool(self, name):
        def body(**arguments) -> str:
            self.entered.append(name)
            return self.results[len(self.entered) - 1]

        body.__name__ = name
        return kernel.tool(body)

    def complete(self):
        schemas = [
            {"type": "function", "function": {"name": name, "description": self.description}}
            for name in [*self.tools, "wait"]
        ]
        turns = [at for at, message in enumerate(self.past) if message["role"] == "user"]
        past = self.past[turns[-self.window :][0] :] if self.window else self.past
        messages = [
            {"role": "system", "content": self.prompt(self.transcript[0]["content"])},
            *past,
        ]
        return self.send({"model": "m", "messages": messages, "tools": schemas, **self.settings})

    def send(self, body):
        # `post` skips the SDK's slow check of each message against its types.
        answer = self.client.post("/chat/completions", body=body, cast_to=object)
        return answer["choices"][0]["message"]

    def ask(self, text):
        self.past.append({"role": "user", "content": self.question(text)})
        while True:
            self.past.append(message := self.complete())
            for call in calls(message):
                tool = self.tools[call["function"]["name"]]
                given = self.arguments(json.loads(call["function"]["arguments"]))
                if self.before_tool:
                    self.before_tool(tool, given)
                content = self.result(tool(**given))
                self.past.append({"role": "tool", "tool_call_id": call["id"], "content": content})
            if not calls(message):
                if self.after_turn:
                    self.after_turn(self)
                return message["content"]

    def record(self, chat, provider):
        provider.will(*(m for m in self.transcript if m["role"] == "assistant"))
        with chat.capture():
            return list(map(self.ask, self.questions))
