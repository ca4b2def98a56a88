"""For probes. Kernels are known by name, so empty ones with vLLM's names are its sampler."""

import torch
import triton


@triton.jit
def _prepare_pos_seq_lens_kernel(a, b, c, d, e):
    pass


@triton.jit
def _gumbel_sample_kernel(vocabulary):
    pass


@triton.jit
def _gumbel_combine_kernel(argmax, argmax_stride, maxima, maxima_stride, sampled):
    pass


def sample(forward):
    token = torch.zeros(1, dtype=torch.int64, device="cuda")
    _prepare_pos_seq_lens_kernel[(1,)](*[token] * 5)
    forward()
    _gumbel_sample_kernel[(1,)](1 << 20)
    _gumbel_combine_kernel[(1,)](token, 1, token, 7, token)
    return token.item()
