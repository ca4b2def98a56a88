"""Passes a scheduler's KV events to the supervisor, from the moment that it has the KV cache."""

import queue
import threading
from collections.abc import Callable

from llm_recover.contract.kv_events import KvEvents
from llm_recover.engine.lifeline import Lifeline

Encode = Callable[[], KvEvents]


class EventSender:
    """Batches are encoded and sent in a thread of its own, so that no step waits for that."""

    def __init__(self, most_waiting: int) -> None:
        self._waiting: queue.Queue[Encode] = queue.Queue(most_waiting)
        self._is_open = False

    def open(self, line: Lifeline) -> None:
        self._is_open = True
        threading.Thread(target=self._run, args=[line], name="kv-events", daemon=True).start()

    def send(self, encode: Encode) -> None:
        """What a shadow has in its warm-up is dropped."""
        if self._is_open:
            self._waiting.put(encode)

    def _run(self, line: Lifeline) -> None:
        with line.failures_reported():
            while True:
                line.send(self._waiting.get()())
