"""What torch has had since 2.12, for 2.11, which is the oldest that the library runs on."""

import ctypes

import torch

from llm_recover.errors import UsageError


class _Memory(ctypes.Structure):
    """The fields of `c10::StorageImpl` that describe its memory, as in c10/core/StorageImpl.h."""

    _fields_ = (
        ("address", ctypes.c_uint64),
        ("deleter_context_and_device", ctypes.c_uint64 * 3),
        ("size", ctypes.c_int64),
        ("flags", ctypes.c_uint64),
        ("allocator", ctypes.c_uint64),
    )


_MEMORY_OFFSET = 16  # after the table of virtual methods and the reference counts


def swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """As `UntypedStorage._swap_data_ptr_`. No function of 2.11 does this, so we move the fields."""
    one, other = _memory_of(first), _memory_of(second)
    one[:], other[:] = bytes(other), bytes(one)


def _memory_of(storage: torch.UntypedStorage) -> memoryview:
    expected = storage.data_ptr(), storage.nbytes()  # first, since it ends any copy-on-write
    memory = _Memory.from_address(storage._cdata + _MEMORY_OFFSET)
    if (memory.address, memory.size) != expected:
        raise UsageError(f"this build of torch {torch.__version__} cannot share weights; use 2.12")
    return memoryview(memory).cast("B")
