"""What torch has had since 2.12, for 2.11, which is the oldest that the library runs on."""

import ctypes

import torch

from llm_recover.errors import UsageError


class _StorageFields(ctypes.Structure):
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
    first_fields = _fields_of(first)
    second_fields = _fields_of(second)
    saved = bytes(first_fields)
    first_fields[:] = bytes(second_fields)
    second_fields[:] = saved


def _fields_of(storage: torch.UntypedStorage) -> memoryview:
    address = storage.data_ptr()  # first, since it ends any copy-on-write
    fields = _StorageFields.from_address(storage._cdata + _MEMORY_OFFSET)
    if fields.address != address or fields.size != storage.nbytes():
        raise UsageError(f"this build of torch {torch.__version__} cannot share weights; use 2.12")
    return memoryview(fields).cast("B")
