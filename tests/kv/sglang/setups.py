"""The schedulers that `kills` kills. Each function writes its model to the given directory."""

from unittest import mock

from sglang.srt.mem_cache import kv_cache_builder

from tests.kv.sglang import models
from tests.kv.sglang.rig import Rig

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


def _recur(backend, mixer, hidden_states, output, layer_id, forward_batch, **_):
    """Mamba's kernels need a GPU. This recurrence keeps its state in the same pool."""
    pool = backend.req_to_token_pool
    cache = pool.mamba_pool.mamba_cache
    slots = pool.req_index_to_mamba_index_mapping[forward_batch.req_pool_indices].tolist()
    is_extend = forward_batch.forward_mode.is_extend()
    counts = forward_batch.extend_seq_lens.tolist() if is_extend else [1] * len(slots)
    for slot, inputs, outputs in zip(
        slots, hidden_states.split(counts), output.split(counts), strict=True
    ):
        state = cache.temporal[layer_id, slot].view(-1)[: inputs.shape[1]]
        for token, result in zip(inputs, outputs, strict=True):
            result.copy_(state.lerp_(token, 0.05))


def _with_recurrent_state(directory):
    from sglang.srt.layers.attention.hybrid_linear_attn_backend import Mamba2AttnBackend

    Mamba2AttnBackend.forward = _recur
    settings = {"max_mamba_cache_size": 24, "disable_overlap_schedule": True}
    return _with_model(models.write_hybrid, **settings)(directory)


SETUPS = {
    "overlap": _with_model(models.write_dense),
    "paged": _with_model(models.write_dense, page_size=16, disable_overlap_schedule=True),
    "bigram": _with_bigram_keys,
    "no-radix": _with_model(models.write_dense, disable_radix_cache=True),
    "mla": _with_model(models.write_mla),
    "fp8": _with_model(models.write_dense, kv_cache_dtype="fp8_e4m3"),
    "hybrid": _with_recurrent_state,
    "window": _with_model(models.write_windowed),
    "paged-window": _with_model(models.write_windowed, page_size=4),
}
