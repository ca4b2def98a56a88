"""A region whose pages come and go while its addresses stay."""

import time
from collections.abc import Callable, Iterable

from llm_recover.errors import OutOfMemoryError
from llm_recover.memory.backend import Access, Backend, Handle, map_and_release
from llm_recover.units import round_up

# The driver has no event for "a dead process's memory is free again".
_RECLAIM_RETRY_SECONDS = 0.005


def retry_while_reclaiming(attempt: Callable[[], None], timeout: float) -> None:
    """Repeat `attempt`, which must undo itself when it fails, until there is room for it."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return attempt()
        except OutOfMemoryError as error:
            if not timeout:
                raise
            if time.monotonic() >= deadline:
                raise OutOfMemoryError(
                    f"no room for the KV cache after waiting {timeout:g} s: {error}"
                ) from error
        time.sleep(_RECLAIM_RETRY_SECONDS)


class KvRegion:
    """Unbacked at first: any access faults. Backing is all or nothing, and comes zeroed.

    `pages` supplies physical memory of a given size; by default it is private to this process.
    """

    def __init__(
        self, backend: Backend, size: int, pages: Callable[[int], Handle] | None = None
    ) -> None:
        self._backend = backend
        self._pages = pages or backend.create
        self.size = round_up(size, backend.granularity)
        self.address = backend.reserve(self.size)
        self._backed: list[range] = []

    @property
    def backed_bytes(self) -> int:
        return sum(len(span) for span in self._backed)

    def back(self, spans: Iterable[range] | None = None, timeout: float = 0) -> None:
        """Replace the pages with fresh ones: everywhere, or under the byte offsets `spans`."""
        wanted = self._granules([range(self.size)] if spans is None else spans)
        self.drop()
        retry_while_reclaiming(lambda: self._map(wanted), timeout)

    def drop(self) -> None:
        if self._backed:
            self._backend.synchronize()
        while self._backed:
            span = self._backed.pop()
            self._backend.unmap(self.address + span.start, len(span))

    def close(self) -> None:
        self.drop()
        self._backend.unreserve(self.address, self.size)

    def _map(self, spans: list[range]) -> None:
        try:
            for span in spans:
                address, size = self.address + span.start, len(span)
                map_and_release(self._backend, address, size, self._pages(size), Access.READ_WRITE)
                self._backed.append(span)
                self._backend.zero(address, size)
            self._backend.synchronize()
        except BaseException:
            self.drop()
            raise

    def _granules(self, spans: Iterable[range]) -> list[range]:
        """The fewest aligned spans that cover `spans`."""
        granularity = self._backend.granularity
        merged: list[range] = []
        for span in sorted(filter(None, spans), key=lambda span: span.start):
            if span.start < 0 or span.stop > self.size:
                raise ValueError(f"{span} lies outside a region of {self.size} bytes")
            start, stop = span.start // granularity * granularity, round_up(span.stop, granularity)
            if merged and start <= merged[-1].stop:
                last = merged.pop()
                start, stop = last.start, max(stop, last.stop)
            merged.append(range(start, stop))
        return merged
