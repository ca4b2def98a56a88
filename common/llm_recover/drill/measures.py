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
    processes |= {child for process in processes for child in process.children(recursive=True)}
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # a compiler's helper, say
            regions = process.memory_maps()
            total += sum(region.pss for region in regions if "memfd:llm-recover" not in region.path)
    return total


class DeviceMemory:
    """Growth since it was made. It is device-wide, since a container hides who holds what."""

    def __init__(self, gpus: Sequence[str]) -> None:
        self._before = _used(gpus)

    def grown(self, devices: Iterable[str]) -> dict[str, int]:
        now = _used([device for device in devices if device in self._before])
        return {device: used - self._before[device] for device, used in now.items()}

    def taken(self, devices: Iterable[str]) -> dict[str, int]:
        """The growth of those on which something has come to lie."""
        grown = self.grown(devices)
        return {device: size for device, size in grown.items() if size > _DRIVER_SLACK_BYTES}

    def not_reclaimed(self, devices: Collection[str]) -> dict[str, int]:
        """After the driver has had time to take back what dead processes held."""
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
