"""The free GPU memory that SGLang sees, which is the same in every engine of a replica.

SGLang chooses kernels and workspaces by it, and keeps them for life. Beside a primary little is
free, so a later engine is told, at each place that asks, what the first was told there.
"""

import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType

import torch

Readings = dict[str, list[int]]  # by the place that asked, in order


class Record:
    def __init__(self, measure: Callable[[int], int]) -> None:
        self._measure = measure
        self.readings: Readings = {}

    def __call__(self, place: str, free: int) -> int:
        reading = self._measure(free)
        self.readings.setdefault(place, []).append(reading)
        return reading


class Replay:
    """Engines do not ask equally often: one loads weights or compiles, where another need not."""

    def __init__(self, readings: Readings) -> None:
        self._readings = readings
        self._asked: Counter[str] = Counter()
        self._latest: int | None = None

    def __call__(self, place: str, free: int) -> int:
        if readings := self._readings.get(place):
            self._latest = readings[min(self._asked[place], len(readings) - 1)]
            self._asked[place] += 1
        return free if self._latest is None else self._latest


def answer_sglang_with(answer: Callable[[str, int], int]) -> None:
    """`answer` gets the place that asks and the true figure. Other callers get the true figure."""

    def mem_get_info(device: torch.types.Device = None) -> tuple[int, int]:
        free, total = torch.cuda.memory.mem_get_info(device)
        caller = sys._getframe(1)
        if not caller.f_globals["__name__"].startswith("sglang."):
            return free, total
        # Most ask through one helper, so its caller tells them apart.
        return answer(f"{_place(caller)} {_place(caller.f_back or caller)}", free), total

    torch.cuda.mem_get_info = mem_get_info


def _place(frame: FrameType) -> str:
    return f"{frame.f_code.co_name}:{frame.f_lineno}"
