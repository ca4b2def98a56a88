"""The figures of a drill that come from a server or from the machine."""

import re
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

import psutil

from llm_recover.contract.status import EngineStatus
from llm_recover.drill.command import DrillCommand
from llm_recover.errors import DeviceError
from llm_recover.servers.client import CompletionClient, RequestError
from llm_recover.system.device_usage import used_by_device
from llm_recover.system.units import MIB

_RECLAIM_SECONDS = 60
_DRIVER_SLACK_BYTES = 32 * MIB  # less than any CUDA context


def kv_tokens(command: DrillCommand) -> int | None:
    """The size of the server's KV cache, if it tells."""
    if not command.service.kv_tokens:
        return None
    route, pattern = command.service.kv_tokens
    with suppress(RequestError):  # its operator has turned that route off
        if found := re.search(pattern, command.client.get(route)):
            return int(found[1])
    return None


def resumed_streams(client: CompletionClient) -> int:
    found = re.findall(r"^llm_recover_requests_resumed_total (.+)", client.get("/metrics"), re.M)
    return int(float(found[0]))


def host_bytes(engine: EngineStatus) -> int:
    """Its proportional share of what it maps, apart from the weights."""
    processes = set(map(psutil.Process, engine.pids))
    for parent in list(processes):
        processes.update(parent.children(recursive=True))
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # a short-lived child, such as a compiler
            regions = process.memory_maps()
            total += sum(region.pss for region in regions if "memfd:llm-recover" not in region.path)
    return total


class DeviceMemory:
    """How much more of each GPU is in use than when this was made.

    It measures whole devices, since a container hides which process holds what.
    """

    def __init__(self, gpus: Sequence[str]) -> None:
        self._before = _used(gpus)

    def grown(self, devices: Iterable[str]) -> dict[str, int]:
        now = _used([device for device in devices if device in self._before])
        return {device: used - self._before[device] for device, used in now.items()}

    def taken(self, devices: Iterable[str]) -> dict[str, int]:
        """The growth of the devices where it is too large to be the driver's own."""
        grown = self.grown(devices)
        return {device: size for device, size in grown.items() if size > _DRIVER_SLACK_BYTES}

    def not_reclaimed(self, devices: Collection[str]) -> dict[str, int]:
        """What is still taken, once the driver has had time to free what dead processes held."""
        deadline = time.monotonic() + _RECLAIM_SECONDS
        while (taken := self.taken(devices)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return taken


def _used(gpus: Sequence[str]) -> dict[str, int]:
    """Nothing is measured where NVML does not tell."""
    with suppress(DeviceError):
        if gpus:
            return {gpu: used for gpu, used in used_by_device().items() if gpu in gpus}
    return {}
