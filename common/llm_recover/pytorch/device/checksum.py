"""A checksum of device memory, computed where the memory is.

Memory is read as matrices of 64-bit words, and only their wrapping row and column sums reach the
host. A changed word alters one of each. The width is prime, so blocks that trade places land in
other columns even if their own sums are equal. This detects accidents, not forgery.
"""

import ctypes
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
import xxhash

from llm_recover.pytorch.device.storage import resolve_device, storage_at

_COLUMNS = 8191
# With about twice as many, torch spreads a column over thread blocks and takes MiBs of scratch.
_MAX_ROWS = 2048


def checksum(ranges: Sequence[tuple[int, int]], device: torch.device) -> str:
    """Depends on the contents, sizes and order of the (address, size) ranges, not the addresses.

    It waits for no other stream, so earlier writes must have been synchronised.
    """
    device = resolve_device(device)
    digest = xxhash.xxh3_128()
    with _on_side_stream(device) if device.type == "cuda" else nullcontext():
        for address, size in ranges:
            digest.update(size.to_bytes(8, "little"))
            words = torch.empty(0, dtype=torch.int64, device=device)
            words.set_(storage_at(address, size, device))
            for summary in _summarize(words):
                on_host = summary.cpu()
                digest.update(ctypes.string_at(on_host.data_ptr(), on_host.nbytes))
    return digest.hexdigest()


def _summarize(words: torch.Tensor) -> Iterator[torch.Tensor]:
    rows = len(words) // _COLUMNS
    matrix = words[: rows * _COLUMNS].view(rows, _COLUMNS)
    for first in range(0, rows, _MAX_ROWS):
        chunk = matrix[first : first + _MAX_ROWS]
        yield chunk.sum(dim=0)
        yield chunk.sum(dim=1)
    yield words[rows * _COLUMNS :]


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    # Without the device guard, leaving the stream would give a new thread a context on GPU 0.
    with torch.cuda.device(device), torch.cuda.stream(_side_stream(device)):
        yield


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, because torch keeps a cache of memory for each stream."""
    return torch.cuda.Stream(device)
