"""The supervisor's lease on one KV pool in GMS."""

import os
import secrets
from collections.abc import Sequence
from pathlib import Path

from llm_recover.gms import client
from llm_recover.gms.protocol import SetKey, Want
from llm_recover.system.wire import close_all

_REPLY_SECONDS = 15  # a promotion may be waiting


class KvHold:
    """A write lease that is never committed, so that GMS gives the set to nobody else, and frees
    it with this process. Its descriptors let it outlive GMS."""

    def __init__(
        self, sockets: Sequence[Path], device: str, sizes: Sequence[int], label: str
    ) -> None:
        self.key = SetKey(device, f"kv-{secrets.token_hex(16)}")
        self.sizes = list(sizes)
        self.descriptors: list[int] = []
        self._label = label
        self._path = client.server_for(sockets, device, _REPLY_SECONDS)
        self.lease = self._acquire()
        try:
            for size in sizes:
                self.descriptors.append(self.lease.allocate(size)[1])
        except BaseException:
            self.close()
            raise

    def hand_to_new_server(self) -> None:
        lease = self._acquire()
        try:
            for size, memory in zip(self.sizes, self.descriptors, strict=True):
                os.close(lease.allocate(size, memory=memory)[1])
        except BaseException:
            lease.close()
            raise
        self.lease.close()
        self.lease = lease

    def close(self) -> None:
        self.lease.close()
        close_all(self.descriptors)
        self.descriptors = []

    def _acquire(self) -> client.Lease:
        return client.Lease(
            self._path,
            self.key,
            Want.WRITE,
            _REPLY_SECONDS,
            self._label,
            unlisted=True,
            reply_timeout=_REPLY_SECONDS,
        )
