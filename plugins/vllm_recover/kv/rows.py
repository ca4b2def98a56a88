"""A `KvTable` with one row for each of vLLM's blocks.

No row is ever OPEN. A block that was being written holds what stock vLLM leaves in a freed one, so
its successor may hand it out as it is.
"""

import struct

import numpy as np
from numpy.typing import DTypeLike, NDArray
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_utils import BlockHash

from llm_recover.engine.kv.table import FREE, SEALED, KvTable

IN_USE = 2**63 - 1  # in place of the time of the last use
NO_CHECKSUM = 0  # real ones are odd

_GROUP_BYTES = 4  # a key is a hash and then the number of its KV cache group
_NULL_BLOCK = 0


def columns() -> dict[str, DTypeLike]:
    """One record, so that one call writes a whole row."""
    key = f"V{_key_bytes()}"
    return {"record": [("used", "i8"), ("checksum", "i8"), ("tokens", "i4"), ("key", key)]}


class BlockRows:
    def __init__(self, table: KvTable) -> None:
        self.table = table
        self.records = table.columns["record"]
        self.record_format = struct.Struct(f"=qqi{_key_bytes()}s")
        self.used: NDArray[np.int64] = self.records["used"]
        self.checksums: NDArray[np.int64] = self.records["checksum"]
        self.tokens: NDArray[np.int32] = self.records["tokens"]  # up to the block's end
        self.keys: NDArray[np.void] = self.records["key"]

    def sealed(self) -> NDArray[np.intp]:
        return np.flatnonzero(self.table.state == SEALED)

    def sealed_without_checksum(self) -> NDArray[np.intp]:
        sealed = self.sealed()
        return sealed[np.flatnonzero(self.checksums[sealed] == NO_CHECKSUM)]

    def withdraw(self, blocks: NDArray[np.intp]) -> None:
        self.table.state[blocks] = FREE

    def groups_of(self, blocks: NDArray[np.intp]) -> NDArray[np.uint32]:
        parts = np.dtype([("hash", f"V{_key_bytes() - _GROUP_BYTES}"), ("group", ">u4")])
        return self.keys.view(parts)["group"][blocks]

    # Every key descends from this hash, which with xxhash each process chooses at random.

    def save_first_hash(self) -> None:
        self.keys[_NULL_BLOCK] = kv_cache_utils.NONE_HASH + bytes(_GROUP_BYTES)

    def restore_first_hash(self) -> None:
        kv_cache_utils.NONE_HASH = BlockHash(self.keys[_NULL_BLOCK].tobytes()[:-_GROUP_BYTES])


def _key_bytes() -> int:
    return len(kv_cache_utils.NONE_HASH) + _GROUP_BYTES
