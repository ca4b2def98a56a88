"""The description of a model's tensors that is committed with their bytes."""

from collections.abc import Iterator
from typing import Any, Literal

import torch
from msgspec import Struct
from torch import nn

from llm_recover.errors import UsageError

# Part of every fingerprint, so that no reader ever meets a manifest of another version.
VERSION = 1

Kind = Literal["parameter", "buffer", "attribute"]


class StorageRecord(Struct):
    size: int
    shared: bool = False  # mapped read-only; otherwise each process has a copy that it may write
    slab: int | None = None
    offset: int = 0
    host_bytes: bytes | None = None  # for what a model on a GPU keeps on the CPU


class TensorRecord(Struct):
    names: list[tuple[str, Kind]]  # several if the tensor is tied
    storage: int
    dtype: str
    shape: list[int]
    stride: list[int]
    offset: int


class Manifest(Struct):
    storages: list[StorageRecord]
    tensors: list[TensorRecord]
    never_loaded: list[str]  # on the meta device even in the writer
    metadata: dict[str, Any]


def _holders(module: nn.Module) -> dict[Kind, dict[str, Any]]:
    return {"parameter": module._parameters, "buffer": module._buffers, "attribute": vars(module)}


def install(module: nn.Module, name: str, kind: Kind, tensor: torch.Tensor) -> None:
    """Set a module's tensor, even if it has one of another kind under that name."""
    holders = _holders(module)
    for other, holder in holders.items():
        if other != kind:
            holder.pop(name, None)
    holders[kind][name] = tensor


def named_tensors(model: nn.Module) -> Iterator[tuple[str, Kind, torch.Tensor]]:
    """Every tensor that a module holds directly, under each of its names."""
    for path, module in model.named_modules(remove_duplicate=False):
        for kind, holder in _holders(module).items():
            for name, value in list(holder.items()):
                if isinstance(value, torch.Tensor):
                    yield f"{path}.{name}" if path else name, kind, value


def meta_tensor_names(model: nn.Module) -> list[str]:
    """Tensors without data, also those in a module's lists, tuples and dicts."""
    names = [name for name, _, tensor in named_tensors(model) if tensor.is_meta]
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if name not in ("_parameters", "_buffers") and isinstance(value, list | tuple | dict):
                items = value.values() if isinstance(value, dict) else value
                if any(isinstance(item, torch.Tensor) and item.is_meta for item in items):
                    names.append(f"{path}.{name}".removeprefix("."))
    return names


def describe(model: nn.Module, device: torch.device) -> tuple[Manifest, list[torch.UntypedStorage]]:
    """The manifest, with no storage placed yet, and the storages in the order of its records.

    Parameters are shared. Scalars, buffers and plain attributes are what engines write after
    loading (KV scales, workspaces), so those stay private.
    """
    manifest = Manifest([], [], meta_tensor_names(model), {})
    storages: list[torch.UntypedStorage] = []
    indexes: dict[int, int] = {}
    records: dict[int, TensorRecord] = {}
    for name, kind, tensor in named_tensors(model):
        if tensor.is_meta:
            continue
        _check_plain(name, tensor, device)
        storage = tensor.untyped_storage()
        index = indexes.setdefault(storage._cdata, len(storages))
        if index == len(storages):
            storages.append(storage)
            host_bytes = None if tensor.device == device else _bytes_of(storage)
            manifest.storages.append(StorageRecord(storage.nbytes(), host_bytes=host_bytes))
        if kind == "parameter" and tensor.numel() > 1 and tensor.device == device:
            manifest.storages[index].shared = True
        if id(tensor) not in records:
            dtype = str(tensor.dtype).removeprefix("torch.")
            layout = list(tensor.shape), list(tensor.stride()), int(tensor.storage_offset())
            records[id(tensor)] = TensorRecord([], index, dtype, *layout)
        records[id(tensor)].names.append((name, kind))
    manifest.tensors = list(records.values())
    return manifest, storages


def _bytes_of(storage: torch.UntypedStorage) -> bytes:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy().tobytes()


def _check_plain(name: str, tensor: torch.Tensor, device: torch.device) -> None:
    wraps_others = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if tensor.layout != torch.strided or tensor.is_quantized or wraps_others:
        raise UsageError(f"{name} cannot be shared: it is not a plain strided tensor")
    if tensor.device not in (device, torch.device("cpu")):
        raise UsageError(f"{name} cannot be shared: it is on {tensor.device}, not on {device}")
