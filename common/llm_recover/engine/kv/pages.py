"""One rank's KV pool, at this process's own addresses. It is the same on every device."""

import secrets
from collections.abc import Iterable, Mapping

from llm_recover.contract import control
from llm_recover.engine.lifeline import Lifeline, borrow
from llm_recover.memory.kv import KvRegion, retry_while_reclaiming
from llm_recover.system.wire import close_all


class KvPages:
    """`spans` are the byte offsets in each region that get pages.

    Every engine of a replica must give spans of the same sizes, in the same order.
    """

    def __init__(
        self,
        lifeline: Lifeline,
        spans: Mapping[KvRegion, Iterable[range]],
        are_private: bool = False,
    ) -> None:
        self._lifeline = lifeline
        self._are_private = are_private or not lifeline.assignment.keep_kv
        self._granules = {region: region.granules(wanted) for region, wanted in spans.items()}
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
        self.id, descriptors = self._borrow()
        unused = iter(descriptors)
        try:
            for region, granules in self._granules.items():
                region.put(granules, unused if descriptors else None)
        except BaseException:
            self.drop()
            raise
        finally:
            close_all(descriptors)

    def _borrow(self) -> tuple[str, list[int]]:
        own_pages: tuple[str, list[int]] = secrets.token_hex(16), []
        if self._are_private:
            return own_pages
        sizes = [len(span) for granules in self._granules.values() for span in granules]
        device = self._lifeline.rank_device
        name = str(self._lifeline.place)
        return borrow(control.BorrowKvPages(name, device, sizes)) or own_pages
