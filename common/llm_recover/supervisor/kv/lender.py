"""Lends the KV pools and their tables. Only pools that are not there yet need GMS to answer."""

import logging
import os
from collections.abc import Callable, Coroutine
from typing import Any

from llm_recover.contract import control
from llm_recover.errors import GmsError, OutOfMemoryError
from llm_recover.memory.host import HOST
from llm_recover.supervisor.engines.link import Link
from llm_recover.supervisor.kv.fence import Fence
from llm_recover.supervisor.state.gms import Gms
from llm_recover.supervisor.state.kv_hold import KvHold
from llm_recover.system import scarcity
from llm_recover.system.wire import MAX_DESCRIPTORS, close_all

logger = logging.getLogger(__name__)


class KvLender:
    """`holder` names the one engine that may borrow now."""

    def __init__(self, gms: Gms, holder: Callable[[], str | None]) -> None:
        self.fence = Fence()
        self._gms = gms
        self._holder = holder
        self._pools: dict[str, KvHold] = {}
        self._tables: dict[str, int] = {}

    async def lend(self, engine: str, link: Link, request: control.BorrowKv) -> None:
        if engine != self._holder():
            await link.send(control.Refused(f"{engine} may not touch the KV cache now"))
            return
        if isinstance(request, control.BorrowKvTable):
            self.fence.add_writer(link.pid, HOST)
            await _send(link, request.name, [await scarcity.retry_call(self._table, request)])
        else:
            self.fence.add_writer(link.pid, request.device)
            await self._lend_pool(engine, link, request)

    def drop(self) -> Coroutine[Any, Any, None]:
        """No later borrower gets what was lent so far. Awaiting the result frees it."""
        pools = list(self._pools.values())
        self._pools = {}
        close_all(list(self._tables.values()))
        self._tables = {}
        return self._gms.free_kv(pools)

    async def _lend_pool(self, engine: str, link: Link, request: control.BorrowKvPages) -> None:
        try:
            pool = await self._pool(engine, request)
        except OutOfMemoryError as error:
            await link.send(control.KvLoan(shortage=str(error)))
            return
        except GmsError as error:
            logger.error("the KV cache of %s will not outlive it: %s", engine, error)
            await self.fence.note_memory(request.device)
            await link.send(control.KvLoan())
            return
        await self.fence.note_memory(request.device)
        if engine == self._holder():  # it may have been killed meanwhile
            await _send(link, pool.key.fingerprint, pool.descriptors)

    async def _pool(self, engine: str, request: control.BorrowKvPages) -> KvHold:
        pool = self._pools.get(request.name)
        if pool and (pool.key.device, pool.sizes) == (request.device, request.sizes):
            return pool
        if pool:
            await self._gms.free_kv([self._pools.pop(request.name)])
        label = f"the KV cache of the replica with pid {os.getpid()}, {request.name}"
        pool = await self._gms.allocate_kv(request.device, request.sizes, label)
        if engine != self._holder():  # its successor may have a pool of this name by now
            await self._gms.free_kv([pool])
        else:
            self._pools[request.name] = pool
        return pool

    def _table(self, request: control.BorrowKvTable) -> int:
        if request.name not in self._tables:
            self._tables[request.name] = os.memfd_create("llm-recover-kv-table")
        table = self._tables[request.name]
        if os.fstat(table).st_size != request.size:
            os.ftruncate(table, 0)
            os.ftruncate(table, request.size)
        return table


async def _send(link: Link, memory_id: str, descriptors: list[int]) -> None:
    await link.send(control.KvLoan(memory_id, len(descriptors)))
    for start in range(0, len(descriptors), MAX_DESCRIPTORS):
        await link.send(control.Descriptors(), descriptors[start : start + MAX_DESCRIPTORS])
