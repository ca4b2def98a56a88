"""Routes a thread's CUDA allocations to memory of our choice."""

import ctypes
import functools
import gc
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from llm_recover.errors import OutOfMemoryError
from llm_recover.memory.backend import Access, Backend, map_and_release
from llm_recover.memory.weights import Slab, WeightRegion
from llm_recover.pytorch.device.storage import bytes_of, storage_at
from llm_recover.system.units import MIB

logger = logging.getLogger(__name__)

_ARGUMENTS = (ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)  # size, device, stream
_Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, *_ARGUMENTS)
_Free = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *_ARGUMENTS)

# Without a limit, a small tensor may land in a large segment and keep all of it alive. This is the
# lowest limit that torch accepts.
_SPLIT_LIMIT = "max_split_size_mb:21"
# Changing to a new `MemPool` leaves some segments partly filled, so it must free more than those.
_MOST_IDLE_BYTES = 32 * MIB


class Pool(ABC):
    """Supplies the caching allocator's segments.

    The callbacks run under the allocator's lock: they call nothing in torch, and let no
    exception escape, because ctypes would hand torch a garbage pointer.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._failure: BaseException | None = None
        self._current = ExitStack()
        self._sizes: dict[int, int] = {}
        self.held_bytes = 0
        self.peak_bytes = 0
        self.segments_taken = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        """On exit, segments are returned as they empty, at each `torch.cuda.empty_cache`."""
        try:
            with _large_blocks_unsplit(), self._current, _ReturnIdleSegments(self):
                self._begin()
                yield
        except torch.OutOfMemoryError as error:
            failure = self._failure or self._explain_shortage()
            if failure is None:
                raise
            raise failure from error  # all that torch knows is that it got a null pointer
        finally:
            gc.collect()
        torch.cuda.empty_cache()
        if self._failure is not None:
            raise self._failure

    def return_idle_segments(self) -> None:
        """Torch frees nothing in a `MemPool` that is in use, so this goes on in a new one."""
        stats = torch.cuda.memory_stats_as_nested_dict(self._device)
        reserved = stats["reserved_bytes"]["all"]["current"]
        active = stats["active_bytes"]["all"]["current"]
        free_in_used_segments = stats["inactive_split_bytes"]["all"]["current"]
        if reserved - active - free_in_used_segments >= _MOST_IDLE_BYTES:
            self._current.close()
            torch.cuda.empty_cache()
            self._begin()

    def _begin(self) -> None:
        pool = torch.cuda.MemPool(self._allocator)
        self._current.enter_context(torch.cuda.use_mem_pool(pool, self._device))

    def _explain_shortage(self) -> BaseException | None:
        """An error to raise instead of torch's, which speaks of the device's memory."""
        return None

    @abstractmethod
    def _take(self, size: int) -> int:
        """The address of a new segment."""

    @abstractmethod
    def _give_back(self, address: int) -> None:
        """Torch has freed the segment."""

    @functools.cached_property
    def _allocator(self) -> Any:
        callbacks = (_Allocate(self._allocate), _Free(self._free))
        addresses = (ctypes.cast(callback, ctypes.c_void_p).value for callback in callbacks)
        allocator = torch._C._cuda_customAllocator(*addresses)  # type: ignore[arg-type]
        # Torch may call back until the process ends, even after the interpreter has shut down
        # its modules, so this reference is leaked on purpose.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((allocator, callbacks)))
        return allocator

    def _allocate(self, size: int, device: int, stream: int) -> int:
        try:
            address = self._take(size)
        except OutOfMemoryError:
            return 0  # torch frees the pool's large idle segments and tries again
        except BaseException as error:
            self._failure = error
            return 0
        self._sizes[address] = size
        self.segments_taken += 1
        self.held_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.held_bytes)
        return address

    def _free(self, address: int, size: int, device: int, stream: int) -> None:
        try:
            self.held_bytes -= self._sizes.pop(address)
            self._give_back(address)
        except BaseException as error:
            logger.exception("could not free the segment at %#x", address)
            self._failure = error


class _ReturnIdleSegments(TorchFunctionMode):
    """Looks for idle segments whenever the pool has grown, so that no loader needs a hook.

    An operator that took a segment shows that the pool is the innermost one, and that no graph is
    being captured.
    """

    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self._pool = pool

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        taken = self._pool.segments_taken
        result = function(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and self._pool.segments_taken != taken:
            self._pool.return_idle_segments()
        return result


@contextmanager
def _large_blocks_unsplit() -> Iterator[None]:
    before = torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]
    # Setting one option resets those that are left out.
    options = filter(None, (before.strip(" ,"), _SPLIT_LIMIT))
    torch._C._accelerator_setAllocatorSettings(",".join(options))
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(before)


class WeightPool(Pool):
    """Each segment is one slab of the region, so that a loading model never exists twice."""

    def __init__(self, backend: Backend, region: WeightRegion, device: torch.device) -> None:
        super().__init__(device)
        self._backend = backend
        self._region = region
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

    def make_rest_private(self) -> None:
        """Give the segments that have left the set pages of this process's own, in place.

        CUDA cannot checkpoint a process that maps imported memory.
        """
        backend = self._backend
        for slab in list(self._segments.values()):
            segment = bytes_of(storage_at(slab.address, slab.size, self._device))
            contents = segment.cpu()
            handle = backend.create(slab.size)
            backend.synchronize()
            backend.unmap(slab.address, slab.size)
            map_and_release(backend, slab.address, slab.size, handle, Access.READ_WRITE)
            segment.copy_(contents)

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
