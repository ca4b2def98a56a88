"""One rank's KV pool, at this process's own addresses. It is the same on every device."""

import secrets
from collections.abc import Collection, Iterable, Mapping

from llm_recover.contract import control
from llm_recover.engine.lifeline import Lifeline, borrow
from llm_recover.memory.kv import KvRegion, retry_while_reclaiming
from llm_recover.system.wire import close_all


class KvPages:
    """`spans` are the byte offsets in each region that get pages.

    Every engine of a replica must give spans of the same sizes, in the same order. Only those
    in `scratch`, whose contents nobody keeps, may differ after a reload without a loss of the rest.
    """

    def __init__(
        self,
        lifeline: Lifeline,
        spans: Mapping[KvRegion, Iterable[range]],
        are_private: bool = False,
        scratch: Collection[KvRegion] = (),
    ) -> None:
        self._lifeline = lifeline
        self._are_private = are_private or not lifeline.assignment.keep_kv
        self._granules = {region: region.granules(wanted) for region, wanted in spans.items()}
        self._scratch = scratch
        self.id = ""  # equal in two engines only if they have mapped the same pages

    def map(self, timeout: float = 0) -> None:
        """Only for an engine that is about to serve. All or nothing, and nothing is zeroed.

        The pages hold what the last engine left there, or junk: a `KvTable` tells which. They are
        this process's own if the cache is not kept. It waits up to `timeout` seconds for room.
        """
        self.drop()
        retry_while_reclaiming(self._map_all, timeout)

    def zero(self) -> None:
        for region in self._granules:
            region.zero()

    def drop(self) -> None:
        for region in self._granules:
            region.drop()

    def _map_all(self) -> None:
        name = str(self._lifeline.place)
        kept = [region for region in self._granules if region not in self._scratch]
        try:
            self.id = self._map(name, kept)
            if self._scratch:
                self._map(f"{name}, scratch", self._scratch)
        except BaseException:
            self.drop()
            raise

    def _map(self, name: str, regions: Collection[KvRegion]) -> str:
        pages_id, descriptors = self._borrow(name, regions)
        unused = iter(descriptors)
        try:
            for region in regions:
                region.put(self._granules[region], unused if descriptors else None)
        finally:
            close_all(descriptors)
        return pages_id

    def _borrow(self, name: str, regions: Collection[KvRegion]) -> tuple[str, list[int]]:
        own_pages: tuple[str, list[int]] = secrets.token_hex(16), []
        if self._are_private:
            return own_pages
        sizes = [len(span) for region in regions for span in self._granules[region]]
        device = self._lifeline.rank_device
        return borrow(control.BorrowKvPages(name, device, sizes)) or own_pages
