"""Stands in for the `deep_gemm` that SGLang pins, as far as loading a model needs it.

Loading asks it only to lay scales out for its kernels: by columns, each padded to 16 bytes.
"""

import sys
from unittest.mock import MagicMock

import torch

_COLUMN_ALIGNMENT_BYTES = 16


def _align(size, multiple):
    return -(-size // multiple) * multiple


def _padded_rows(rows, element_bytes):
    return _align(rows, _COLUMN_ALIGNMENT_BYTES // element_bytes)


def _by_columns(scales):
    *groups, rows, columns = scales.shape
    padded = scales.new_zeros(*groups, columns, _padded_rows(rows, scales.element_size()))
    return padded.mT[..., :rows, :].copy_(scales)


def _packed_exponents(scales):
    """Four to a word."""
    exponents = (scales.float().view(torch.int32) >> 23).to(torch.uint8)
    padded = torch.nn.functional.pad(exponents, (0, -exponents.shape[-1] % 4))
    return _by_columns(padded.contiguous().view(torch.int32))


def _required_layout(scales, mn, k, recipe, **_):
    rows_per_scale = -(-mn // scales.shape[-2])
    return _packed_exponents(scales.repeat_interleave(rows_per_scale, -2)[..., :mn, :])


def install():
    package = MagicMock(__spec__=MagicMock(), __path__=[])
    package.get_num_sms = lambda: torch.cuda.get_device_properties().multi_processor_count
    package.transform_sf_into_required_layout = _required_layout
    package.utils.align = _align
    package.utils.get_tma_aligned_size = _padded_rows
    package.utils.layout.get_mn_major_tma_aligned_tensor = _by_columns
    package.utils.layout.get_mn_major_tma_aligned_packed_ue8m0_tensor = _packed_exponents
    sys.modules["deep_gemm"] = package
    sys.modules["deep_gemm.utils"] = package.utils
    sys.modules["deep_gemm.utils.layout"] = package.utils.layout
