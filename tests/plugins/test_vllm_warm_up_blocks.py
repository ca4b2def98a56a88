"""A shadow's warm-up blocks against vLLM's own block managers. No engine is started."""

from types import SimpleNamespace

import pytest

from llm_recover.errors import RecoverError

pytestmark = pytest.mark.slow  # importing vLLM is

BLOCKS, MAX_LENGTH, STEP_TOKENS = 2000, 32768, 8192
# Whisper has a test of its own, and recovery refuses the KV connector that HiSparse needs.
NEVER_MET = ("CrossAttentionManager", "HiSparse", "_HiSparse")


def parameters_by_manager(block, drafts, caching):
    return {
        "FullAttentionManager": {},
        "RSWAManager": {"rswa_window": 4 * block},
        "SinkFullAttentionManager": {"sink_len": block},
        "SlidingWindowManager": {"sliding_window": 128},
        "DFlashSlidingWindowManager": {
            "sliding_window": 128,
            "num_speculative_tokens": drafts,
            "num_lookahead_tokens": drafts,
        },
        "CircularBufferManager": {},
        "ChunkedLocalAttentionManager": {"attention_chunk_size": 4 * block},
        "MambaManager": {"enable_prefix_caching": caching, "num_speculative_blocks": drafts},
    }


MANAGERS = list(parameters_by_manager(16, 0, True))


def make_group(layer, manager_name, block, drafts, caching):
    import torch
    from vllm.v1 import kv_cache_interface as kv
    from vllm.v1.core import single_type_kv_cache_manager as managers

    manager = getattr(managers, manager_name)
    parameters = manager.Params(**parameters_by_manager(block, drafts, caching)[manager_name])
    if manager_name == "MambaManager":
        block = block if caching else MAX_LENGTH
        spec = kv.MambaSpec(block_size=block, shapes=((64,),), dtypes=(torch.half,))
    else:
        spec = kv.AttentionSpec(block_size=block, num_kv_heads=1, head_size=64, dtype=torch.half)
    return kv.KVCacheGroup({layer: spec}, kv.ManagerConfig(manager, parameters), block)


def hybrid(manager_name, block, drafts, caching):
    """The manager of one full-attention group and three others, and its warm-up blocks' count."""
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.kv_cache_interface import KVCacheConfig

    from vllm_recover.rank.warm_up_blocks import count_blocks

    names = ["FullAttentionManager"] + 3 * [manager_name]
    groups = [make_group(f"layer{i}", name, block, drafts, caching) for i, name in enumerate(names)]
    config = SimpleNamespace(
        model_config=SimpleNamespace(max_model_len=MAX_LENGTH),
        parallel_config=SimpleNamespace(decode_context_parallel_size=1),
        cache_config=SimpleNamespace(block_size=block, prefix_cache_retention_interval=None),
        max_in_flight_tokens=STEP_TOKENS,
        num_lookahead_tokens=drafts,
    )
    manager = KVCacheManager(
        KVCacheConfig(BLOCKS, [], groups),
        MAX_LENGTH,
        scheduler_block_size=block if caching else block * MAX_LENGTH,
        hash_block_size=block,
        max_in_flight_tokens=STEP_TOKENS,
        enable_caching=caching,
    )
    return manager, count_blocks(groups, config)


def run_request(manager, prompt_tokens, all_tokens, block, drafts):
    """Prefills and decodes as the scheduler would. Returns the blocks that it was given."""
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.request import Request

    init_none_hash(sha256)
    hasher = get_request_block_hasher(block, sha256)
    request = Request("r", [7] * prompt_tokens, SamplingParams(), None, block_hasher=hasher)
    given = set()
    while request.num_tokens <= all_tokens:
        new = request.num_tokens - request.num_computed_tokens
        manager.new_step_starts()
        assert manager.allocate_slots(request, new, num_lookahead_tokens=drafts) is not None
        given.update(*manager.get_block_ids("r"))
        request.num_computed_tokens += new
        request.append_output_token_ids(7)
    manager.free(request)
    return given


def test_every_block_manager_has_a_case():
    from vllm.v1.core import single_type_kv_cache_manager as managers

    base = managers.SingleTypeKVCacheManager
    found = {n for n, c in vars(managers).items() if isinstance(c, type) and base in c.__mro__[1:]}
    assert {name for name in found if not name.startswith(NEVER_MET)} == set(MANAGERS)


@pytest.mark.parametrize("caching", [True, False], ids=["cached", "uncached"])
@pytest.mark.parametrize("name", MANAGERS)
def test_a_warm_up_request_fits_and_uses_only_backed_blocks(name, caching):
    from vllm_recover.rank.warm_up_blocks import WARM_UP_TOKENS, WarmUpLimit

    for block in (16, 544):  # a hybrid's attention block is as large as one recurrent state
        for drafts in range(6):
            manager, backed = hybrid(name, block, drafts, caching)
            limit = WarmUpLimit(manager, backed)
            for prompt_tokens in (32, WARM_UP_TOKENS - 16):
                given = run_request(manager, prompt_tokens, prompt_tokens + 16, block, drafts)
                assert max(given) < backed < BLOCKS / 10
            limit.lift()
            assert manager.block_pool.get_num_free_blocks() == BLOCKS - 1


def test_a_request_that_can_never_fit_fails_at_once_but_only_during_the_warm_up():
    from vllm_recover.rank.warm_up_blocks import WarmUpLimit

    manager, _ = hybrid("MambaManager", 544, drafts=3, caching=True)
    limit = WarmUpLimit(manager, 9)
    with pytest.raises(RecoverError, match="32 tokens does not fit in the 8 KV blocks"):
        run_request(manager, 32, 32, 544, 3)
    limit.lift()
    assert len(run_request(manager, 32, 32, 544, 3)) > 8
