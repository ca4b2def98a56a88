"""Puts the requests' rows together into steps."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from small_engine.slots import Slot, Slots
from small_engine.step import ROWS, WINDOW, Row

_Result = TypeVar("_Result")


class Scheduler:
    def __init__(self, step: Callable[[Sequence[Row]], torch.Tensor], slots: Slots) -> None:
        self.slots = slots
        self._step = step
        self._device_thread = ThreadPoolExecutor(1)
        self._waiting: asyncio.Queue[tuple[Row, asyncio.Future[torch.Tensor]]] = asyncio.Queue()
        self._is_stepping = False

    @property
    def has_work(self) -> bool:
        return self._is_stepping or not self._waiting.empty()

    async def predict(self, slot: Slot, tokens: Sequence[int]) -> torch.Tensor:
        """The log-probabilities of the token after `tokens`, which extend those in the slot."""
        while True:
            end = min(len(slot.tokens) + WINDOW, len(tokens))
            result: asyncio.Future[torch.Tensor] = asyncio.Future()
            self._waiting.put_nowait((Row.ending_at(end, tokens, slot.index), result))
            logprobs = await result
            slot.tokens = tokens[:end]
            if end == len(tokens):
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
