"""Finds the addresses among a model's numbers. They mean nothing in another process.

Kernels take tables of addresses, such as of each rank's buffer for an all-reduce. A word that
points into another of the model's tensors is a link, and is written anew in each process and after
each move. Any other address is foreign, and only the process's own code can supply it.
"""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from llm_recover.pytorch.device.storage import bytes_of
from llm_recover.system.units import MIB

_TABLE_DTYPES = (torch.int64, torch.uint64, torch.uint8)
_LARGEST_TABLE = 16 * MIB
_WORD_BYTES = 8
_LOWEST_ADDRESS = 1 << 32
_ADDRESS_LIMIT = 1 << 57  # the end of the largest address space, that of five-level paging
# Sizes and offsets stay below this, so that a larger number in mapped memory is no coincidence.
_LOWEST_UNMISTAKABLE = 1 << 40


class AddressLink(NamedTuple):
    word: int  # its index in the table
    target: int  # an index into the storages that were searched
    offset: int


class AddressTable(NamedTuple):
    links: list[AddressLink]
    has_foreign: bool


class AddressSpace:
    """This process's, as it is now. `taken` are the addresses that torch was asked for."""

    def __init__(self, taken: Collection[int], storages: Iterable[torch.UntypedStorage]) -> None:
        self._taken = taken
        # CUDA reserves a device's addresses in the process's own address space.
        self._mapped = _mapped_spans()
        self._storages = sorted(
            (storage.data_ptr(), storage.nbytes(), index) for index, storage in enumerate(storages)
        )

    def is_in_value(self, value: object) -> bool:
        """Whether a plain Python value holds an address, at any depth."""
        if isinstance(value, dict):
            return any(map(self.is_in_value, value.items()))
        if isinstance(value, list | tuple | set | frozenset):
            return any(map(self.is_in_value, value))
        return type(value) is int and self._is_address(value)

    def read_table(self, tensor: torch.Tensor) -> AddressTable | None:
        """None if the tensor's storage holds no address."""
        storage = tensor.untyped_storage()
        size = storage.nbytes()
        if (
            tensor.dtype not in _TABLE_DTYPES
            or size % _WORD_BYTES
            or not 0 < size <= _LARGEST_TABLE
        ):
            return None
        words = bytes_of(storage).cpu().numpy().view("int64")
        in_range = (words >= _LOWEST_ADDRESS) & (words < _ADDRESS_LIMIT)
        candidates = {int(index): int(words[index]) for index in in_range.nonzero()[0]}
        if not any(map(self._is_address, candidates.values())):
            return None
        # Rewriting numbers that only look like addresses would corrupt them.
        if not any(word in self._taken for word in candidates.values()):
            return AddressTable([], has_foreign=True)
        found = [
            self._link(word, address)
            for word, address in candidates.items()
            if self._is_mapped(address)
        ]
        return AddressTable([link for link in found if link], has_foreign=None in found)

    def _is_address(self, number: int) -> bool:
        is_likely = number >= _LOWEST_UNMISTAKABLE or number in self._taken
        return is_likely and number >= _LOWEST_ADDRESS and self._is_mapped(number)

    def _is_mapped(self, address: int) -> bool:
        index = bisect_right(self._mapped, address, key=lambda span: span.start)
        return index > 0 and address in self._mapped[index - 1]

    def _link(self, word: int, address: int) -> AddressLink | None:
        """None if the address lies in none of the storages."""
        index = bisect_right(self._storages, address, key=lambda item: item[0])
        if index > 0:
            start, size, target = self._storages[index - 1]
            if address < start + size:
                return AddressLink(word, target, address - start)
        return None


def _mapped_spans() -> list[range]:
    spans = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        start, stop = line.split()[0].split(b"-")
        spans.append(range(int(start, 16), int(stop, 16)))
    return spans


def write_links(
    table: torch.UntypedStorage,
    links: list[AddressLink],
    target: Callable[[int], torch.UntypedStorage],
) -> None:
    """Make each linked word of the table point into its target, where that lies now."""
    copy = bytes_of(table).cpu()
    words = copy.numpy().view("int64")
    for link in links:
        words[link.word] = target(link.target).data_ptr() + link.offset
    bytes_of(table).copy_(copy)
