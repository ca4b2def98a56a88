"""Gives each request a slot of the cache, and puts the requests' rows together into steps."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch

from small_engine.step import ROWS, WINDOW, Row

_Result = TypeVar("_Result")


@dataclass
class Slot:
    index: int
    cached_tokens: int = 0


class Scheduler:
    def __init__(self, step: Callable[[Sequence[Row]], torch.Tensor]) -> None:
        self._step = step
        self._device_thread = ThreadPoolExecutor(1)
        self._free_slots: asyncio.Queue[int] = asyncio.Queue()
        self._waiting: asyncio.Queue[tuple[Row, asyncio.Future[torch.Tensor]]] = asyncio.Queue()
        self._is_stepping = False

    @property
    def has_work(self) -> bool:
        return self._is_stepping or not self._waiting.empty()

    def add_slots(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._free_slots.put_nowait(index)

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[Slot]:
        index = await self._free_slots.get()
        try:
            yield Slot(index)
        finally:
            self._free_slots.put_nowait(index)

    async def predict(self, slot: Slot, tokens: Sequence[int]) -> torch.Tensor:
        """The log-probabilities of the token after `tokens`, which extend those in the slot."""
        while True:
            slot.cached_tokens = min(slot.cached_tokens + WINDOW, len(tokens))
            result: asyncio.Future[torch.Tensor] = asyncio.Future()
            row = Row.ending_at(slot.cached_tokens, tokens, slot.index)
            self._waiting.put_nowait((row, result))
            logprobs = await result
            if slot.cached_tokens == len(tokens):
                return logprobs

    async def between_steps(self, work: Callable[[], _Result]) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._device_thread, work)

    async def run(self) -> None:
        """Ends only by raising, when a step fails."""
        while True:
            batch = [await self._waiting.get()]
            while len(batch) < ROWS and not self._waiting.empty():
                batch.append(self._waiting.get_nowait())
            # Without the rows of cancelled requests, whose slots may be another's by now.
            await self._run_step([(row, result) for row, result in batch if not result.done()])
            await asyncio.sleep(0)  # lets the requests of that step get in line for the next

    async def _run_step(self, batch: list[tuple[Row, asyncio.Future[torch.Tensor]]]) -> None:
        self._is_stepping = True
        outputs = await self.between_steps(lambda: self._step([row for row, _ in batch]))
        self._is_stepping = False
        for (_, result), logprobs in zip(batch, outputs, strict=True):
            if not result.done():
                result.set_result(logprobs)
