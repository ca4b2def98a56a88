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
    such groups. They never send a byte. Torch ignores the options that could say this.
    """
    stock: Any = _c10d.ProcessGroupGloo
    devices: list[object] = []

    class Sharing(stock):  # type: ignore[misc]
        def __init__(self, store: object, rank: int, size: int, **settings: Any) -> None:
            timeout: timedelta = settings.pop("timeout")
            if devices and size == 1 and not any(settings.values()):
                options = stock._Options()
                options._devices, options._timeout = devices, timeout
                super().__init__(store, rank, size, options)
                return
            super().__init__(store, rank, size, timeout=timeout, **settings)
            if size == 1:
                devices[:] = self.options._devices

    _c10d.ProcessGroupGloo = Sharing
    try:
        yield
    finally:
        _c10d.ProcessGroupGloo = stock
