"""The schedulers that `kills` kills. Each function writes its model to the given directory."""

from unittest import mock

import torch
from sglang.srt.mem_cache import kv_cache_builder
from sglang.srt.runtime_context import mamba_cache_chunk_size

from harness.sglang_rig import Rig
from sglang_recover.cpu import SglangCpuPlatform
from tests.kv.sglang import models

_SMALL = {
    "max_total_tokens": 896,
    "context_length": 320,
    "chunked_prefill_size": 96,
    "max_running_requests": 8,
}


def _with_model(write, **settings):
    def start(directory):
        write(directory)
        return Rig(directory, **_SMALL | settings)

    return start


def _with_bigram_keys(directory):
    """EAGLE's tree. No speculation runs on a CPU."""
    make = kv_cache_builder.CacheInitParams

    def make_for_eagle(**parameters):
        return make(**parameters | {"is_eagle": True})

    with mock.patch.object(kv_cache_builder, "CacheInitParams", make_for_eagle):
        return _with_model(models.write_dense, page_size=4)(directory)


def _with_latent_attention(directory):
    """On a CPU, only the path that attends to the latent cache itself can prefill."""
    from sglang.srt.models.deepseek_v2 import AttnForwardMethod, DeepseekV2AttentionMLA

    DeepseekV2AttentionMLA.dispatch_attn_forward_method = lambda *_: AttnForwardMethod.MLA
    return _with_model(models.write_mla)(directory)


def _recur(backend, mixer, hidden_states, output, layer_id, forward_batch, **_):
    """Mamba's kernels need a GPU. This recurrence has its states and checkpoints in their slots."""
    pool = backend.req_to_token_pool
    states = pool.mamba_pool.mamba_cache.temporal[layer_id].flatten(1)[:, : output.shape[1]]
    slots = pool.req_index_to_mamba_index_mapping[forward_batch.req_pool_indices].tolist()
    is_extend = forward_batch.forward_mode.is_extend()
    counts = forward_batch.extend_seq_lens.tolist() if is_extend else [1] * len(slots)
    for row, (inputs, outputs) in enumerate(
        zip(hidden_states.split(counts), output.split(counts), strict=True)
    ):
        state = states[slots[row]]
        for token, result in zip(inputs, outputs, strict=True):
            result.copy_(state.lerp_(token, 0.05))
        if forward_batch.mamba_track_mask is not None and forward_batch.mamba_track_mask[row]:
            count = 1
            if is_extend:
                count = (
                    forward_batch.mamba_track_seqlens[row] - forward_batch.extend_prefix_lens[row]
                )
                count -= count % mamba_cache_chunk_size()
            states[forward_batch.mamba_track_indices[row]] = outputs[count - 1]


def _with_recurrent_state(**settings):
    def start(directory):
        from sglang.srt.layers.attention.hybrid_linear_attn_backend import Mamba2AttnBackend

        Mamba2AttnBackend.forward = _recur
        Mamba2AttnBackend.init_forward_metadata = lambda *args: None
        SglangCpuPlatform.support_mamba_cache_extra_buffer = lambda platform: True
        torch.Tensor.pin_memory = lambda tensor: tensor
        sizes = {"max_mamba_cache_size": 32, "mamba_track_interval": 64}
        return _with_model(models.write_hybrid, **sizes, **settings)(directory)

    return start


SETUPS = {
    "overlap": _with_model(models.write_dense),
    "paged": _with_model(models.write_dense, page_size=16, disable_overlap_schedule=True),
    "bigram": _with_bigram_keys,
    "no-radix": _with_model(models.write_dense, disable_radix_cache=True),
    "mla": _with_latent_attention,
    "fp8": _with_model(models.write_dense, kv_cache_dtype="fp8_e4m3"),
    "hybrid": _with_recurrent_state(),
    "hybrid-lazy": _with_recurrent_state(mamba_radix_cache_strategy="extra_buffer_lazy"),
    "hybrid-one-slot": _with_recurrent_state(page_size=4, disable_overlap_schedule=True),
    "hybrid-untracked": _with_recurrent_state(
        disable_overlap_schedule=True, hybrid_cache_checkpoints_level=3
    ),
    "window": _with_model(models.write_windowed),
    "paged-window": _with_model(models.write_windowed, page_size=4),
}
