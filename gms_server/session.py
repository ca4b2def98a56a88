"""One client's connection. Whatever a client does wrong ends its own session and no other."""

import os
import socket
from contextlib import nullcontext, suppress

from gms_server.leases import LeaseError
from gms_server.store import Claim, SetStore
from llm_recover.errors import DeviceError, OutOfMemoryError, ProtocolError
from llm_recover.gms import protocol
from llm_recover.gms.protocol import Refused
from llm_recover.system import unix
from llm_recover.system.waiting import first_of, running_timeout
from llm_recover.system.wire import AsyncChannel, Message, close_all

STALL_SECONDS = 10.0


class Session:
    def __init__(self, store: SetStore, sock: socket.socket, stall: float = STALL_SECONDS) -> None:
        self._store = store
        self._stall = stall
        self._channel = AsyncChannel(sock, protocol.SERVER, stall)
        self._claim: Claim | None = None

    async def run(self) -> None:
        try:
            with suppress(OSError):  # the client is gone, or does not read
                refusal = await self._serve()
                self._leave()
                await self._channel.send(refusal)
        finally:
            self._leave()
            self._channel.close()

    async def _serve(self) -> Refused:
        """Answer requests until one deserves a hang-up, and return the reason."""
        peer = unix.peer_of(self._channel.socket)
        if not peer.trusted:
            return Refused("denied", f"GMS serves uid {os.geteuid()} and root, not uid {peer.uid}")
        try:
            while True:
                # A lease may be held in silence for ever; a connection without one may not.
                async with nullcontext() if self._claim else running_timeout(self._stall):
                    request = await self._channel.receive()
                given = self._channel.take_descriptors()
                try:
                    await self._answer(request, given)
                finally:
                    close_all(given)
        except ProtocolError as error:
            return Refused("protocol", str(error))
        except TimeoutError:
            return Refused("timeout", f"the client stalled for {self._stall:g} s")

    async def _answer(self, request: protocol.Request, given: list[int]) -> None:
        descriptors: list[int] = []
        try:
            reply, descriptors = await self._handle(request, given)
        except LeaseError as error:
            reply = Refused("lease", str(error))
        except OutOfMemoryError as error:
            reply = Refused("out_of_memory", str(error))
        except DeviceError as error:
            reply = Refused("device", str(error))
        try:
            await self._channel.send(reply, descriptors)
        finally:
            close_all(descriptors)

    async def _handle(
        self, request: protocol.Request, given: list[int]
    ) -> tuple[Message, list[int]]:
        """The reply, and the descriptors that go with it."""
        match request:
            case protocol.Acquire():
                return await self._acquire(request), []
            case protocol.Allocate(size, wanted_id):
                memory = given[0] if given else None
                allocation, descriptor = self._store.allocate(self._held(), size, wanted_id, memory)
                return protocol.Allocated(allocation), [descriptor]
            case protocol.Free(allocation):
                self._store.free(self._held(), allocation)
                return protocol.Done(), []
            case protocol.Commit(manifest):
                self._store.commit(self._held(), manifest)
                return protocol.Done(), []
            case protocol.Export(ids):
                return protocol.Done(), self._store.leased(self._held()).export(ids)
            case protocol.Condemn():
                self._store.condemn(self._held())
                return protocol.Done(), []
            case protocol.ListSets(with_unlisted):
                sets = self._store.describe(with_unlisted)
                return protocol.Sets(sets, self._store.only_device), []
            case protocol.Evict(fingerprint, device):
                return protocol.Sets(self._store.evict(fingerprint, device)), []

    async def _acquire(self, request: protocol.Acquire) -> Message:
        if self._claim:
            raise LeaseError("a connection holds one lease at most")
        claim = Claim(request.key, request.label, request.unlisted)
        self._store.request(claim, request.want)
        self._claim = claim
        if not claim.granted.is_set():
            # A hang-up ends the wait too: a dead writer must not be granted a set to empty.
            hang_up = self._channel.readable()
            await first_of(claim.granted.wait(), hang_up, timeout=request.timeout)
        held = self._store.leased(claim)
        if not claim.granted.is_set():
            reason = (
                f"no {request.want} lease on {request.key.fingerprint} within "
                f"{request.timeout:g} s: the set is {held.leases.state} "
                f"and has {len(held.leases.readers)} readers"
            )
            self._leave()
            return Refused("timeout", reason)
        return protocol.Granted(held.leases.writer is claim, held.sizes, held.manifest)

    def _held(self) -> Claim:
        if self._claim is None:
            raise LeaseError("this needs a lease")
        return self._claim

    def _leave(self) -> None:
        if self._claim:
            self._store.leave(self._claim)
            self._claim = None
