"""Describes a loaded model. With code of the product, it would share the blind spots."""

import enum
import functools

import torch
import xxhash

from tests.simulated_gpu.torch_on_host import bytes_of

_PLAIN = (bool, int, float, str, torch.dtype, enum.Enum)
# Transformers skips its random initialisation on the meta device, and notes that.
_IGNORED = {*vars(torch.nn.Module()), "_is_hf_initialized"}
_ENGINES = ("vllm.model_executor", "vllm.v1.attention", "sglang.srt.layers", "sglang.srt.models")


def describe(models):
    """`tensors` and `values`, each by its path."""
    tensors, values, seen = {}, {}, set()

    @functools.cache
    def digest(storage):
        return xxhash.xxh3_64_hexdigest(bytes_of(storage).cpu().numpy())

    def visit(path, value):
        if value is None:  # as good as absent
            return
        if isinstance(value, _PLAIN):
            values[path] = repr(value)
        elif isinstance(value, torch.Tensor):
            storage = value.untyped_storage()
            layout = value.dtype, value.device, value.shape, value.stride(), value.storage_offset()
            tensors[path] = {
                "layout": repr(layout),
                "is_parameter": isinstance(value, torch.nn.Parameter),
                "address": storage.data_ptr(),
                "size": storage.nbytes(),
                "bytes": None if value.is_meta else digest(storage),
            }
            values.update({f"{path}.{k}": repr(v) for k, v in vars(value).items() if _is_plain(v)})
        elif id(value) not in seen:
            if not isinstance(value, list | tuple):
                seen.add(id(value))
            for name, child in sorted(_children(value), key=lambda item: str(item[0])):
                visit(f"{path}.{name}", child)

    named = [item for n, model in enumerate(models) for item in model.named_modules(prefix=str(n))]
    seen.update(id(module) for _, module in named)
    for path, module in named:
        for name, child in _children(module):
            visit(f"{path}.{name}", child)
    return {"tensors": tensors, "values": values}


def _is_plain(value):
    return isinstance(value, _PLAIN)


def _children(value):
    if isinstance(value, torch.nn.Module):
        own = {k: v for k, v in vars(value).items() if k not in _IGNORED}
        return (own | value._parameters | value._buffers | value._modules).items()
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if type(value).__module__.startswith(_ENGINES):
        return getattr(value, "__dict__", {}).items()
    return []
