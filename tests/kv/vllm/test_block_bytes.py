"""A block's checksum and zeroing cover all its bytes and no others, in pools that vLLM lays out."""

import mmap
from types import SimpleNamespace

import pytest
import torch

pytestmark = pytest.mark.slow  # importing vLLM is

BLOCKS, TOKENS = 12, 16
EVERY_LAYOUT = "LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"
COMPACT = "LBHNC", "BLHNC"
CASES = [
    *(("fp8", layout) for layout in EVERY_LAYOUT),
    *((model, layout) for model in ("mla with an indexer", "hybrid") for layout in COMPACT),
]


def groups_of(model):
    from vllm.v1 import kv_cache_interface as kv
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager

    def attention(spec_class, heads, size, dtype):
        spec = spec_class(block_size=TOKENS, num_kv_heads=heads, head_size=size, dtype=dtype)
        return FullAttentionManager.layer_config(spec)

    fp8 = attention(kv.AttentionSpec, 2, 64, torch.uint8)
    latent = attention(kv.MLAAttentionSpec, 1, 576, torch.bfloat16)
    indexer = attention(kv.MLAAttentionSpec, 1, 132, torch.uint8)
    state_spec = kv.MambaSpec(block_size=TOKENS, shapes=((1024,),), dtypes=(torch.float32,))
    state = MambaManager.layer_config(state_spec, enable_prefix_caching=True)
    groups = {
        "fp8": [[fp8] * 3],
        "mla with an indexer": [[latent, indexer] * 2],
        "hybrid": [[fp8] * 2, [state] * 2],
    }[model]
    return [
        kv.KVCacheGroup.from_layers({f"{group}.{at}": layer for at, layer in enumerate(layers)})
        for group, layers in enumerate(groups)
    ]


@pytest.fixture(params=CASES, ids=" in ".join)
def pool(request):
    from vllm.v1.core.kv_cache_planning import get_kv_cache_config_from_groups
    from vllm.v1.kv_cache_layout import KVCacheLayout
    from vllm.v1.worker.utils import allocate_kv_cache

    from vllm_recover.rank.block_bytes import BlockBytes, segments_of

    model, layout = request.param[0], KVCacheLayout[request.param[1]]
    cache = SimpleNamespace(
        get_resolved_kv_cache_layout=lambda: layout, prefix_cache_retention_interval=0
    )
    engine = SimpleNamespace(
        cache_config=cache, attention_config=SimpleNamespace(hisparse_config=None)
    )
    config = get_kv_cache_config_from_groups(engine, groups_of(model), BLOCKS)
    raw = torch.frombuffer(mmap.mmap(-1, config.kv_cache_tensors[0].size), dtype=torch.int8)
    raw.random_(1, 100, generator=torch.Generator().manual_seed(0))
    layers = allocate_kv_cache(config, raw.device, layout, allocate=lambda size: raw)
    block_bytes = BlockBytes(raw, segments_of(config, layout), BLOCKS)
    return SimpleNamespace(
        layers=[layer.view(torch.uint8) for layer in layers.values()], blocks=block_bytes
    )


def test_a_changed_byte_changes_the_checksum_of_its_block_alone(pool):
    every_block = list(range(BLOCKS))
    for layer in pool.layers:
        for corner in (0, -1):
            before = torch.tensor(pool.blocks.checksums(every_block))
            layer[5, corner, corner, corner] += 1
            after = torch.tensor(pool.blocks.checksums(every_block))
            assert (before != after).nonzero().tolist() == [[5]]


def test_zeroing_takes_whole_blocks_and_no_byte_of_a_kept_one(pool):
    kept, scattered_and_a_range = [1, 4, 5, 11], [0, 2, 3, 6, 7, 8, 9, 10]
    pool.blocks.zero_all_but(kept)
    for layer in pool.layers:
        assert not layer[scattered_and_a_range].any()
        assert layer[kept].all()
