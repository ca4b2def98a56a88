"""The memory interface. Its rules are CUDA's, and every backend enforces them."""

from enum import IntEnum
from typing import NewType, Protocol

Handle = NewType("Handle", int)


class Access(IntEnum):
    """The values are both CUDA's access flags and mmap's protection bits."""

    NONE = 0
    READ = 1
    READ_WRITE = 3


class Backend(Protocol):
    """Physical memory lives while any handle, exported descriptor or mapping refers to it.

    Sizes and addresses are multiples of `granularity`, except in `zero` and `copy`.
    Failures raise `DeviceError`, or its subclass `OutOfMemoryError`.
    """

    device: str
    granularity: int

    def create(self, size: int) -> Handle:
        """Allocate physical memory. Its contents are undefined."""

    def export_fd(self, handle: Handle) -> int:
        """A descriptor for another process. The caller closes it."""

    def import_fd(self, descriptor: int) -> Handle:
        """A handle to exported memory. The descriptor stays open."""

    def release(self, handle: Handle) -> None:
        """Give up a handle. Its mappings stay valid."""

    def reserve(self, size: int) -> int:
        """Reserve addresses. Any access to them faults until they are mapped."""

    def unreserve(self, address: int, size: int) -> None:
        """Give up exactly one reservation, with nothing mapped in it."""

    def map(self, address: int, size: int, handle: Handle) -> None:
        """Map a whole allocation into reserved, unmapped space, with no access yet."""

    def set_access(self, address: int, size: int, access: Access) -> None:
        """Set the access to whole, adjacent mappings."""

    def unmap(self, address: int, size: int) -> None:
        """Unmap whole mappings and keep the reservation. Call `synchronize` first."""

    def zero(self, address: int, size: int) -> None:
        """Fill with zeros. May complete only at `synchronize`."""

    def copy(self, destination: int, source: int, size: int) -> None:
        """Copy between any mix of device and host addresses. May complete at `synchronize`."""

    def synchronize(self) -> None:
        """Wait for all of this process's work on the device."""


def map_and_release(
    backend: Backend, address: int, size: int, handle: Handle, access: Access
) -> None:
    """Make the mapping the allocation's only reference here. On failure nothing is left."""
    try:
        backend.map(address, size, handle)
        try:
            backend.set_access(address, size, access)
        except BaseException:
            backend.synchronize()
            backend.unmap(address, size)
            raise
    finally:
        backend.release(handle)
