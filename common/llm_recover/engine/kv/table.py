"""Rows in shared host memory that describe the KV pools, and outlive the engine with them.

Its owner may be killed after any instruction. So a row has one byte of state, which is stored last
to publish the row, and first to withdraw it.
"""

import mmap
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from llm_recover.contract import control
from llm_recover.engine.lifeline import borrow
from llm_recover.gms.fingerprint import fingerprint
from llm_recover.system.units import round_up
from llm_recover.system.wire import close_all

FREE = 0  # never written since the pools were zeroed, or else finite values of no use
OPEN = 1  # the device may be writing there
SEALED = 2  # complete and constant, as the other columns describe it

OTHER_PAGES = "the last engine had other pages, or another layout of them"

_HEADER_BYTES = mmap.PAGESIZE


class KvTable:
    """Made by `borrow_table`, or in a test over any shared memory of `size_of` bytes."""

    def __init__(self, memory: mmap.mmap, rows: int, columns: Mapping[str, DTypeLike]) -> None:
        self._memory = memory
        self._shape = ascii([rows, [(name, np.dtype(kind).str) for name, kind in columns.items()]])
        self.state: NDArray[np.uint8] = np.frombuffer(memory, np.uint8, rows, _HEADER_BYTES)
        self.columns: dict[str, NDArray[Any]] = {}
        offset = _HEADER_BYTES + _column_bytes(rows, np.uint8)
        for name, kind in columns.items():
            self.columns[name] = np.frombuffer(memory, kind, rows, offset)
            offset += _column_bytes(rows, kind)

    def is_about(self, pools: Mapping[str, object]) -> bool:
        """`pools` has the `KvPages.id` of each, and all else that decides what their bytes mean."""
        header = self._header(pools)
        return self._memory[: len(header)] == header

    def start_anew(self, pools: Mapping[str, object], zero_pools: Callable[[], object]) -> None:
        """Until this has ended the table is about nothing, so that a successor would repeat it."""
        self._memory[0] = 0
        self._memory.madvise(mmap.MADV_REMOVE)
        zero_pools()
        header = self._header(pools)
        self._memory[1 : len(header)] = header[1:]
        self._memory[0] = header[0]

    def _header(self, pools: Mapping[str, object]) -> bytes:
        return b"\1" + fingerprint({"pools": pools, "table": self._shape}).encode()


def size_of(rows: int, columns: Mapping[str, DTypeLike]) -> int:
    return _HEADER_BYTES + sum(_column_bytes(rows, kind) for kind in (np.uint8, *columns.values()))


def borrow_table(name: str, rows: int, columns: Mapping[str, DTypeLike]) -> KvTable:
    """For the process that will write it, in an engine that is about to serve."""
    size = size_of(rows, columns)
    loan = borrow(control.BorrowKvTable(name, size))
    assert loan is not None
    _, descriptors = loan
    try:
        return KvTable(mmap.mmap(descriptors[0], size), rows, columns)
    finally:
        close_all(descriptors)


def _column_bytes(rows: int, kind: DTypeLike) -> int:
    return round_up(rows * np.dtype(kind).itemsize, mmap.PAGESIZE)
