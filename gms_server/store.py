"""The allocation sets: physical memory that this process creates and exports, but never maps."""

import asyncio
import logging
from dataclasses import dataclass, field

from gms_server.leases import Discard, Effect, LeaseError, Leases, State
from llm_recover.errors import DeviceError, OutOfMemoryError
from llm_recover.gms.protocol import SetInfo, SetKey, Want
from llm_recover.memory import open_backend
from llm_recover.memory.backend import Backend, Handle
from llm_recover.units import format_bytes
from llm_recover.wire import close_all

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Claim:
    """A client's lease, or its place in the queue for one."""

    key: SetKey
    label: str
    granted: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class AllocationSet:
    backend: Backend
    leases: Leases = field(default_factory=Leases)
    handles: dict[int, Handle] = field(default_factory=dict)
    sizes: dict[int, int] = field(default_factory=dict)
    next_id: int = 0  # starts anew with every writer, so that equal loads get equal layouts
    manifest: bytes = b""
    label: str = ""

    def free(self, allocation: int) -> None:
        self.backend.release(self._handle(allocation))
        del self.handles[allocation], self.sizes[allocation]

    def export(self, allocations: list[int]) -> list[int]:
        descriptors: list[int] = []
        try:
            for allocation in allocations:
                descriptors.append(self.backend.export_fd(self._handle(allocation)))
        except BaseException:
            close_all(descriptors)
            raise
        return descriptors

    def _handle(self, allocation: int) -> Handle:
        if allocation not in self.handles:
            raise LeaseError(f"the set has no allocation {allocation}")
        return self.handles[allocation]


class Store:
    def __init__(self, only_device: str | None = None) -> None:
        self.only_device = only_device
        self._backends = {only_device: open_backend(only_device)} if only_device else {}
        self._sets: dict[SetKey, AllocationSet] = {}

    def request(self, claim: Claim, want: Want) -> None:
        if claim.key not in self._sets:
            self._sets[claim.key] = AllocationSet(self._backend(claim.key.device))
        self._apply(claim.key, self._sets[claim.key].leases.request(claim, want))

    def leave(self, claim: Claim) -> None:
        self._apply(claim.key, self._sets[claim.key].leases.leave(claim))

    def leased(self, claim: Claim) -> AllocationSet:
        return self._sets[claim.key]

    def allocate(self, claim: Claim, size: int) -> tuple[int, int]:
        """The new allocation's id and descriptor."""
        target = self._writable(claim)
        allocation = target.next_id
        target.handles[allocation] = self._create(target.backend, size)
        target.sizes[allocation] = size
        target.next_id += 1
        try:
            return allocation, target.export([allocation])[0]
        except DeviceError:
            target.free(allocation)
            raise

    def free(self, claim: Claim, allocation: int) -> None:
        self._writable(claim).free(allocation)

    def commit(self, claim: Claim, manifest: bytes) -> None:
        target = self._writable(claim)
        target.manifest = manifest
        self._apply(claim.key, target.leases.commit(claim))
        logger.info("committed %r: %s", target.label, format_bytes(sum(target.sizes.values())))

    def describe(self) -> list[SetInfo]:
        return [
            SetInfo(
                key,
                held.label,
                "writing" if held.leases.state is State.WRITING else "committed",
                sum(held.sizes.values()),
                len(held.sizes),
                len(held.leases.readers),
            )
            for key, held in self._sets.items()
            if held.leases.state is not State.EMPTY
        ]

    def evict(self, fingerprint: str) -> list[SetInfo]:
        evicted = [info for info in self._idle() if info.key.fingerprint.startswith(fingerprint)]
        for info in evicted:
            self._evict(info)
        return evicted

    def _idle(self) -> list[SetInfo]:
        return [info for info in self.describe() if self._sets[info.key].leases.evictable]

    def _evict(self, info: SetInfo) -> None:
        self._apply(info.key, self._sets[info.key].leases.evict())
        logger.info("evicted %r: %s", info.label, format_bytes(info.size))

    def _create(self, backend: Backend, size: int) -> Handle:
        """Sets that nobody leases are a cache: they make way, oldest first."""
        while True:
            try:
                return backend.create(size)
            except OutOfMemoryError:
                idle = [info for info in self._idle() if info.key.device == backend.device]
                if not idle:
                    raise
                self._evict(idle[0])

    def _backend(self, device: str) -> Backend:
        if self.only_device not in (None, device):
            raise DeviceError(f"this GMS serves only {self.only_device}, not {device}")
        if device not in self._backends:
            self._backends[device] = open_backend(device)
        return self._backends[device]

    def _writable(self, claim: Claim) -> AllocationSet:
        if self._sets[claim.key].leases.writer is not claim:
            raise LeaseError("this needs the write lease")
        return self._sets[claim.key]

    def _apply(self, key: SetKey, effects: list[Effect]) -> None:
        target = self._sets[key]
        for effect in effects:
            if isinstance(effect, Discard):
                for allocation in list(target.handles):
                    target.free(allocation)
                target.manifest, target.next_id = b"", 0
            else:
                assert isinstance(effect.client, Claim)
                if effect.writable:
                    target.label = effect.client.label
                effect.client.granted.set()
        if target.leases.state is State.EMPTY and not target.leases.waiters:
            del self._sets[key]
