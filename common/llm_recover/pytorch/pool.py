"""Routes a thread's CUDA allocations to memory of our choice."""

import ctypes
import functools
import gc
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from llm_recover.errors import OutOfMemoryError
from llm_recover.memory.backend import Backend
from llm_recover.memory.weights import Slab, WeightRegion

logger = logging.getLogger(__name__)

_ARGUMENTS = (ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)  # size, device, stream
_Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, *_ARGUMENTS)
_Free = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *_ARGUMENTS)


class Pool(ABC):
    """Supplies the caching allocator's segments.

    The callbacks run under the allocator's lock: they call nothing in torch, and let no
    exception escape, because ctypes would hand torch a garbage pointer.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._failure: BaseException | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        """On exit, segments are returned as they empty, at each `torch.cuda.empty_cache`."""
        pool = torch.cuda.MemPool(self._allocator)
        try:
            with torch.cuda.use_mem_pool(pool, self._device):
                yield
        except torch.OutOfMemoryError as error:
            if self._failure is None:
                raise
            raise self._failure from error  # all that torch knows is that it got a null pointer
        finally:
            gc.collect()
            del pool
        torch.cuda.empty_cache()
        if self._failure is not None:
            raise self._failure

    @abstractmethod
    def _take(self, size: int) -> int: ...

    @abstractmethod
    def _give_back(self, address: int) -> None: ...

    @functools.cached_property
    def _allocator(self) -> Any:
        callbacks = _Allocate(self._allocate), _Free(self._free)
        addresses = (ctypes.cast(callback, ctypes.c_void_p).value for callback in callbacks)
        allocator = torch._C._cuda_customAllocator(*addresses)  # type: ignore[arg-type]
        # Torch may call back until the process ends, even after the interpreter has shut down
        # its modules, so this reference is leaked on purpose.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((allocator, callbacks)))
        return allocator

    def _allocate(self, size: int, device: int, stream: int) -> int:
        try:
            return self._take(size)
        except OutOfMemoryError:
            return 0  # torch frees its cache and tries again
        except BaseException as error:
            self._failure = error
            return 0

    def _free(self, address: int, size: int, device: int, stream: int) -> None:
        try:
            self._give_back(address)
        except BaseException as error:
            logger.exception("could not free the segment at %#x", address)
            self._failure = error


class WeightPool(Pool):
    """Each segment is one slab of the region, so that a loading model never exists twice."""

    def __init__(self, backend: Backend, region: WeightRegion, device: torch.device) -> None:
        super().__init__(device)
        self._backend, self._region = backend, region
        self._segments: dict[int, Slab] = {}

    def live_blocks(self) -> dict[Slab, set[int]]:
        """The addresses that are in use in each segment."""
        return {
            self._segments[segment["address"]]: {
                block["address"] for block in segment["blocks"] if block["state"] != "inactive"
            }
            for segment in torch.cuda.memory_snapshot()
            if segment["address"] in self._segments
        }

    def keep(self, slab: Slab) -> None:
        """Leave the slab in the region even when torch frees its segment."""
        del self._segments[slab.address]

    def _take(self, size: int) -> int:
        slab = self._region.allocate(size)
        self._segments[slab.address] = slab
        return slab.address

    def _give_back(self, address: int) -> None:
        slab = self._segments.pop(address, None)
        if slab is None:
            return
        if self._region.slabs.get(slab.id) == slab:
            self._region.free(slab)
        else:  # disowned, so only this process has it
            self._backend.synchronize()
            self._backend.unmap(slab.address, slab.size)
            self._backend.unreserve(slab.address, slab.size)
