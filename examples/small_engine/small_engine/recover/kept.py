"""Says in a `KvTable` which tokens the cache holds, so that the next engine need not compute them.

The table has a row for each block. A step writes only its rows' windows, and a request's window
moves only forward. So the blocks before it are complete and constant.

Nothing is zeroed here, as another engine would have to: this one's attention is blind even to a
NaN that lies after a request's tokens.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from llm_recover.engine.kv.checksums import block_checksums
from llm_recover.engine.kv.table import OPEN, SEALED, KvTable
from small_engine.cache import BLOCK
from small_engine.step import Row

COLUMNS: dict[str, DTypeLike] = {"tokens": (np.int32, BLOCK), "checksum": np.int64}


class KeptCache:
    def __init__(self, cache: torch.Tensor, table: KvTable) -> None:
        slots = cache.shape[2]
        self._cache = cache
        self._table = table
        # Other views of the table's columns: by slot, and then by block or by position.
        self._states = table.state.reshape(slots, -1)
        self._tokens = table.columns["tokens"].reshape(slots, -1)

    def before_step(self, rows: Sequence[Row]) -> None:
        """The step before it has ended on the device."""
        complete = []
        for row in rows:
            states = self._states[row.slot]
            first_written = row.positions[0] // BLOCK
            states[first_written:] = OPEN  # the later ones too: they followed other tokens
            self._tokens[row.slot, row.positions] = row.tokens
            unsealed = np.flatnonzero(states[:first_written] != SEALED)
            complete += list(row.slot * len(states) + unsealed)
        if complete:
            self._table.columns["checksum"][complete] = checksums_of(self._cache, complete)
            self._table.state[complete] = SEALED

    def withdraw_damaged(self) -> None:
        sealed = np.flatnonzero(self._table.state == SEALED)
        differs = checksums_of(self._cache, sealed) != self._table.columns["checksum"][sealed]
        self._table.state[sealed[differs]] = OPEN

    def holding(self) -> dict[int, list[int]]:
        """The tokens of each slot, up to its first block that is not sealed."""
        found = {}
        for slot in np.flatnonzero(self._states[:, 0] == SEALED).tolist():
            blocks = np.logical_and.accumulate(self._states[slot] == SEALED).sum()
            found[slot] = self._tokens[slot, : blocks * BLOCK].tolist()
        return found


def checksums_of(
    cache: torch.Tensor, blocks: Sequence[int] | NDArray[np.intp]
) -> NDArray[np.int64]:
    """One view has a block's piece of every layer, so that few kernels are launched."""
    pieces = cache.unflatten(3, (-1, BLOCK)).flatten(4).view(torch.uint8)
    by_block = pieces.flatten(2, 3).movedim(2, 0)
    indices = torch.tensor(blocks, dtype=torch.long).to(cache.device)
    return block_checksums([by_block], indices).cpu().numpy()
