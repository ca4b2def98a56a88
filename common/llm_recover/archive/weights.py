"""A rank's processed weights as an archive.

The stream `manifest` is what the set was committed with. Each other one is a slab, named by its id.
"""

import ctypes
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from llm_recover.archive.blocks import RUN_BYTES
from llm_recover.archive.files import ArchiveWriter
from llm_recover.contract.archive_summary import Summary
from llm_recover.memory.backend import Backend
from llm_recover.memory.weights import Slab, WeightRegion

MANIFEST_STREAM = "manifest"


def save(region: WeightRegion, path: Path, compress: bool) -> Summary:
    with closing(ArchiveWriter(path, compress)) as writer:
        starts = range(0, len(region.manifest), RUN_BYTES)
        writer.write(
            MANIFEST_STREAM, (region.manifest[start : start + RUN_BYTES] for start in starts)
        )
        for slab in region.slabs.values():
            writer.write(str(slab.id), _chunks(region.backend, slab))
        return writer.finish()


def _chunks(backend: Backend, slab: Slab) -> Iterator[bytes]:
    buffer = ctypes.create_string_buffer(RUN_BYTES)
    for offset in range(0, slab.size, RUN_BYTES):
        size = min(RUN_BYTES, slab.size - offset)
        backend.copy(ctypes.addressof(buffer), slab.address + offset, size)
        yield ctypes.string_at(buffer, size)
