"""vLLM's real scheduler with no model behind it, and a KV table in this process's memory."""

import functools
import mmap

import numpy as np
import torch
from vllm import SamplingParams
from vllm.config import CacheConfig, DeviceConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.utils.hashing import sha256
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, MambaSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from harness.engines import model_path
from llm_recover.engine.kv.table import KvTable, size_of

MAX_LENGTH = 8192


@functools.cache
def _config():
    init_none_hash(sha256)
    model = ModelConfig(str(model_path()), max_model_len=MAX_LENGTH, skip_tokenizer_init=True)
    return VllmConfig(model_config=model, device_config=DeviceConfig("cpu"))


def _layer(kind, block):
    attention = AttentionSpec(block_size=block, num_kv_heads=1, head_size=1, dtype=torch.float32)
    if kind == "full":
        return managers.FullAttentionManager.layer_config(attention)
    if kind == "window":
        return managers.SlidingWindowManager.layer_config(attention, sliding_window=2 * block)
    state = MambaSpec(block_size=block, shapes=((2 * block,),), dtypes=(torch.float32,))
    return managers.MambaManager.layer_config(state, enable_prefix_caching=True)


def make_scheduler(blocks, block, layers=("full",), retention=0, **options):
    """Each of `layers` is "full", "window" or "state". `options` are a `SchedulerConfig`'s."""
    config = _config()
    config.cache_config = CacheConfig(block_size=block)
    config.cache_config.num_gpu_blocks = blocks
    config.scheduler_config = SchedulerConfig(
        max_model_len=MAX_LENGTH, is_encoder_decoder=False, **options
    )
    groups = [KVCacheGroup.from_layers({kind: _layer(kind, block)}) for kind in layers]
    pool = KVCacheConfig(
        blocks, [], groups, retention, hash_block_size=block, cache_hit_alignment_tokens=block
    )
    scheduler_class = config.scheduler_config.get_scheduler_cls()
    return scheduler_class(config, pool, StructuredOutputManager(config), block)


def make_request(name, prompt, tokens, block, priority=0):
    params = SamplingParams(max_tokens=tokens, ignore_eos=True)
    hasher = get_request_block_hasher(block, sha256)
    return Request(name, prompt, params, None, priority=priority, block_hasher=hasher)


def output_of(sampled):
    """`sampled` has the new tokens of each request in a step."""
    return ModelRunnerOutput(list(sampled), list(sampled.values()))


class Lender:
    """Lends one table, also to forked processes if it has lent it before."""

    def __init__(self):
        self._memory = None

    def __call__(self, rows, columns):
        self._memory = self._memory or mmap.mmap(-1, size_of(rows, columns))
        self.table = KvTable(self._memory, rows, columns)
        return self.table


class NoPools:
    """Stands for the workers, and does nothing."""

    def map(self, timeout):
        return ["the same pages"]

    def zero(self):
        pass

    def zero_all_but(self, kept):
        pass

    def wait_for_steps(self):
        pass

    def start_checksums(self, blocks):
        return lambda: np.ones(len(blocks), np.int64)
