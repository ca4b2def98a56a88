"""Lets an ordinary loader run again without a second copy of the weights on the GPU.

Its tensors claim to be on the GPU but lie in pinned host memory, which kernels reach over the bus.
So any loader and any post-processing runs unchanged, and sets all the Python state that it would.
"""

import gc
import logging
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from llm_recover.errors import OutOfMemoryError, RecoverError
from llm_recover.memory.cuda import CudaBackend
from llm_recover.pytorch.device.pool import Pool
from llm_recover.pytorch.device.storage import live_tensors, repoint
from llm_recover.system.units import format_bytes

logger = logging.getLogger(__name__)


@contextmanager
def staged(backend: CudaBackend, device: torch.device, limit: int) -> Iterator["StagingPool"]:
    """On exit, whatever still lies in the pool moves to the GPU."""
    # Torch would count the host memory against a shadow's cap on device memory.
    cap = torch.cuda.get_per_process_memory_fraction(device)
    torch.cuda.set_per_process_memory_fraction(1.0, device)
    try:
        pool = StagingPool(backend, device, limit)
        yield pool
        pool.evacuate()
    finally:
        torch.cuda.set_per_process_memory_fraction(cap, device)


class StagingPool(Pool):
    """It pins `limit` bytes at most: in a container, the kernel would kill the primary too."""

    def __init__(self, backend: CudaBackend, device: torch.device, limit: int) -> None:
        super().__init__(device)
        self._backend = backend
        self._limit = limit

    def evacuate(self) -> None:
        """Move every tensor that lies in the pool to the GPU."""
        torch._C._cuda_clearCublasWorkspaces()
        gc.collect()
        starts = sorted(self._sizes)
        for tensor in live_tensors(self._device):  # also those that the model does not hold
            storage = tensor.untyped_storage()
            index = bisect_right(starts, storage.data_ptr()) - 1
            if index >= 0 and storage.data_ptr() < starts[index] + self._sizes[starts[index]]:
                repoint(storage, storage.clone())
        self._backend.synchronize()
        torch.cuda.empty_cache()
        if self.held_bytes:
            left = format_bytes(self.held_bytes)
            logger.warning("native code keeps %s in host memory, which is slow", left)

    def _take(self, size: int) -> int:
        if self.held_bytes + size > self._limit:
            raise OutOfMemoryError("this is more than the host was found to have room for")
        return self._backend.allocate_pinned(size)

    def _give_back(self, address: int) -> None:
        self._backend.free_pinned(address)

    def _explain_shortage(self) -> BaseException:
        pinned = format_bytes(self.peak_bytes)
        limit = format_bytes(self._limit)
        return RecoverError(
            f"the loader has pinned {pinned} of host memory, of {limit} at most, and gets no more"
        )
