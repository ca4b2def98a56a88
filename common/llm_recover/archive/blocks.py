"""How bytes are stored: in runs of blocks, each block as nothing, LZ4 or raw. No I/O.

A block's stored size says which: 0 for zeros, its full size for raw, and otherwise LZ4.
"""

import ctypes
from typing import Annotated

import lz4.block
import msgspec
import xxhash
from msgspec import Meta, Struct

from llm_recover.errors import UnusableSnapshotError
from llm_recover.system.units import KIB

BLOCK_BYTES = 256 * KIB
RUN_BYTES = 8 * BLOCK_BYTES

_ZEROS = bytes(BLOCK_BYTES)


class Run(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    offset: Annotated[int, Meta(ge=0)]  # in the data file
    size: Annotated[int, Meta(gt=0, le=RUN_BYTES)]  # once unpacked
    checksum: int  # XXH3-64 of the stored bytes
    blocks: list[Annotated[int, Meta(ge=0)]] | None  # stored sizes; None if all are raw

    @property
    def stored_size(self) -> int:
        return self.size if self.blocks is None else sum(self.blocks)


Index = dict[str, list[Run]]  # the runs of each named stream, in order


def address_of(piece: bytes) -> int:
    return ctypes.cast(ctypes.c_char_p(piece), ctypes.c_void_p).value or 0


def _block_sizes(size: int) -> list[int]:
    return [min(BLOCK_BYTES, size - start) for start in range(0, size, BLOCK_BYTES)]


def _worth_compressing(stored: int, size: int) -> bool:
    """It must save more than an eighth."""
    return 8 * stored < 7 * size


def _pack_block(block: bytes, is_thorough: bool) -> bytes:
    if _ZEROS.startswith(block):
        return b""
    mode = "high_compression" if is_thorough else "default"
    compressed: bytes = lz4.block.compress(block, mode, compression=1, store_size=False)
    return compressed if _worth_compressing(len(compressed), len(block)) else block


def pack(data: bytes, compress: bool, is_thorough: bool = False) -> tuple[Run, bytes]:
    """A run at offset 0, and the bytes to store for it.

    To be thorough takes four times as long, and makes a Python heap a sixth smaller.
    """
    stored = data
    sizes = None
    if compress:
        starts = range(0, len(data), BLOCK_BYTES)
        blocks = [_pack_block(data[start : start + BLOCK_BYTES], is_thorough) for start in starts]
        if sum(map(len, blocks)) < len(data):
            stored = b"".join(blocks)
            sizes = [len(block) for block in blocks]
    return Run(0, len(data), xxhash.xxh3_64_intdigest(stored), sizes), stored


def unpack(run: Run, stored: bytes) -> list[bytes]:
    """The run's bytes, in pieces. `run` must come from `parse_index`."""
    if len(stored) != run.stored_size or xxhash.xxh3_64_intdigest(stored) != run.checksum:
        raise UnusableSnapshotError(f"the bytes at offset {run.offset} fail their checksum")
    if run.blocks is None:
        return [stored]
    pieces = []
    rest = memoryview(stored)
    for stored_size, size in zip(run.blocks, _block_sizes(run.size), strict=True):
        pieces.append(_unpack_block(rest[:stored_size], size))
        rest = rest[stored_size:]
    return pieces


def _unpack_block(block: memoryview, size: int) -> bytes:
    if not block:
        return _ZEROS[:size]
    if len(block) == size:
        return bytes(block)
    try:
        data: bytes = lz4.block.decompress(block, uncompressed_size=size)
    except lz4.block.LZ4BlockError as error:
        raise UnusableSnapshotError(f"a block is not valid LZ4: {error}") from error
    if len(data) != size:
        raise UnusableSnapshotError(f"a block of {size} bytes unpacks to {len(data)}")
    return data


def parse_index(encoded: bytes, data_size: int) -> Index:
    """Accepts only runs that cover the data file exactly, so that every byte has a checksum."""
    try:
        index = msgspec.msgpack.decode(encoded, type=Index)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UnusableSnapshotError(f"its index is malformed: {error}") from error
    runs = [run for stream in index.values() for run in stream]
    end = 0
    for run in sorted(runs, key=lambda run: (run.offset, run.stored_size)):
        if not _blocks_fit(run):
            raise UnusableSnapshotError(f"the blocks at offset {run.offset} do not fit their run")
        if run.offset != end:
            raise UnusableSnapshotError(f"its index has a gap or an overlap at offset {end}")
        end += run.stored_size
    if end != data_size:
        raise UnusableSnapshotError(f"it has {data_size} bytes where its index lists {end}")
    return index


def _blocks_fit(run: Run) -> bool:
    """Whether `pack` could have made these stored sizes."""
    if run.blocks is None:
        return True
    sizes = _block_sizes(run.size)
    if len(run.blocks) != len(sizes):
        return False
    return all(
        stored == size or _worth_compressing(stored, size)
        for stored, size in zip(run.blocks, sizes, strict=True)
    )
