"""A region whose pages come and go while its addresses stay."""

import time
from collections.abc import Callable, Iterable, Iterator

from llm_recover.errors import OutOfMemoryError
from llm_recover.memory.backend import Access, Backend, Handle, map_and_release
from llm_recover.system.units import MIB, round_up
from llm_recover.system.waiting import TICKS

# The driver has no event for "a dead process's memory is free again".
_RECLAIM_RETRY_SECONDS = 0.005
# Larger pieces would take more memory, and smaller ones more calls to the driver.
_LARGEST_FILLER_PIECE = 16 * MIB


def retry_while_reclaiming(attempt: Callable[[], None], timeout: float) -> None:
    """Repeat `attempt`, which must undo itself when it fails, until there is room for it."""
    waited = 0.0
    while True:
        began = time.monotonic()
        try:
            attempt()
            return
        except OutOfMemoryError as error:
            if not timeout:
                raise
            if waited >= timeout:
                raise OutOfMemoryError(
                    f"no room for the KV cache after waiting {timeout:g} s: {error}"
                ) from error
        time.sleep(_RECLAIM_RETRY_SECONDS)
        waited += min(time.monotonic() - began, timeout / TICKS)  # we may have been paused


class Filler:
    """A few allocations that are mapped again and again, to fill any number of addresses.

    Those addresses then alias each other. After `close` the allocations live while they are mapped.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._pieces: dict[int, Handle] = {}  # by size

    @property
    def nbytes(self) -> int:
        return sum(self._pieces)

    def map_piece(self, address: int, room: int) -> int:
        """Map the largest piece that fits in `room` bytes, and return its size."""
        size = self._backend.granularity
        while 2 * size <= min(room, _LARGEST_FILLER_PIECE):
            size *= 2
        if size not in self._pieces:
            self._pieces[size] = self._backend.create(size)
            self._zero(address, size)
        self._backend.map(address, size, self._pieces[size])
        return size

    def close(self) -> None:
        while self._pieces:
            _, handle = self._pieces.popitem()
            self._backend.release(handle)

    def _zero(self, address: int, size: int) -> None:
        self._backend.map(address, size, self._pieces[size])
        try:
            self._backend.set_access(address, size, Access.READ_WRITE)
            self._backend.zero(address, size)
        finally:
            self._backend.synchronize()
            self._backend.unmap(address, size)


class KvRegion:
    """Unbacked at first: any access faults. Backing is all or nothing."""

    def __init__(self, backend: Backend, size: int, address: int | None = None) -> None:
        """`address` lies in a reservation that an engine has made. Do not `close` such a region."""
        self._backend = backend
        self.size = round_up(size, backend.granularity)
        self.address = address or backend.reserve(self.size)
        self._backed: list[range] = []
        self._filled: list[range] = []

    @property
    def backed_bytes(self) -> int:
        return sum(len(span) for span in self._backed)

    def back(self, spans: Iterable[range] | None = None, timeout: float = 0) -> None:
        """Replace the pages with zeroed ones: everywhere, or under the byte offsets `spans`."""
        wanted = self.granules([range(self.size)] if spans is None else spans)
        self.drop()
        retry_while_reclaiming(lambda: self.put(wanted), timeout)
        try:
            self.zero()
        except BaseException:
            self.drop()
            raise

    def put(self, granules: list[range], descriptors: Iterator[int] | None = None) -> None:
        """Map pages into an unbacked region as they are: the next descriptors', or new ones."""
        try:
            for span in granules:
                size = len(span)
                if descriptors is None:
                    handle = self._backend.create(size)
                else:
                    handle = self._backend.import_fd(next(descriptors))
                address = self.address + span.start
                map_and_release(self._backend, address, size, handle, Access.READ_WRITE)
                self._backed.append(span)
        except BaseException:
            self.drop()
            raise

    def zero(self) -> None:
        for span in self._backed:
            self._backend.zero(self.address + span.start, len(span))
        self._backend.synchronize()

    def fill_gaps(self, filler: Filler) -> None:
        """Map `filler` wherever `back` has put no pages. Then call `set_gap_access`."""
        for gap in self._gaps():
            start = gap.start
            while start < gap.stop:
                size = filler.map_piece(self.address + start, gap.stop - start)
                self._filled.append(range(start, start + size))
                start += size

    def set_gap_access(self, access: Access) -> None:
        for gap in self._gaps():
            self._backend.set_access(self.address + gap.start, len(gap), access)

    def drop(self) -> None:
        if self._backed or self._filled:
            self._backend.synchronize()
        for spans in (self._backed, self._filled):
            while spans:
                span = spans.pop()
                self._backend.unmap(self.address + span.start, len(span))

    def close(self) -> None:
        self.drop()
        self._backend.unreserve(self.address, self.size)

    def _gaps(self) -> list[range]:
        starts = [0, *(span.stop for span in self._backed)]
        stops = [*(span.start for span in self._backed), self.size]
        return [
            range(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop
        ]

    def granules(self, spans: Iterable[range]) -> list[range]:
        """The fewest aligned spans that cover `spans`."""
        granularity = self._backend.granularity
        merged: list[range] = []
        not_empty = [span for span in spans if span]
        for span in sorted(not_empty, key=lambda span: span.start):
            if span.start < 0 or span.stop > self.size:
                raise ValueError(f"{span} lies outside a region of {self.size} bytes")
            start = span.start - span.start % granularity
            stop = round_up(span.stop, granularity)
            if merged and start <= merged[-1].stop:
                last = merged.pop()
                start = last.start
                stop = max(stop, last.stop)
            merged.append(range(start, stop))
        return merged
