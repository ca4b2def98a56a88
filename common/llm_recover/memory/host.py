"""Host memory, from memfd and mmap, held to CUDA's rules so that callers are legal on a GPU."""

import ctypes
import errno
import mmap
import os
from bisect import bisect_right, insort

from llm_recover.errors import DeviceError, OutOfMemoryError
from llm_recover.memory.backend import Access, Handle
from llm_recover.system import libc
from llm_recover.system.units import MIB, round_up

HOST = "host"

_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_ADDRESSES_ONLY = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE


def _call(name: str, *arguments: int) -> int:
    try:
        return libc.call(name, *arguments)
    except OSError as error:
        raise _error(name, error.errno) from error


def _error(operation: str, code: int | None) -> DeviceError:
    kind = OutOfMemoryError if code == errno.ENOMEM else DeviceError
    return kind(f"{operation} failed: {os.strerror(code or 0)}")


class _Ranges:
    """Disjoint address ranges."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self.sizes: dict[int, int] = {}

    def add(self, start: int, size: int) -> None:
        insort(self._starts, start)
        self.sizes[start] = size

    def remove(self, start: int) -> None:
        del self._starts[bisect_right(self._starts, start) - 1]
        del self.sizes[start]

    def _last_end(self, address: int) -> int:
        """The end of the last range that starts at or before `address`."""
        index = bisect_right(self._starts, address)
        if index == 0:
            return 0
        start = self._starts[index - 1]
        return start + self.sizes[start]

    def contains(self, start: int, size: int) -> bool:
        return self._last_end(start) >= start + size

    def overlaps(self, start: int, size: int) -> bool:
        return self._last_end(start + size - 1) > start

    def tiling(self, start: int, size: int) -> list[int]:
        """The starts of the ranges that cover the given one exactly. Raises if none do."""
        starts = []
        position = start
        while position < start + size and position in self.sizes:
            starts.append(position)
            position += self.sizes[position]
        if position != start + size:
            raise DeviceError(f"{size} bytes at {start:#x} are not whole mappings")
        return starts


class HostBackend:
    """A handle is a memfd. The kernel supplies its pages on first touch."""

    device = HOST
    granularity = 2 * MIB

    def __init__(self) -> None:
        self._handles: set[Handle] = set()
        self._reservations = _Ranges()
        self._mappings = _Ranges()

    def create(self, size: int) -> Handle:
        self._check_size(size)
        if size > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
            raise OutOfMemoryError(f"{size} bytes are more than this machine's memory")
        try:
            handle = Handle(os.memfd_create("llm-recover"))
        except OSError as error:
            raise _error("memfd_create", error.errno) from error
        os.ftruncate(handle, size)
        self._handles.add(handle)
        return handle

    def export_fd(self, handle: Handle) -> int:
        return self._duplicate(self._known(handle))

    def import_fd(self, descriptor: int) -> Handle:
        handle = Handle(self._duplicate(descriptor))
        self._handles.add(handle)
        return handle

    def release(self, handle: Handle) -> None:
        self._handles.remove(self._known(handle))
        os.close(handle)

    def reserve(self, size: int) -> int:
        self._check_size(size)
        # The kernel aligns only to pages, so take too much and give back both ends.
        start = _call("mmap", 0, size + self.granularity, Access.NONE, _ADDRESSES_ONLY, -1, 0)
        address = round_up(start, self.granularity)
        if address > start:
            _call("munmap", start, address - start)
        _call("munmap", address + size, start + self.granularity - address)
        self._reservations.add(address, size)
        return address

    def unreserve(self, address: int, size: int) -> None:
        if self._reservations.sizes.get(address) != size:
            raise DeviceError(f"{size} bytes at {address:#x} are not a reservation")
        if self._mappings.overlaps(address, size):
            raise DeviceError(f"the reservation at {address:#x} is still mapped")
        _call("munmap", address, size)
        self._reservations.remove(address)

    def map(self, address: int, size: int, handle: Handle) -> None:
        if size != os.fstat(self._known(handle)).st_size:
            raise DeviceError("only a whole allocation can be mapped")
        if (
            address % self.granularity
            or not self._reservations.contains(address, size)
            or self._mappings.overlaps(address, size)
        ):
            raise DeviceError(f"{address:#x} is not aligned, reserved and unmapped")
        _call("mmap", address, size, Access.NONE, mmap.MAP_SHARED | _MAP_FIXED, handle, 0)
        self._mappings.add(address, size)

    def set_access(self, address: int, size: int, access: Access) -> None:
        self._mappings.tiling(address, size)  # raises unless these are whole mappings
        _call("mprotect", address, size, access)

    def unmap(self, address: int, size: int) -> None:
        starts = self._mappings.tiling(address, size)
        _call("mmap", address, size, Access.NONE, _ADDRESSES_ONLY | _MAP_FIXED, -1, 0)
        for start in starts:
            self._mappings.remove(start)

    def zero(self, address: int, size: int) -> None:
        if address % mmap.PAGESIZE or size % mmap.PAGESIZE:
            ctypes.memset(address, 0, size)
        else:  # a hole reads as zeros, and punching one touches no page
            _call("madvise", address, size, mmap.MADV_REMOVE)

    def copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    def synchronize(self) -> None:
        """Host operations complete before they return."""

    def _check_size(self, size: int) -> None:
        if size <= 0 or size % self.granularity:
            raise DeviceError(f"{size} is not a positive multiple of {self.granularity}")

    def _known(self, handle: Handle) -> Handle:
        if handle not in self._handles:
            raise DeviceError(f"{handle} is not a live handle")
        return handle

    @staticmethod
    def _duplicate(descriptor: int) -> int:
        try:
            return os.dup(descriptor)
        except OSError as error:
            raise _error("dup", error.errno) from error
