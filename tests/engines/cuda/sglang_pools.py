"""Builds each of SGLang's pools as stock does and in parkable memory, and prints what it finds.

Runs in SGLang's environment, on the simulated GPU.
"""

import gc
import inspect
import json
import sys
import traceback
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import patch

import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.mem_cache import (
    deepseek_v4_memory_pool,
    dsa_cache_layer_split,
    ernie55_memory_pool,
    hisparse_memory_pool,
    memory_pool,
    minimax_m3_nvfp4_pool,
    page_interleave_pool,
    qsa_kv_pool,
    sdsa_kv_pool,
    swa_memory_pool,
)
from sglang.srt.mem_cache.page_interleave import PageShardSpec
from sglang.srt.runtime_context import get_context, get_parallel
from torch.utils._python_dispatch import TorchDispatchMode

from llm_recover.engine.kv.pages import KvPages
from llm_recover.engine.rank.captured_kv import CapturedKv
from sglang_recover import hooks
from sglang_recover.rank import kv

DEVICE = torch.device("cuda:0")
# Sizes of pools, in tokens.
LARGE = 1 << 21
SMALL = 1 << 13
WARM_UP = 1 << 10

COMMON = {"dtype": torch.bfloat16, "device": "cuda", "enable_memory_saver": False, "page_size": 64}
HEADS = COMMON | {"head_num": 4, "head_dim": 128}
MHA = HEADS | {"layer_num": 2}
MLA = COMMON | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "layer_num": 2}
DSA = MLA | {"index_head_dim": 128, "kv_cache_dim": 576}
V4 = COMMON | {"dtype": torch.float8_e4m3fn, "page_size": 256, "layer_num": 4}
V4_HEADS = V4 | {"qk_nope_head_dim": 448, "qk_rope_head_dim": 64}
NVFP4 = MHA | {"page_size": 128, "dtype": torch.uint8}
SPARSE = HEADS | {"idx_head_dim": 128, "dense_layer_ids": [0], "sparse_layer_ids": [1]}
SPARSE |= {"start_layer": 0, "end_layer": 2}
SHARDED = {
    "shard_spec": PageShardSpec(0, 2, page_size=64, max_prefix_tokens=128, chunk_tokens=64),
    "shard_group": SimpleNamespace(world_size=2, rank_in_group=0, cpu_group=None, device=DEVICE),
}


def sized(arguments):
    return lambda tokens: arguments | {"size": tokens}


def hybrid(**extra):
    """With recurrent state, and the intermediate state of four draft tokens."""

    def arguments(tokens):
        shape = Mamba2StateShape.create(
            tp_world_size=1,
            intermediate_size=1024,
            n_groups=1,
            num_heads=8,
            head_dim=128,
            state_size=128,
            conv_kernel=4,
        )
        state = memory_pool.MambaPool(
            size=tokens // 1024,
            spec_state_size=tokens // 4096,
            cache_params=Mamba2CacheParams(shape=shape, layers=[0, 2]),
            mamba_layer_ids=[0, 2],
            device="cuda",
            speculative_num_draft_tokens=4,
            speculative_eagle_topk=1,
        )
        layers = {"full_attention_layer_ids": [1], "mamba_pool": state}
        return HEADS | layers | extra | {"size": tokens}

    return arguments


def compressed(**extra):
    return lambda tokens: {
        **V4_HEADS,
        "max_num_reqs": tokens // 1024,
        "swa_size": tokens,
        "full_size": tokens,
        "c4_size": tokens // 4,
        "c128_size": tokens // 128,
        "c4_state_pool_size": tokens // 32,
        "c128_state_pool_size": tokens // 8,
        "swa_page_size": 256,
        "c4_state_dtype": torch.float32,
        "c128_state_dtype": torch.float32,
        "indexer_head_dim": 128,
        "compression_ratios": [0, 4, 128, 0],
        **extra,
    }


