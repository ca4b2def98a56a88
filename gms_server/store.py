"""The allocation sets: physical memory that this process creates and exports, but never maps."""

import asyncio
import logging
import os
import secrets
from dataclasses import dataclass, field
from typing import Literal, cast

from gms_server.leases import Effect, FreePages, LeaseError, Leases, SetState
from llm_recover.errors import DeviceError, OutOfMemoryError
from llm_recover.gms.protocol import SetInfo, SetKey, Want
from llm_recover.memory import open_backend
from llm_recover.memory.backend import Backend
from llm_recover.system.units import format_bytes
from llm_recover.system.wire import close_all

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Claim:
    """A client's lease, or its place in the queue for one."""

    key: SetKey
    label: str
    unlisted: bool = False
    granted: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class AllocationSet:
    """It holds descriptors, not handles: clients hand back a dead server's pages as descriptors."""

    backend: Backend
    leases: Leases = field(default_factory=Leases)
    descriptors: dict[int, int] = field(default_factory=dict)
    sizes: dict[int, int] = field(default_factory=dict)
    next_id: int = 0  # starts anew with every writer, so that equal loads get equal layouts
    manifest: bytes = b""
    label: str = ""
    unlisted: bool = False
    condemned: bool = False

    def free(self, allocation: int) -> None:
        os.close(self._descriptor(allocation))
        del self.descriptors[allocation]
        del self.sizes[allocation]

    def export(self, allocations: list[int]) -> list[int]:
        descriptors: list[int] = []
        try:
            for allocation in allocations:
                descriptors.append(_duplicate(self._descriptor(allocation)))
        except BaseException:
            close_all(descriptors)
            raise
        return descriptors

    @property
    def state(self) -> Literal["writing", "committed", "condemned"]:
        if self.leases.state is SetState.WRITING:
            return "writing"
        return "condemned" if self.condemned else "committed"

    def _descriptor(self, allocation: int) -> int:
        if allocation not in self.descriptors:
            raise LeaseError(f"the set has no allocation {allocation}")
        return self.descriptors[allocation]


def _duplicate(descriptor: int) -> int:
    try:
        return os.dup(descriptor)
    except OSError as error:
        raise DeviceError(f"dup failed: {error.strerror}") from error


class SetStore:
    def __init__(self, only_device: str | None = None) -> None:
        self.only_device = only_device
        self._backends = {only_device: open_backend(only_device)} if only_device else {}
        self._sets: dict[SetKey, AllocationSet] = {}

    def request(self, claim: Claim, want: Want) -> None:
        if claim.key not in self._sets:
            self._sets[claim.key] = AllocationSet(self._backend(claim.key.device))
        self._apply(claim.key, self._sets[claim.key].leases.request(claim, want))

    def leave(self, claim: Claim) -> None:
        held = self._sets[claim.key]
        self._apply(claim.key, held.leases.leave(claim))
        if held.condemned and held.leases.evictable:
            self._apply(claim.key, held.leases.evict())

    def leased(self, claim: Claim) -> AllocationSet:
        return self._sets[claim.key]

    def allocate(
        self, claim: Claim, size: int, wanted_id: int | None = None, memory: int | None = None
    ) -> tuple[int, int]:
        """The new allocation's id and descriptor."""
        target = self._writable(claim)
        allocation = target.next_id if wanted_id is None else wanted_id
        if allocation in target.sizes:
            raise LeaseError(f"the set already has an allocation {allocation}")
        if memory is None:
            target.descriptors[allocation] = self._create(target.backend, size)
        else:
            target.descriptors[allocation] = _duplicate(memory)
        target.sizes[allocation] = size
        target.next_id = max(target.next_id, allocation + 1)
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

    def condemn(self, claim: Claim) -> None:
        """Move the set and its readers to a name that nobody asks for. Waiters keep the old one."""
        key = claim.key
        held = self._sets[key]
        if claim not in held.leases.readers:
            raise LeaseError("this needs a read lease")
        if held.condemned:
            return
        held.condemned = True
        hidden = SetKey(key.device, secrets.token_hex(16))
        self._sets[hidden] = self._sets.pop(key)
        waiters = held.leases.waiters
        held.leases.waiters = {}
        for reader in held.leases.readers:
            cast(Claim, reader).key = hidden
        for waiter, want in waiters.items():
            self.request(cast(Claim, waiter), want)
        logger.warning("a reader has found %r corrupt", held.label)

    def describe(self, with_unlisted: bool = False) -> list[SetInfo]:
        return [
            SetInfo(
                key=key,
                label=held.label,
                state=held.state,
                size=sum(held.sizes.values()),
                allocations=len(held.sizes),
                readers=len(held.leases.readers),
            )
            for key, held in self._sets.items()
            if held.leases.state is not SetState.EMPTY and (with_unlisted or not held.unlisted)
        ]

    def evict(self, fingerprint: str, device: str | None) -> list[SetInfo]:
        evicted = [
            info
            for info in self._idle()
            if info.key.fingerprint.startswith(fingerprint) and device in (None, info.key.device)
        ]
        for info in evicted:
            self._evict(info)
        return evicted

    def _idle(self) -> list[SetInfo]:
        sets = self.describe(with_unlisted=True)
        return [info for info in sets if self._sets[info.key].leases.evictable]

    def _evict(self, info: SetInfo) -> None:
        self._apply(info.key, self._sets[info.key].leases.evict())
        logger.info("evicted %r: %s", info.label, format_bytes(info.size))

    def _create(self, backend: Backend, size: int) -> int:
        """A descriptor of new memory. To make room it evicts unleased sets, oldest first."""
        while True:
            try:
                handle = backend.create(size)
            except OutOfMemoryError:
                idle = [info for info in self._idle() if info.key.device == backend.device]
                if not idle:
                    raise
                self._evict(idle[0])
                continue
            try:
                return backend.export_fd(handle)
            finally:
                backend.release(handle)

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
            if isinstance(effect, FreePages):
                for allocation in list(target.sizes):
                    target.free(allocation)
                target.manifest = b""
                target.next_id = 0
            else:
                assert isinstance(effect.client, Claim)
                if effect.writable:
                    target.label = effect.client.label
                    target.unlisted = effect.client.unlisted
                effect.client.granted.set()
        if target.leases.state is SetState.EMPTY and not target.leases.waiters:
            del self._sets[key]
