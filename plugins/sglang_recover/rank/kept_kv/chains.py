"""Follows the table's links, and plans the insertions that rebuild the radix tree.

It never walks page by page. Sorted by request and position, nearly every page follows the one that
it links to. So the pages fall into a few *runs*, and only those are walked.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sglang_recover.rank.kept_kv.layout import Layout, Pool
from sglang_recover.rank.kept_kv.namespaces import Namespace, Namespaces
from sglang_recover.rank.kept_kv.rows import POSITION_BITS, POSITION_MASK, ROW_MASK, Integers, Rows


class Insertion(NamedTuple):
    """Its numbers count pages."""

    path: list[slice]  # of the plan's `pages`, from a first page on
    known: int  # how many of them earlier insertions have had
    namespace: Namespace
    window_start: int = 0  # from here to its end, each page has its page of the window too
    state: int = 0  # the slot of the recurrent state at its end


class Plan(NamedTuple):
    pages: Integers
    companions: Integers  # for each of `pages`, its page in the other pool, or 0
    insertions: list[Insertion]  # what was used last comes last
    clock: int  # above every step's and request's number here

    def is_kept(self) -> NDArray[np.bool_]:
        kept = np.zeros(len(self.pages), bool)
        for insertion in self.insertions:
            for part in _after(insertion.path, insertion.known):
                kept[part] = True
        return kept


@dataclass(eq=False, slots=True)
class _Run:
    start: int  # in the sorted pages, as are `stop` and `joint`
    stop: int
    parent: _Run | None
    joint: int  # the end of the part of its parent that comes before it
    known_stop: int  # insertions have had it up to here
    is_leaf: bool = True

    def lineage(self) -> list[tuple[_Run, int]]:
        """Each run from the first one to this, with the index at which the path leaves it."""
        found = [(self, self.stop)]
        run = self
        while run.parent:
            found.append((run.parent, run.joint))
            run = run.parent
        return found[::-1]


def plan(layout: Layout, rows: Rows, namespaces: Namespaces, intact: Integers) -> Plan:
    """`intact` are the rows that may be kept, in order."""
    pages = _rows_of(layout.full, intact)
    places = rows.place[pages]
    last_request = places.max(initial=0) >> POSITION_BITS
    pages = _sorted_by_place(pages, places)
    forest = _Forest(rows, pages)
    companions = np.zeros(len(pages), np.int64)
    if other := layout.windows or layout.states:
        others = _rows_of(other, intact)
        linked = forest.find(rows.link[others])
        companions[linked[linked >= 0]] = others[linked >= 0] - other.rows.start

    leaves = [run for run in forest.runs() if run.is_leaf]
    tips = pages[[leaf.stop - 1 for leaf in leaves]]
    numbers = rows.namespace[tips]
    is_named = namespaces.has(numbers)
    by_number = {number: namespaces.read(number) for number in set(numbers[is_named].tolist())}
    insertions: list[Insertion] = []
    for index in np.argsort(rows.used[tips]).tolist():
        if is_named[index]:
            insertions += _insertions(layout, leaves[index], by_number[numbers[index]], companions)
    clock = int(rows.used[tips].max(initial=last_request)) + 1
    return Plan(pages, companions, insertions, clock)


def _sorted_by_place(pages: Integers, places: Integers) -> Integers:
    """Sorting packed words takes a third of `argsort`'s time.

    A request's number may lose its uppermost bits. If two then mingle, there are only more runs.
    """
    positions = places & POSITION_MASK
    page_bits = int(pages.max(initial=0)).bit_length()
    words = places >> POSITION_BITS
    words <<= int(positions.max(initial=0)).bit_length()
    words |= positions
    words <<= page_bits
    words |= pages
    words.sort()
    words &= (1 << page_bits) - 1
    return words


class _Forest:
    def __init__(self, rows: Rows, pages: Integers) -> None:
        self._rows = rows
        self._pages = pages
        self._own = rows.own[pages]
        self._index_by_row = np.zeros(pages.max(initial=0) + 1, np.int32)
        self._index_by_row[pages] = np.arange(len(pages), dtype=np.int32)

    def find(self, links: Integers) -> Integers:
        """The index of the page that each refers to, or -1 if that has gone."""
        if not len(self._pages):
            return np.full(len(links), -1)
        indices = self._index_by_row.take(links & ROW_MASK, mode="clip")
        return np.where(self._own[indices] == links, indices, -1)

    def runs(self) -> list[_Run]:
        """Those whose links lead back to a first page."""
        links = self._rows.link[self._pages]
        begins_run = np.ones(len(links), bool)
        begins_run[1:] = links[1:] != self._own[:-1]
        starts = np.flatnonzero(begins_run)
        stops = np.append(starts, len(links))[1:]
        positions = self._rows.place[self._pages[starts]] & POSITION_MASK
        linked = self.find(links[starts])
        parents = np.searchsorted(starts, linked, side="right") - 1
        reached: dict[int, _Run] = {}
        by_position = np.argsort(positions)
        for number, start, stop, position, before, parent_number in zip(
            by_position.tolist(),
            *(each[by_position].tolist() for each in (starts, stops, positions, linked, parents)),
            strict=True,
        ):
            parent = reached.get(parent_number)
            if position == 0:
                reached[number] = _Run(start, stop, None, 0, start)
            elif parent:
                reached[number] = _Run(start, stop, parent, before + 1, start)
                parent.is_leaf &= before + 1 < parent.stop
        return list(reached.values())


def _insertions(
    layout: Layout, leaf: _Run, namespace: Namespace, companions: Integers
) -> Iterator[Insertion]:
    """Pages beyond the last window or state are left out, since no hit could end there."""
    lineage = leaf.lineage()
    path = [slice(run.start, stop) for run, stop in lineage]
    known = sum(min(run.known_stop, stop) - run.start for run, stop in lineage)
    if len(layout.pools) == 1:
        yield Insertion(path, known, namespace)
        known = sum(part.stop - part.start for part in path)
    else:
        first_new = known
        new = np.concatenate([companions[part] for part in _after(path, known)])
        ends = _window_ends(new) if layout.windows else _state_ends(new)
        for window_start, stop, state in ends:
            shortened = _before(path, first_new + stop)
            yield Insertion(shortened, known, namespace, first_new + window_start, state)
            known = first_new + stop
    for (run, _), part in zip(lineage, _before(path, known), strict=False):
        run.known_stop = max(run.known_stop, part.stop)


def _window_ends(companions: Integers) -> list[tuple[int, int, int]]:
    edges = np.flatnonzero(np.diff(companions > 0, prepend=False, append=False))
    return [(start, stop, 0) for start, stop in edges.reshape(-1, 2).tolist()]


def _state_ends(companions: Integers) -> list[tuple[int, int, int]]:
    return [(0, at + 1, int(companions[at])) for at in np.flatnonzero(companions).tolist()]


def _rows_of(pool: Pool, rows: Integers) -> Integers:
    start, stop = np.searchsorted(rows, [pool.rows.start, pool.rows.stop])
    return rows[start:stop]


def _before(path: list[slice], count: int) -> list[slice]:
    parts = []
    for part in path:
        if count > 0:
            parts.append(slice(part.start, min(part.stop, part.start + count)))
        count -= part.stop - part.start
    return parts


def _after(path: list[slice], count: int) -> list[slice]:
    parts = []
    for part in path:
        if count < part.stop - part.start:
            parts.append(slice(part.start + max(count, 0), part.stop))
        count -= part.stop - part.start
    return parts
