"""A checksum for each KV block, computed where the block is. It detects accidents, not forgery.

A block's words are multiplied by odd numbers and summed, both modulo 2**64. So any one changed word
changes the sum, and so do two words that trade places.
"""

import functools
from collections.abc import Sequence

import torch

from llm_recover.system.units import MIB

SCRATCH_BYTES = 32 * MIB  # or one block of one tensor, if that is more
_GOLDEN_RATIO = -0x61C8864680B583EB  # of 2**64, which is odd


def block_checksums(tensors: Sequence[torch.Tensor], blocks: torch.Tensor) -> torch.Tensor:
    """One int64 for each index in `blocks`. It is queued on the current stream, and never waits.

    Each tensor is bytes, with one row for each block. A row may have several dimensions, so
    that one view, and one launch, covers many layers.
    """
    totals = torch.zeros(len(blocks), dtype=torch.int64, device=blocks.device)
    for tensor in tensors:
        words = _as_words(tensor)
        factors = _factors(words[0].numel(), words.device)
        rows_at_once = max(SCRATCH_BYTES // factors.nbytes, 1)
        totals *= _GOLDEN_RATIO
        for some_totals, some_blocks in zip(
            totals.split(rows_at_once), blocks.split(rows_at_once), strict=True
        ):
            chosen = words.index_select(0, some_blocks).flatten(1)
            some_totals += chosen.long().mul_(factors).sum(dim=1)
    return totals


def _as_words(rows: torch.Tensor) -> torch.Tensor:
    extents = (rows.shape[-1], *rows.stride()[:-1], rows.storage_offset())
    return rows if any(extent % 8 for extent in extents) else rows.view(torch.int64)


@functools.cache
def _factors(count: int, device: torch.device) -> torch.Tensor:
    mixed = torch.arange(1, count + 1) * _GOLDEN_RATIO
    mixed = (mixed ^ (mixed >> 29)) * _GOLDEN_RATIO
    return (mixed | 1).to(device)
