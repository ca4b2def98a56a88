"""The host's half of the table: a row for each page of each pool.

A *reference* is a row's number, with a generation of its page in the upper half of the word.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from llm_recover.engine.kv.table import FREE, OPEN, SEALED, KvTable

Integers = NDArray[np.int64]

ROW_MASK = (1 << 32) - 1
POSITION_BITS = 24
POSITION_MASK = (1 << POSITION_BITS) - 1


def columns(tokens_in_key: int) -> dict[str, DTypeLike]:
    return {
        "own": np.int64,  # the reference under which it was sealed
        # To the page before; a first page links to itself. A page of a window links to the page
        # with the same tokens, and a state to the last page that it has seen.
        "link": np.int64,
        "checksum": np.int64,
        # The rest is only for full attention.
        "used": np.int64,  # the step until which a request used it
        "place": np.int64,  # the number of the request that sealed it, then its position in pages
        "namespace": np.int64,
        "tokens": np.dtype((np.int64, (tokens_in_key,))),
    }


def references(generations: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return torch.add(rows, generations.take(rows), alpha=ROW_MASK + 1)


class Rows:
    def __init__(self, table: KvTable) -> None:
        self.table = table
        self.own: Integers = table.columns["own"]
        self.link: Integers = table.columns["link"]
        self.checksum: Integers = table.columns["checksum"]
        self.used: Integers = table.columns["used"]
        self.place: Integers = table.columns["place"]
        self.namespace: Integers = table.columns["namespace"]
        self.tokens: Integers = table.columns["tokens"]

    def sealed(self) -> Integers:
        return np.flatnonzero(self.table.state == SEALED)

    def are_sealed(self, own: Integers) -> NDArray[np.bool_]:
        rows = own & ROW_MASK
        found: NDArray[np.bool_] = (self.table.state[rows] == SEALED) & (self.own[rows] == own)
        return found

    def seal(self, values: Mapping[str, NDArray[Any]]) -> None:
        """`values` has some of the columns, with "own"."""
        rows = values["own"] & ROW_MASK
        self.table.state[rows] = OPEN
        for name, column in values.items():
            self.table.columns[name][rows] = column
        self.table.state[rows] = SEALED

    def relink(self, own: Integers, link: Integers) -> None:
        """For sealed rows. A link is one word, and the old one is as true as the new."""
        self.link[own & ROW_MASK] = link

    def free(self, rows: Integers) -> None:
        self.table.state[rows] = FREE
