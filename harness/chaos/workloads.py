"""What chaos asks of an engine, and how it tells a right answer."""

import json
from dataclasses import dataclass, field

from harness import engines
from harness.poison import poisoned
from harness.scriptable_engine.stream import is_one_answer


class Scriptable:
    longest_pause = 0.6
    tokens = 20

    def learn(self, replica):
        self._digest = self.ask_for_weights(replica)

    def ask_for_weights(self, replica):
        response = replica.http.post("/generate?seconds=0.1", content=b"?", timeout=300)
        return response.status_code, response.text

    def has_right_weights(self, replica):
        return self.ask_for_weights(replica) == self._digest

    def request(self, replica, question, is_stream, is_large=False):
        body = {"tokens": self.tokens, "seconds": 0.01, "stream": is_stream}
        return body | {"padding": 200_000 * is_large}

    def poison(self, replica, number):
        harm = ["exit_at", "raise_at"][number % 2]
        return {"tokens": 9, harm: [0, 2, 6][number % 3], "stream": False, "number": number}

    def is_right(self, question, events):
        """`events` are those of a stream, or the one whole answer."""
        events = events[0].get("events", events)
        return len(events) == self.tokens and is_one_answer(events)

    def raiser(self, primary):
        return primary.pids[0]


@dataclass
class Real:
    kind: engines.EngineKind
    longest_pause = 4
    tokens = 12
    _texts: list = field(default_factory=list)

    def learn(self, replica):
        self._texts = [replica.complete(_prompt(n), self.tokens)["text"] for n in range(3)]

    def has_right_weights(self, replica):
        return replica.complete(_prompt(0), self.tokens)["text"] == self._texts[0]

    def request(self, replica, question, is_stream, is_large=False):
        more = {"logprobs": 5} if is_large else {}
        return replica.request(_prompt(question), self.tokens, stream=is_stream, **more)

    def poison(self, replica, number):
        return replica.request(poisoned(number), 4)

    def is_right(self, question, events):
        text = "".join(event["choices"][0]["text"] for event in events)
        return text == self._texts[question % 3]

    def raiser(self, primary):
        return self.kind.workers(primary.pids)[0]


def _prompt(question):
    return f"Story number {question % 3} begins:"


def events_in(lines):
    for line in lines:
        if line.startswith("data: {"):
            yield json.loads(line.removeprefix("data: "))
