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
from llm_recover.pytorch.pool import Pool
from llm_recover.pytorch.reach import is_dense
from llm_recover.pytorch.storage import repoint
from llm_recover.units import format_bytes

logger = logging.getLogger(__name__)


@contextmanager
def staged(backend: CudaBackend, device: torch.device) -> Iterator["StagingPool"]:
    """On exit, whatever still lies in the pool moves to the GPU."""
    # Torch would count the host memory against a shadow's cap on device memory.
    cap = torch.cuda.get_per_process_memory_fraction(device)
    torch.cuda.set_per_process_memory_fraction(1.0, device)
    try:
        pool = StagingPool(backend, device)
        yield pool
        pool.evacuate()
    finally:
        torch.cuda.set_per_process_memory_fraction(cap, device)


class StagingPool(Pool):
    def __init__(self, backend: CudaBackend, device: torch.device) -> None:
        super().__init__(device)
        self._backend = backend
        self._sizes: dict[int, int] = {}

    def evacuate(self) -> None:
        torch._C._cuda_clearCublasWorkspaces()
        gc.collect()
        starts = sorted(self._sizes)
        for value in gc.get_objects():  # also those that the model does not hold
            if is_dense(value) and value.is_cuda and value.layout == torch.strided:
                storage = value.untyped_storage()
                index = bisect_right(starts, storage.data_ptr()) - 1
                if index >= 0 and storage.data_ptr() < starts[index] + self._sizes[starts[index]]:
                    repoint(storage, storage.clone())
        self._backend.synchronize()
        torch.cuda.empty_cache()
        if left := sum(self._sizes.values()):
            logger.warning("native code keeps %s in host memory, which is slow", format_bytes(left))

    def _take(self, size: int) -> int:
        try:
            address = self._backend.allocate_pinned(size)
        except OutOfMemoryError as error:
            pinned = format_bytes(sum(self._sizes.values()))
            raise RecoverError(f"no more than {pinned} of host memory can be pinned") from error
        self._sizes[address] = size
        return address

    def _give_back(self, address: int) -> None:
        del self._sizes[address]
        self._backend.free_pinned(address)
