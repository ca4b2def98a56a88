"""Runs a Python function as a kernel: now, or at each replay of the graph that is being captured.

Like a real kernel it keeps its tensors' addresses, and not the tensors.
"""

import ctypes
import itertools
import sys
import traceback
from contextlib import ExitStack
from ctypes import c_bool, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass

import torch

_LAUNCH_FAILED = 719


class _View(ctypes.Structure):  # struct view in host_work.c
    _fields_ = (("bytes", c_void_p), ("mirror", c_void_p), ("mirror_size", c_size_t))


_Run = ctypes.CFUNCTYPE(c_int, c_uint64)
_driver = ctypes.CDLL("libcuda.so.1")
_driver.simulatedLaunch.argtypes = c_void_p, _Run, c_uint64
_driver.simulatedOpenView.argtypes = c_void_p, c_uint64, c_size_t, c_bool

_ids = itertools.count()
_kernels = {}


@dataclass(frozen=True)
class Operand:
    """Where a tensor is on the device."""

    address: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    is_written: bool

    @classmethod
    def of(cls, tensor, is_written):
        return cls(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), is_written)

    def open(self, views):
        """A CPU tensor over the same bytes, which is valid until `views` closes."""
        if 0 in self.shape:
            return torch.empty(self.shape, dtype=self.dtype)
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        size, view = (last + 1) * self.dtype.itemsize, _View()
        if _driver.simulatedOpenView(ctypes.byref(view), self.address, size, self.is_written):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        views.callback(_driver.simulatedCloseView, ctypes.byref(view))
        storage = torch._C._construct_storage_from_data_pointer(
            view.bytes, torch.device("cpu"), size
        )
        return torch.empty(0, dtype=self.dtype).set_(storage, 0, self.shape, self.strides)


def describe(value, is_written=False):
    """A kernel's argument, with each device tensor as an operand."""
    if isinstance(value, list | tuple):
        return [describe(item, is_written) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    return Operand.of(value, is_written) if value.is_cuda else value.clone()


def _open(value, views):
    if isinstance(value, list):
        return [_open(item, views) for item in value]
    return value.open(views) if isinstance(value, Operand) else value


def launch(function, arguments):
    """Calls `function` with a dictionary like `arguments`, in which operands are CPU tensors."""
    is_captured, errors = torch.cuda.is_current_stream_capturing(), []

    def kernel():
        try:
            with ExitStack() as views, torch._C.DisableTorchFunction(), torch.no_grad():
                function({name: _open(value, views) for name, value in arguments.items()})
        except Exception as error:
            if is_captured:
                print(f"simulated GPU: in a graph: {traceback.format_exc()}", file=sys.stderr)
            else:
                errors.append(error)
            return _LAUNCH_FAILED
        return 0

    kernel_id = next(_ids)
    _kernels[kernel_id] = kernel
    stream = torch._C._cuda_getCurrentRawStream(torch.cuda.current_device())
    status = _driver.simulatedLaunch(stream, _run, kernel_id)
    if not is_captured:
        del _kernels[kernel_id]
    if status:
        raise errors.pop() if errors else RuntimeError(f"CUDA error {status} in a launch")


@_Run
def _run(kernel_id):
    return _kernels[kernel_id]()
