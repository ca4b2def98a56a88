"""Computes torch's operators for the simulated GPU, on copies of their tensors in host memory.

Slow, and meant for loading tiny models: with it, post-processing gives real scales and layouts.
Results go back through the driver, so a write to read-only memory is still a fault. An engine's own
operator cannot be computed. Its new tensors get bytes that depend on all of its inputs.
"""

import torch
import xxhash
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

_SIMULATED = {"set_", "detach", "record_stream", "is_pinned", "resize_", "zero_", "_unsafe_view"}


def bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _is_on_gpu(value):
    if isinstance(value, torch.device):
        return value.type == "cuda"
    return isinstance(value, torch.Tensor) and value.is_cuda


def _over(storage, like):
    tensor = torch.empty(0, dtype=like.dtype, device=storage.device)
    return tensor.set_(storage, like.storage_offset(), like.shape, like.stride())


class TorchOnHost(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        leaves = tree_leaves((args, kwargs))
        is_simulated = operator.is_view or name in _SIMULATED or "empty" in name
        is_simulated |= torch.Tag.inplace_view in operator.tags
        has_meta = any(isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in leaves)
        has_meta |= kwargs.get("device") == torch.device("meta")
        if is_simulated or has_meta or not any(map(_is_on_gpu, leaves)):
            return operator(*args, **kwargs)
        if operator.namespace != "aten":
            result = operator(*args, **kwargs)
            make_up(filter(_is_on_gpu, tree_leaves(result)), list(filter(torch.is_tensor, leaves)))
            return result
        return _compute(operator, args, kwargs)


def _compute(operator, args, kwargs):
    copies, originals = {}, {}

    def to_host(value):
        if not _is_on_gpu(value):
            return value
        if isinstance(value, torch.device):
            return torch.device("cpu")
        storage = value.untyped_storage()
        if id(storage) not in copies:
            copies[id(storage)] = bytes_of(storage).cpu()
        copy = _over(copies[id(storage)].untyped_storage(), value)
        originals[id(copy)] = value
        return copy

    def to_gpu(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in originals:
            return originals[id(value)]
        return _over(bytes_of(value.untyped_storage()).cuda().untyped_storage(), value)

    host_args, host_kwargs = tree_map(to_host, (args, kwargs))
    result = operator(*host_args, **host_kwargs)
    parameters = operator._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    for tensor in filter(_is_on_gpu, tree_leaves(written)):
        bytes_of(tensor.untyped_storage()).copy_(copies[id(tensor.untyped_storage())])
    is_for_host = kwargs.get("device") == torch.device("cpu")
    is_for_host |= bool(written) and not any(map(_is_on_gpu, tree_leaves(written)))
    return result if is_for_host else tree_map(to_gpu, result)


def make_up(outputs, inputs):
    hasher = xxhash.xxh32()
    for tensor in inputs:
        hasher.update(bytes_of(tensor.untyped_storage()).cpu().numpy())
    generator = torch.Generator().manual_seed(hasher.intdigest())
    known = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    for tensor in outputs:
        if tensor.untyped_storage().data_ptr() not in known:
            target = bytes_of(tensor.untyped_storage())
            options = {"dtype": torch.uint8, "device": "cpu", "generator": generator}
            target.copy_(torch.randint(16, 64, target.shape, **options))  # finite in any format
