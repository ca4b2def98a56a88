"""Every rank's KV pool, as the engine core sees them."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from vllm.v1.executor import Executor

from vllm_recover.rank.calls import WorkerCalls

Checksums = Callable[[], NDArray[np.int64]]  # waits for them


class Pools:
    def __init__(self, executor: Executor) -> None:
        self._call = executor.collective_rpc

    def map(self, timeout: float) -> list[object]:
        """What each rank has mapped. It is equal in two engines only if the blocks are."""
        return list(self._call(WorkerCalls.recover_map_kv.__name__, args=(timeout,)))

    def zero(self) -> None:
        self._call(WorkerCalls.recover_zero_kv.__name__)

    def zero_all_but(self, kept: list[int]) -> None:
        self._call(WorkerCalls.recover_zero_all_but.__name__, args=(kept,))

    def wait_for_steps(self) -> None:
        self._call("synchronize_device")

    def start_checksums(self, blocks: list[int]) -> Checksums:
        """Of the blocks as the steps that were sent so far leave them, over all ranks."""
        method = WorkerCalls.recover_checksums.__name__
        by_rank = self._call(method, args=(blocks,), non_block=True)
        return lambda: np.array(by_rank.result(), np.int64).sum(axis=0) | 1
