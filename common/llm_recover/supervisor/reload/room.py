"""Whether another checkpoint fits beside the one that serves, as far as its files tell."""

import asyncio
from collections.abc import Collection
from pathlib import Path

from llm_recover.contract import flags
from llm_recover.contract.pins import Hub, Input
from llm_recover.errors import RecoverError
from llm_recover.memory.host import HOST
from llm_recover.snapshot import contents
from llm_recover.supervisor.launcher import Launcher
from llm_recover.supervisor.state.baseline import Baseline
from llm_recover.system import device_usage, host_memory
from llm_recover.system.units import format_bytes

# A folder may hold its weights in several formats. Engines take the first of these that it has.
_FORMATS = (".safetensors", ".bin", ".pt", ".gguf")


async def require(old: Launcher, baseline: Baseline, new: Launcher) -> None:
    """Weights that are yet to be downloaded are left to the engine's own check."""
    model = flags.model_in(new.service.engine_arguments)
    loaded = {file for plan in baseline.weights for file in plan.files}
    if not (model and loaded):
        return
    source = _input_for(model, new)
    await new.inputs.locate(source)
    links = new.inputs.pin_of(source).links
    suffix = next((s for s in _FORMATS if any(name.endswith(s) for name in links)), "")
    identities = {known for plan in baseline.weights for known in plan.files.values()}
    weights = [link for name, link in links.items() if name.endswith(suffix)]
    if any(link.identity in identities for link in weights):
        return
    files = [link.target for link in weights]
    resident = old.gms.status().committed_bytes
    shortage = await asyncio.to_thread(_shortage, files, loaded, resident, baseline)
    if shortage and not await _have_same_bytes(files, loaded):
        raise RecoverError(f"both checkpoints do not fit: {shortage}; nothing was changed")


def _input_for(model: str, new: Launcher) -> Input:
    """As the engine will name it, so that it is pinned only once."""
    values = flags.values_by_flag(new.service.engine_arguments)
    revision = next(iter(values.get("--revision", ())), None)
    download_dir = next(iter(values.get("--download-dir", ())), None)
    return Input(model, "model", Hub(revision, download_dir))


def _shortage(
    files: Collection[str], loaded: Collection[str], resident: int, baseline: Baseline
) -> str | None:
    # Loading may widen or quantise the files' bytes. It is taken to do so as it did before.
    growth = resident / old_size if (old_size := _size_of(loaded)) else 1
    needed = int(_size_of(files) * growth)
    if needed > (free := host_memory.available_bytes()):  # it is loaded there first
        return _describe(needed, "the host's memory", free)
    if baseline.devices == [HOST]:
        return None
    needed //= len(baseline.devices)
    # The primary's activations may yet take as much as a shadow's.
    margin = max(plan.kv.shadow_allocator_limit for plan in baseline.plans)
    free_by_device = device_usage.free_by_device()
    for device in baseline.devices:
        if device in free_by_device and needed > (spare := max(free_by_device[device] - margin, 0)):
            return _describe(needed, device, spare)
    return None


def _describe(needed: int, place: str, spare: int) -> str:
    takes = f"the new one takes about {format_bytes(needed)} of {place}"
    return f"{takes}, which can spare {format_bytes(spare)}"


def _size_of(files: Collection[str]) -> int:
    return sum(Path(file).stat().st_size for file in files if Path(file).exists())


async def _have_same_bytes(files: Collection[str], loaded: Collection[str]) -> bool:
    """A copy needs no room on a device, since equal tensors are shared."""
    if await asyncio.to_thread(lambda: _size_of(files) != _size_of(loaded)):
        return False
    digests = await contents.digests_of([*files, *loaded])
    return sorted(digests.get(file, file) for file in files) == sorted(
        digests.get(file, "") for file in loaded
    )
