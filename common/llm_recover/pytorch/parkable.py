"""A buffer for a KV cache, which an idle process can keep without paying for."""

from collections.abc import Iterable

import torch

from llm_recover.memory import open_backend
from llm_recover.memory.kv import KvRegion
from llm_recover.pytorch.device.storage import device_name, resolve_device, storage_at


class ParkableBuffer:
    """`tensor` keeps its address for life, so views and captured CUDA graphs stay valid.

    It starts parked. Any access to a part that is not backed faults.
    """

    def __init__(self, nbytes: int, device: torch.device | str) -> None:
        device = resolve_device(device)
        self._region = KvRegion(open_backend(device_name(device)), nbytes)
        storage = storage_at(self._region.address, nbytes, device)
        self.tensor = torch.empty(0, dtype=torch.uint8, device=device).set_(storage)

    @property
    def backed_bytes(self) -> int:
        return self._region.backed_bytes

    def back(self, spans: Iterable[range] | None = None, *, timeout: float = 0) -> None:
        """Replace all pages with zeroed ones: everywhere, or only under the byte `spans`.

        Waits up to `timeout` seconds for room. After a failure the buffer is parked.
        """
        self._region.back(spans, timeout)

    def park(self) -> None:
        """Give the pages back. Their contents are lost."""
        self._region.drop()

    def close(self) -> None:
        """Give the addresses back too. `tensor` must not be used again."""
        self._region.close()
