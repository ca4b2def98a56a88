"""Stands in for kernels that are compiled at first use. That takes minutes, to do nothing here."""

from itertools import compress

import torch

from tests.simulated_gpu.torch_on_host import bytes_of, make_up


class JitKernels:
    """A kernel's outputs are those of its tensors that are still all zeros."""

    def __call__(self, *args):
        tensors = [arg for arg in args if torch.is_tensor(arg) and arg.numel()]
        is_input = [bool(bytes_of(t.untyped_storage()).cpu().any()) for t in tensors]
        make_up(tensors, list(compress(tensors, is_input)))

    def __getattr__(self, name):
        return self


def skip_flashinfers_compiler():
    from flashinfer.jit.core import JitSpec

    JitSpec.build_and_load = lambda spec: JitKernels()