def sliding(tokens):
    layers = {"swa_attention_layer_ids": [0], "full_attention_layer_ids": [1]}
    return HEADS | layers | {"size": tokens, "size_swa": tokens // 2}


CASES = {
    memory_pool.MHATokenToKVPool: sized(MHA),
    memory_pool.NoOpMHATokenToKVPool: sized(MHA),
    memory_pool.MHATokenToKVPoolFP4: sized(MHA | {"layer_num": 4}),
    memory_pool.MHATokenToKVPoolMXFP8: sized(MHA | {"page_size": 128}),
    memory_pool.MHATokenToKOnlyPool: sized(MHA),
    memory_pool.MLATokenToKVPool: sized(MLA),
    memory_pool.MLATokenToKVPoolFP4: sized(MLA),
    memory_pool.DSATokenToKVPool: sized(DSA),
    memory_pool.HybridLinearKVPool: hybrid(),
    memory_pool.MiniMaxSparseKVPool: sized(SPARSE),
    memory_pool.UnlimitedOCRV2KVPool: sized(SPARSE),
    swa_memory_pool.SWAKVPool: sliding,
    sdsa_kv_pool.SdsaTokenToKVPool: hybrid(sdsa_index_head_dim=128),
    qsa_kv_pool.QSATokenToKVPool: hybrid(
        qsa_index_kv_heads=1,
        qsa_index_head_dim=128,
        qsa_compress_ratio=4,
        qsa_token_topk=512,
        num_request_slots=8,
    ),
    deepseek_v4_memory_pool.DeepSeekV4SingleKVPool: sized(V4_HEADS),
    deepseek_v4_memory_pool.DeepSeekV4UniformFP8KVPool: sized(V4_HEADS),
    deepseek_v4_memory_pool.HiSparseC4DevicePool: sized(V4_HEADS),
    deepseek_v4_memory_pool.DeepSeekV4IndexerPool: sized(V4 | {"index_head_dim": 128}),
    deepseek_v4_memory_pool.DeepSeekV4TokenToKVPool: compressed(),
    ernie55_memory_pool.Ernie5_5TokenToKVPool: compressed(
        mla_layer_ids=[3], mla_kv_lora_rank=512, mla_qk_rope_head_dim=64, index_head_dim=128
    ),
    ernie55_memory_pool._LayerSubsetDSATokenToKVPool: sized(DSA | {"owned_layer_ids": [1]}),
    minimax_m3_nvfp4_pool.MiniMaxM3Nvfp4IndexKPool: sized(NVFP4 | {"head_num": 1, "layer_num": 16}),
    minimax_m3_nvfp4_pool.MiniMaxM3Nvfp4MainKVPool: sized(NVFP4),
    minimax_m3_nvfp4_pool.MiniMaxM3Nvfp4KVPool: sized(
        SPARSE | {"page_size": 128, "dense_layer_ids": [], "disable_value_sparse_layer_ids": [1]}
    ),
    hisparse_memory_pool.HiSparseDSATokenToKVPool: sized(DSA),
    hisparse_memory_pool.HiSparseMHAMainPool: sized(MHA),
    dsa_cache_layer_split.LayerSplitDSATokenToKVPool: sized(
        DSA | {"layer_shard_rank": 0, "layer_shard_size": 2}
    ),
    page_interleave_pool.PageInterleaveMHATokenToKVPool: sized(MHA | SHARDED),
    page_interleave_pool.PageInterleaveMLATokenToKVPool: sized(MLA | SHARDED),
    page_interleave_pool.PageInterleaveDSATokenToKVPool: sized(DSA | SHARDED),
}


class EmptyIsZero(TorchDispatchMode):
    """So that a stock pool's bytes are defined."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator is torch.ops.aten.empty.memory_format and result.is_cuda:
            bytes_of(result.untyped_storage()).zero_()
        return result


def bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def storages_in(value, found, seen):
    """All that a pool holds on the GPU, in an order that does not depend on addresses."""
    if id(value) in seen or inspect.ismodule(value) or inspect.isclass(value):
        return found
    seen[id(value)] = value
    if torch.is_tensor(value):
        if value.is_cuda and value.numel():
            found.setdefault(value.untyped_storage().data_ptr(), value.untyped_storage())
        return found
    parts = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
    for part in value.values() if isinstance(value, dict) else parts:
        storages_in(part, found, seen)
    return found


def used_bytes():
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return total - free


def shapes_for(build, tokens):
    with closing(CapturedKv(DEVICE)) as captured, kv.building(captured):
        build(tokens)
    return captured.shapes


def back(captured, shapes):
    lifeline = SimpleNamespace(assignment=SimpleNamespace(keep_kv=False))
    captured.map(KvPages(lifeline, captured.spans(shapes)))
    captured.initialise()


def measure(build):
    """The device memory that a large pool takes in each state."""
    warm_up = shapes_for(build, WARM_UP)
    half = shapes_for(build, LARGE // 2)
    gc.collect()
    before = used_bytes()
    with closing(CapturedKv(DEVICE)) as captured:
        with kv.building(captured):
            pool = build(LARGE)
        found = {"stock": sum(map(len, storages_in(pool, {}, {}).values()))}
        captured.back_warm_up_pages(warm_up)
        found["warm_up"] = used_bytes() - before
        for state, shapes in {"half": half, "full": captured.shapes}.items():
            back(captured, shapes)
            found[state] = used_bytes() - before
        captured.park()
        return found | {"parked": used_bytes() - before}


def compare(build):
    """A small pool's bytes with stock's, after a warm-up and a promotion."""
    with EmptyIsZero():
        stock = [bytes_of(s).cpu() for s in storages_in(build(SMALL), {}, {}).values()]
    with closing(CapturedKv(DEVICE)) as captured:
        with kv.building(captured):
            pool = build(SMALL)
        storages = storages_in(pool, {}, {}).values()
        # The others are torch's own, such as tables of addresses.
        pairs = [
            (bytes_of(s), b) for s, b in zip(storages, stock, strict=True) if not s.resizable()
        ]
        captured.back_warm_up_pages(shapes_for(build, WARM_UP))
        for ours, _ in pairs:
            ours[:4096].fill_(7)
            ours[-4096:].fill_(7)
        captured.park()
        back(captured, captured.shapes)
        return {
            "equal": [torch.equal(ours.cpu(), theirs) for ours, theirs in pairs],
            "not_zero": any(theirs.any() for _, theirs in pairs),
        }


def observe(kind, arguments):
    def build(tokens):
        return kind(**arguments(tokens))

    try:
        return measure(build) | compare(build)
    except Exception:
        return {"error": traceback.format_exc()}


def main():
    hooks.apply([kv.region])
    get_context().override_server_args().install()
    gc.freeze()  # or each collection takes a second
    lone_rank = SimpleNamespace(world_size=1)
    with (
        patch.object(page_interleave_pool, "PyNcclCommunicator"),
        patch.object(page_interleave_pool, "_multicast_gather_supported", return_value=False),
        patch.object(type(get_parallel()), "attn_cp_group", lone_rank),
    ):
        results = {kind.__name__: observe(kind, arguments) for kind, arguments in CASES.items()}
    json.dump(results, sys.stdout)


if __name__ == "__main__":
    main()
