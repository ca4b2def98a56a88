"""Follows each of torch's CUDA operators with its CPU kernel.

The CUDA operator still runs first, so that allocations and cuBLAS calls are the real ones.
"""

import functools
import threading
import warnings
from contextlib import contextmanager

import torch

from .launches import describe, launch

# These launch no kernel, or one that the driver emulates without touching a huge pool's pages.
_LEFT_ALONE = {"fill_", "zero_", "resize_", "set_", "is_set_to", "record_stream"}
_LEFT_ALONE |= {"_local_scalar_dense", "_efficientzerotensor"}
# `2 ** x` passes it a number on the device, which torch cannot hand to Python.
_CALLED_BY_POW = "aten::pow.Tensor_Tensor_out"

_libraries = []  # a registration lasts as long as its library


class _ThreadState(threading.local):
    is_inside = False  # an operator, whose parts need not be computed


_thread = _ThreadState()


def install():
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being replaced
        for operator in _cuda_operators():
            _replace(library, operator, _compute)
        _replace(library, torch.ops.aten.copy_.default, _copy)
    # These have no CPU kernel. What remains is made of plain operators.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)


def _cuda_operators():
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        namespace, _, overloaded = qualified.partition("::")
        name, _, overload = overloaded.partition(".")
        if namespace != "aten" or name in _LEFT_ALONE or name.startswith("empty"):
            continue
        if qualified == _CALLED_BY_POW:
            continue
        if torch._C._dispatch_has_computed_kernel_for_dispatch_key(qualified, "CPU"):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not operator.is_view:
                yield operator


def _replace(library, operator, replacement):
    original = torch.library.get_kernel(operator, "CUDA").call_boxed
    library.impl(
        operator, functools.partial(replacement, operator, original), "CUDA", with_keyset=True
    )


@contextmanager
def _inside_an_operator():
    _thread.is_inside = True
    try:
        yield
    finally:
        _thread.is_inside = False


def _copy(operator, original, keys, target, source, non_blocking=False):
    """The driver moves bytes. Conversions and reorderings on the device need a kernel."""
    original(keys, target, source, non_blocking)
    if not (torch.is_tensor(source) and source.is_cuda and target.is_cuda):
        return target
    same_layout = (target.dtype, target.shape) == (source.dtype, source.shape)
    if not (same_layout and target.is_contiguous() and source.is_contiguous()):
        operands = {"target": describe(target, is_written=True), "source": describe(source)}
        launch(lambda on_host: on_host["target"].copy_(on_host["source"]), operands)
    return target


def _compute(operator, original, keys, *args, **kwargs):
    original_args = _with_numbers_as_tensors(operator, args)
    if _thread.is_inside:
        return original(keys, *original_args, **kwargs)
    parameters = operator._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    written = [p for p in parameters if p.alias_info and p.alias_info.is_write]
    if not written and _needs_data_for_its_result(operator):
        return _compute_and_upload(operator, given)

    if written and not any(parameter.is_out for parameter in written):
        # In place there is nothing to allocate, and what the driver emulates would happen twice.
        result = args[0] if operator._schema.returns else None
    else:
        with _inside_an_operator():
            result = original(keys, *original_args, **kwargs)
    names_written = {parameter.name for parameter in written}
    arguments = {name: describe(value, name in names_written) for name, value in given.items()}
    arguments["new tensors"] = [] if written else describe(_tensors_in(result), is_written=True)
    launch(functools.partial(_run_on_host, operator), arguments)
    return result


def _with_numbers_as_tensors(operator, args):
    """Python gets the 2 of `x * 2` as a number, and cannot pass it on. Only its type matters."""

    def convert(parameter, value):
        if not (isinstance(value, int | float) and isinstance(parameter.type, torch.TensorType)):
            return value
        other = next(filter(torch.is_tensor, args), value)
        return torch.ones((), dtype=torch.result_type(other, value), device="cpu")

    return list(map(convert, operator._schema.arguments, args))


def _needs_data_for_its_result(operator):
    tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    return tags.intersection(operator.tags) and not torch.cuda.is_current_stream_capturing()


def _compute_and_upload(operator, given):
    results = []
    arguments = {name: describe(value) for name, value in given.items()}
    launch(lambda on_host: results.append(_call(operator, on_host)), arguments)
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cuda, results[0])


def _run_on_host(operator, arguments):
    targets = arguments.pop("new tensors")
    result = _call(operator, arguments)
    for target, value in zip(targets, _tensors_in(result), strict=False):
        target.copy_(value.view(target.shape))


def _call(operator, arguments):
    """Random numbers come from the CPU's default generator."""
    for name in {"device", "generator"} & arguments.keys():
        arguments[name] = None
    positional = [p.name for p in operator._schema.arguments if not p.kwarg_only]
    return operator(*[arguments.pop(name) for name in positional if name in arguments], **arguments)


def _tensors_in(result):
    return list(result) if isinstance(result, list | tuple) else [result]
