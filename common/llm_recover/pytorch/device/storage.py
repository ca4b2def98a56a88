"""Between torch's devices and storages and the backends' names and addresses."""

import gc

import torch

from llm_recover.errors import UsageError
from llm_recover.memory.host import HOST
from llm_recover.pytorch.device import torch_2_11
from llm_recover.pytorch.graph.reach import is_dense
from llm_recover.system import libc


def resolve_device(device: torch.device | str) -> torch.device:
    """The device as its tensors will report it."""
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or torch.version.hip:
        raise UsageError(f"{device} is neither the CPU nor an NVIDIA GPU")
    torch.cuda.init()
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def device_name(device: torch.device) -> str:
    """The name that the backends and GMS give it: "host", or a GPU's UUID."""
    device = resolve_device(device)
    if device.type == "cpu":
        return HOST
    # Imported late: a machine without a GPU need not have the CUDA bindings.
    from llm_recover.memory.cuda import visible_gpus

    return visible_gpus()[device.index]


def storage_at(address: int, size: int, device: torch.device) -> torch.UntypedStorage:
    """A storage over memory that torch does not own.

    The public routes, DLPack and the array interface, need the pages to be mapped already.
    """
    storage: torch.UntypedStorage = torch._C._construct_storage_from_data_pointer(  # type: ignore[assignment]
        address, device, size
    )
    return storage


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def live_tensors(device: torch.device) -> list[torch.Tensor]:
    """All that Python knows of on the device."""
    tensors = filter(is_dense, gc.get_objects())
    return [
        tensor for tensor in tensors if tensor.device == device and tensor.layout == torch.strided
    ]


def repoint(storage: torch.UntypedStorage, target: torch.UntypedStorage) -> None:
    """Move every tensor over `storage` to the memory of `target`, which takes the old memory.

    Assigning to `.data` would miss the views and aliases that we cannot reach.
    """
    if torch.__version__ < "2.12":
        torch_2_11.swap_memory(storage, target)
    else:
        storage._swap_data_ptr_(target)  # type: ignore[attr-defined]


def return_idle_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
    else:
        libc.trim_heap()
