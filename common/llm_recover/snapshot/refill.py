"""The program that refills GMS from a snapshot's archives of the weights."""

import itertools
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import msgspec

from llm_recover.archive.blocks import Run, address_of
from llm_recover.archive.files import ArchiveReader
from llm_recover.archive.weights import MANIFEST_STREAM
from llm_recover.gms.client import Lease
from llm_recover.gms.protocol import SetKey, Want
from llm_recover.memory import open_backend
from llm_recover.memory.weights import WeightRegion
from llm_recover.snapshot.process import helper
from llm_recover.system import unix


class Refill(msgspec.Struct):
    """One rank's archive, and the set that it belongs in."""

    path: str
    index_checksum: str
    gms_socket: str
    key: SetKey
    label: str


def refill(ranks: Sequence[Refill], timeout: float) -> None:
    """Writes the sets that GMS lacks. As in an engine, rank 0 leases first and commits last."""
    ranks = list({rank.key: rank for rank in ranks}.values())  # data-parallel ones may share a set
    leases = [
        Lease(Path(rank.gms_socket), rank.key, Want.EITHER, timeout, rank.label) for rank in ranks
    ]
    cores = len(os.sched_getaffinity(0))
    with ThreadPoolExecutor(cores) as copiers, ThreadPoolExecutor(len(ranks)) as pool:
        fillings = [
            pool.submit(_fill, rank, lease, copiers)
            for rank, lease in zip(ranks, leases, strict=True)
            if lease.writable
        ]
    filled = [filling.result() for filling in fillings]  # none is committed if one has failed
    for region, manifest in reversed(filled):
        region.commit(manifest)


def _fill(rank: Refill, lease: Lease, copiers: ThreadPoolExecutor) -> tuple[WeightRegion, bytes]:
    backend = open_backend(rank.key.device)
    region = WeightRegion(backend, lease)

    def copy(run: Run, address: int) -> None:
        for piece in reader.unpack(run):
            # A copy from pageable memory has left its source when the call returns.
            backend.copy(address, address_of(piece), len(piece))
            address += len(piece)

    with closing(ArchiveReader(Path(rank.path), rank.index_checksum)) as reader:
        for name, runs in reader.index.items():
            if name != MANIFEST_STREAM:
                start = region.allocate(reader.size_of(name), slab_id=int(name)).address
                addresses = itertools.accumulate((run.size for run in runs), initial=start)
                list(copiers.map(copy, runs, addresses))
        return region, b"".join(reader.read(MANIFEST_STREAM))


def main(ranks: str, timeout: str) -> None:
    helper.keep_freed_memory()
    unix.raise_descriptor_limit()
    refill(msgspec.json.decode(ranks, type=list[Refill]), float(timeout))


if __name__ == "__main__":
    helper.run(lambda: main(*sys.argv[1:]))
