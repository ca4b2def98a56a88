"""Keeps a parked engine's process groups from burning CPU time."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from torch.distributed import distributed_c10d

_c10d: Any = distributed_c10d


@contextmanager
def one_thread_for_lone_groups() -> Iterator[None]:
    """Gloo groups of one member that are created inside share a device.

    Each device has a thread that wakes a hundred times a second, and an engine creates a dozen
    such groups. They never send a byte. Torch's `new_group` ignores the options that would
    name a device, so its class is replaced for a while.
    """
    stock: Any = _c10d.ProcessGroupGloo
    devices: list[object] = []

    class DeviceSharingGroup(stock):  # type: ignore[misc]
        def __init__(self, store: object, rank: int, size: int, **settings: Any) -> None:
            timeout: timedelta = settings.pop("timeout")
            if devices and size == 1 and not any(settings.values()):
                options = stock._Options()
                options._devices = devices
                options._timeout = timeout
                super().__init__(store, rank, size, options)
                return
            super().__init__(store, rank, size, timeout=timeout, **settings)
            if size == 1:
                devices[:] = self.options._devices

    _c10d.ProcessGroupGloo = DeviceSharingGroup
    try:
        yield
    finally:
        _c10d.ProcessGroupGloo = stock
