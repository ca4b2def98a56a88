"""Measures and limits an engine's use of its GPU."""

import logging

import torch

from llm_recover.engine.rank.budget import USUAL_CONTEXT_BYTES
from llm_recover.errors import DeviceError
from llm_recover.pytorch.device.storage import device_name
from llm_recover.system import device_usage

logger = logging.getLogger(__name__)


def used_by_device() -> dict[str, int]:
    """Device-wide use by UUID. NVML can tell before this process has a context."""
    try:
        return device_usage.used_by_device()
    except DeviceError as error:
        logger.warning("%s, so a CUDA context's size is assumed", error)
        return {}


def context_bytes(device: torch.device, used_before: dict[str, int]) -> int:
    """What this process has taken since `used_before`, outside torch's allocator."""
    name = device_name(device)
    grown = used_by_device().get(name, 0) - used_before.get(name, 0)
    free, total = torch.cuda.mem_get_info(device)
    # The growth is too small if the context is older than `used_before`, or if another process has
    # freed memory since.
    floor = min(total - free, USUAL_CONTEXT_BYTES)
    return max(grown - torch.cuda.memory_reserved(device), floor)


def limit_allocator(device: torch.device, limit: int) -> None:
    """At the limit torch frees its cache, and then raises, instead of taking more."""
    _, total = torch.cuda.mem_get_info(device)
    torch.cuda.set_per_process_memory_fraction(min(limit / total, 1.0), device)
