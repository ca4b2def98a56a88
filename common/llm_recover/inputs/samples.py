"""Tells whether two machines have the same checkpoint, without reading all of it.

Training changes nearly every block of the weights, so evenly spread samples of each file show it.
"""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from llm_recover.contract.loaded import differing
from llm_recover.contract.pins import Pin
from llm_recover.system.units import KIB

SAMPLES = 256  # of each file
SAMPLE_BYTES = 4 * KIB
_READERS = 16  # a network file system answers many at once
_CONFIGURATION = "config.json"


def digests_of(pin: Pin) -> dict[str, str]:
    """By the name that a message gives each. It blocks."""
    if pin.commit:
        return {"the commit": pin.commit}
    files = {name: Path(link.target) for name, link in pin.links.items() if link.identity}
    # Beside these, one machine may have the same weights in a format that no engine would choose.
    preferred = [name for name in files if name.endswith(".safetensors") and "/" not in name]
    names = preferred or list(files)
    with ThreadPoolExecutor(_READERS) as readers:
        digests = dict(zip(names, readers.map(_sample, map(files.__getitem__, names)), strict=True))
    if _CONFIGURATION in pin.digests:
        digests[_CONFIGURATION] = pin.digests[_CONFIGURATION]
    return digests


def differences(leaders: Mapping[str, str], ours: Mapping[str, str]) -> list[str]:
    """A leader that has only API servers needs no weights."""
    names = differing(leaders, ours)
    has_weights = leaders.keys() != {_CONFIGURATION}
    return [name for name in names if has_weights or name == _CONFIGURATION]


def _sample(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        hasher = xxhash.xxh3_128(str(size).encode())
        last = max(size - SAMPLE_BYTES, 0)
        for offset in sorted({last * number // (SAMPLES - 1) for number in range(SAMPLES)}):
            hasher.update(os.pread(file.fileno(), SAMPLE_BYTES, offset))
    return hasher.hexdigest()
