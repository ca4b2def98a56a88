"""The free GPU memory that SGLang sees, which is the same in every engine of a replica.

SGLang chooses kernels and workspaces by it, and keeps them for life. Beside a primary little is
free, so a later engine is told, at each call site, what the first was told there.
"""

import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType

import torch

Readings = dict[str, list[int]]  # by call site, in order


class ReadingRecorder:
    """For the first engine. `measure` turns the true figure into the one that SGLang is told."""

    def __init__(self, measure: Callable[[int], int]) -> None:
        self._measure = measure
        self.readings: Readings = {}

    def __call__(self, call_site: str, free: int) -> int:
        reading = self._measure(free)
        self.readings.setdefault(call_site, []).append(reading)
        return reading


class ReadingReplayer:
    """For later engines, which may ask more or less often, since they need not load or compile.

    A call site's last reading is repeated, and an unknown call site gets the latest of any.
    """

    def __init__(self, readings: Readings) -> None:
        self._readings = readings
        self._asked: Counter[str] = Counter()
        self._latest: int | None = None

    def __call__(self, call_site: str, free: int) -> int:
        if readings := self._readings.get(call_site):
            index = min(self._asked[call_site], len(readings) - 1)
            self._latest = readings[index]
            self._asked[call_site] += 1
        return free if self._latest is None else self._latest


def answer_sglang_with(answer: Callable[[str, int], int]) -> None:
    """`answer` gets the call site and the true figure. Other callers get the true figure."""

    def mem_get_info(device: torch.types.Device = None) -> tuple[int, int]:
        free, total = torch.cuda.memory.mem_get_info(device)
        caller = sys._getframe(1)
        if not caller.f_globals["__name__"].startswith("sglang."):
            return free, total
        # Most calls come through one helper of SGLang's, so the helper's caller counts too.
        call_site = f"{_describe(caller)} {_describe(caller.f_back or caller)}"
        return answer(call_site, free), total

    torch.cuda.mem_get_info = mem_get_info


def _describe(frame: FrameType) -> str:
    return f"{frame.f_code.co_name}:{frame.f_lineno}"
