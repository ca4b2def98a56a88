"""A rank's processed weights as an archive, and the program that refills GMS from such archives.

The stream `manifest` is what the set was committed with. Each other one is a slab, named by its id.
"""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import msgspec

from llm_recover import unix
from llm_recover.gms.client import Lease
from llm_recover.gms.protocol import SetKey, Want
from llm_recover.memory import open_backend
from llm_recover.memory.backend import Backend
from llm_recover.memory.weights import Slab, WeightRegion
from llm_recover.snapshot import helper
from llm_recover.snapshot.archive import Reader, Summary, Writer
from llm_recover.snapshot.blocks import RUN_BYTES, address_of

_MANIFEST = "manifest"


class Refill(msgspec.Struct):
    path: str
    index_checksum: str
    gms_socket: str
    key: SetKey
    label: str


def save(region: WeightRegion, path: Path, compress: bool) -> Summary:
    with closing(Writer(path, compress)) as writer:
        starts = range(0, len(region.manifest), RUN_BYTES)
        writer.write(_MANIFEST, (region.manifest[start : start + RUN_BYTES] for start in starts))
        for slab in region.slabs.values():
            writer.write(str(slab.id), _chunks(region.backend, slab))
        return writer.finish()


def _chunks(backend: Backend, slab: Slab) -> Iterator[bytes]:
    buffer = ctypes.create_string_buffer(RUN_BYTES)
    for offset in range(0, slab.size, RUN_BYTES):
        size = min(RUN_BYTES, slab.size - offset)
        backend.copy(ctypes.addressof(buffer), slab.address + offset, size)
        yield ctypes.string_at(buffer, size)


def refill(ranks: Sequence[Refill], timeout: float) -> None:
    """Writes the sets that GMS lacks. As in an engine, rank 0 leases first and commits last."""
    leases = [Lease(Path(r.gms_socket), r.key, Want.EITHER, timeout, r.label) for r in ranks]
    missing = [(rank, lease) for rank, lease in zip(ranks, leases, strict=True) if lease.writable]
    with ThreadPoolExecutor(len(ranks)) as pool:
        filled = list(pool.map(lambda pair: _fill(*pair), missing))
    for region, manifest in reversed(filled):
        region.commit(manifest)


def _fill(rank: Refill, lease: Lease) -> tuple[WeightRegion, bytes]:
    backend = open_backend(rank.key.device)
    region = WeightRegion(backend, lease)
    with closing(Reader(Path(rank.path), rank.index_checksum)) as reader:
        for name in reader.index:
            if name != _MANIFEST:
                address = region.allocate(reader.size_of(name), slab_id=int(name)).address
                for piece in reader.read(name):
                    # A copy from pageable memory has left its source when the call returns.
                    backend.copy(address, address_of(piece), len(piece))
                    address += len(piece)
        return region, b"".join(reader.read(_MANIFEST))


def main(ranks: str, timeout: str) -> None:
    helper.keep_freed_memory()
    unix.raise_descriptor_limit()
    refill(msgspec.json.decode(ranks, type=list[Refill]), float(timeout))


if __name__ == "__main__":
    helper.run(lambda: main(*sys.argv[1:]))
