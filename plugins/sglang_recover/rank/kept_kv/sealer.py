"""Finds out which pages a request has, and seals their rows, without waiting for the device.

A note goes through three stages:

1. `describe` and its like gather references on the scheduler's stream, where pages are also freed.
2. `submit` queues the checksums and a copy to the host, behind every step that has been launched.
3. `seal_arrived` writes the rows, once that copy has ended. So the pages are complete by then.
"""

from __future__ import annotations

from array import array
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.utils.device import async_d2h, async_h2d_tensor
from torch import Tensor

from llm_recover.engine.kv.checksums import block_checksums
from sglang_recover.rank.kept_kv.layout import Layout, Pool
from sglang_recover.rank.kept_kv.rows import POSITION_BITS, ROW_MASK, Integers, Rows, references

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler


class Span(NamedTuple):
    """Consecutive pages of one request."""

    request_row: int  # in `req_to_token`
    first: int  # the position of the first, in pages
    pages: int
    request_number: int
    namespace: int


@dataclass
class _Note:
    pool: Pool
    own: Tensor
    link: Tensor
    pages: Tensor | None = None  # to seal, by their numbers in the pool; None only renews links
    used: int = 0
    columns: dict[str, NDArray[Any]] = field(default_factory=dict)


class _Parcel(NamedTuple):
    notes: list[_Note]
    words: Tensor  # on the host: the notes' references, and then the checksums of each pool
    arrival: Any


class Sealer:
    def __init__(
        self, scheduler: Scheduler, layout: Layout, generations: Tensor, rows: Rows
    ) -> None:
        self._scheduler: Scheduler = scheduler
        self._layout = layout
        self._generations = generations
        self._rows = rows
        self._slots: Tensor = scheduler.req_to_token_pool.req_to_token
        self._generations_by_allocator = {
            pool.allocator: generations[pool.rows.start : pool.rows.stop] for pool in layout.pools
        }
        self._one = generations.new_ones(1)
        self._notes: list[_Note] = []
        self._under_way: deque[_Parcel] = deque()

    def withdraw(self, allocator: object, pages: Tensor) -> None:
        generations = self._generations_by_allocator[allocator]
        generations.index_add_(0, pages, self._one.expand(pages.numel()))

    def describe(self, spans: list[Span], tokens: array[int], used: int) -> None:
        """The steps that fill these pages must be launched before the next `submit`.

        `tokens` has those of each page's key in turn.
        """
        layout = self._layout
        request_rows, firsts, counts, request_numbers, namespaces = np.array(spans).T
        # For each page, where it and the page before it are in `req_to_token`.
        positions = np.arange(counts.sum()) + (firsts + counts - counts.cumsum()).repeat(counts)
        cells = np.array([positions, np.maximum(positions - 1, 0)]) * layout.page_size
        cells += (request_rows * self._slots.shape[1]).repeat(counts)
        slots = self._slots.take(async_h2d_tensor(torch.from_numpy(cells), self._slots.device))
        pages = self._pages_of(slots)
        own, link = references(self._generations, pages).unbind()
        columns = {
            "place": (request_numbers << POSITION_BITS).repeat(counts) | positions,
            "namespace": namespaces.repeat(counts),
            "tokens": np.frombuffer(tokens, np.int64).reshape(len(positions), -1),
        }
        self._notes.append(_Note(layout.full, own, link, pages[0], used, columns))
        if layout.windows:
            window_slots = layout.allocator.full_to_swa_index_mapping[slots[0]]
            self._note_companions(layout.windows, self._pages_of(window_slots), own)

    def describe_state(self, state: Tensor, request_row: int, pages: int) -> None:
        """The recurrent state after the request's first `pages`."""
        assert self._layout.states is not None
        link = self._references_in(request_row, pages - 1, pages)
        self._note_companions(self._layout.states, state, link)

    def relink(self, request_row: int, start: int, stop: int, used: int) -> None:
        """Link the request's pages from `start` on to those that it has before them now."""
        chain = self._references_in(request_row, max(start - 1, 0), stop)
        self._notes.append(_Note(self._layout.full, chain[1:], chain[:-1], used=used))

    def submit(self) -> None:
        if not self._notes:
            return
        notes, self._notes = self._notes, []
        device = self._scheduler.device_module
        stream = self._scheduler.forward_stream
        stream.wait_stream(device.current_stream())
        with device.stream(stream):
            parts = [words for note in notes for words in (note.own, note.link)]
            for pool in self._layout.pools:
                if pages := [n.pages for n in notes if n.pool is pool and n.pages is not None]:
                    parts.append(block_checksums(pool.stacks, torch.cat(pages)))
            words = async_d2h(torch.cat(parts))
            arrival = device.Event()
            arrival.record()
        self._under_way.append(_Parcel(notes, words, arrival))

    def seal_arrived(self) -> None:
        while self._under_way and self._under_way[0].arrival.query():
            self._unpack(self._under_way.popleft())

    def seal_all(self) -> None:
        """It waits for the device, so it is for an idle scheduler."""
        self.submit()
        if self._under_way:
            self._under_way[-1].arrival.synchronize()
        self.seal_arrived()

    def withdraw_all(self) -> None:
        self.seal_all()
        self._rows.free(self._rows.sealed())

    def _note_companions(self, pool: Pool, pages: Tensor, link: Tensor) -> None:
        own = references(self._generations, pages + pool.rows.start)
        self._notes.append(_Note(pool, own, link, pages))

    def _references_in(self, request_row: int, start: int, stop: int) -> Tensor:
        page_size = self._layout.page_size
        slots = self._slots[request_row, start * page_size : stop * page_size : page_size]
        return references(self._generations, self._pages_of(slots))

    def _pages_of(self, slots: Tensor) -> Tensor:
        page_size = self._layout.page_size
        return slots.long() if page_size == 1 else slots.long() // page_size

    def _unpack(self, parcel: _Parcel) -> None:
        words = _Reader(parcel.words.numpy())
        arrived = {
            id(note): {"own": words.take(len(note.own)), "link": words.take(len(note.own))}
            for note in parcel.notes
        }
        for pool in self._layout.pools:
            for note in parcel.notes:
                if note.pool is pool and note.pages is not None:
                    arrived[id(note)]["checksum"] = words.take(len(note.own))
        for note in parcel.notes:
            self._write(note, arrived[id(note)] | note.columns)

    def _write(self, note: _Note, values: dict[str, NDArray[Any]]) -> None:
        rows = values["own"] & ROW_MASK
        # Page 0 stands for a window's page that has been given up.
        is_real = (rows > note.pool.rows.start) & (rows < note.pool.rows.stop)
        if not is_real.all():
            values = _only(is_real, values)
        own = values["own"]
        self._rows.used[own & ROW_MASK] = note.used
        # A sealed row keeps its first checksum, or a later scribble would pass for its contents.
        is_sealed = self._rows.are_sealed(own)
        if is_sealed.any():
            self._rows.relink(own[is_sealed], values["link"][is_sealed])
            values = _only(~is_sealed, values)
        if note.pages is not None:
            self._rows.seal(values)


class _Reader:
    def __init__(self, words: Integers) -> None:
        self._rest = words

    def take(self, count: int) -> Integers:
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken


def _only(chosen: NDArray[np.bool_], values: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    return {name: column[chosen] for name, column in values.items()}
