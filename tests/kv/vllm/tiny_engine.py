"""vLLM's real scheduler and CPU worker in this process, over a pool that its forks share."""

import mmap
from unittest.mock import patch

import torch
import transformers
import vllm
from vllm.utils.hashing import xxhash
from vllm.v1.core.kv_cache_utils import init_none_hash
from vllm.v1.request import Request
from vllm.v1.worker import utils

from vllm_recover.core import _add_output
from vllm_recover.kv.pools import Pools
from vllm_recover.rank.block_bytes import BlockBytes, segments_of

VOCABULARY = 512
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "head_dim": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
}
_WINDOW = {"use_sliding_window": True, "sliding_window": 48, "max_window_layers": 1}
_DRAFTS = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_max": 2,
    "prompt_lookup_min": 1,
}
# The model's settings, and the engine's.
MODELS = {
    "dense": ({}, {"num_gpu_blocks_override": 24}),
    "window": (_WINDOW, {"num_gpu_blocks_override": 40, "prefix_cache_retention_interval": 32}),
    "speculation": ({}, {"num_gpu_blocks_override": 24, "speculative_config": _DRAFTS}),
}


class TinyEngine:
    def __init__(self, name, directory):
        settings, options = MODELS[name]
        torch.manual_seed(0)
        config = transformers.Qwen3Config(**_SIZES, **settings)
        transformers.Qwen3ForCausalLM(config).save_pretrained(directory)
        with patch.object(utils, "_allocate_kv_cache_buffer", self._allocate):
            self._llm = vllm.LLM(
                str(directory),
                skip_tokenizer_init=True,
                dtype="float32",
                max_model_len=320,
                block_size=32,
                max_num_seqs=8,
                max_num_batched_tokens=96,
                kv_cache_memory_bytes=4 << 20,
                prefix_caching_hash_algo="xxhash",
                distributed_executor_backend="uni",
                **options,
            )
        self._core = self._llm.llm_engine.engine_core.engine_core
        self.scheduler = self._core.scheduler
        self.pools = Pools(self._core.model_executor)
        self.pages_id = 0
        self.cached_tokens = {}  # by request, when it was first scheduled
        self._add_worker_calls(self._core.model_executor.driver_worker.worker)

    def _allocate(self, size, device):
        self.pool = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.int8)
        return self.pool

    def _add_worker_calls(self, worker):
        """As those of the plugin's worker, which needs a supervisor."""
        config = worker.model_runner.kv_cache_config
        segments = segments_of(config, worker.cache_config.get_resolved_kv_cache_layout())
        block_bytes = BlockBytes(self.pool, segments, config.num_blocks)
        worker.recover_map_kv = lambda timeout: self.pages_id
        worker.recover_zero_kv = self.pool.zero_
        worker.recover_zero_all_but = block_bytes.zero_all_but
        worker.recover_checksums = block_bytes.checksums

    def become_another_process(self):
        init_none_hash(xxhash)

    def add(self, name, prompt, output, tokens, salt):
        params = vllm.SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0, detokenize=False
        )
        hasher = self._core.request_block_hasher
        request = Request(name, prompt, params, None, cache_salt=salt, block_hasher=hasher)
        if output:
            _add_output(request, output)
        self._core.add_request(request)

    def step(self):
        """Each new token's request, id and log-probability."""
        executor = self._core.model_executor
        step = self.scheduler.schedule()
        for new in step.scheduled_new_reqs:
            self.cached_tokens.setdefault(new.req_id, new.num_computed_tokens)
        output = executor.execute_model(step) or executor.sample_tokens(None)
        batches = self.scheduler.update_from_output(step, output).values()
        self._core.post_step(step.total_num_scheduled_tokens > 0)
        return [
            (new.request_id, token, scores[0])
            for batch in batches
            for new in batch.outputs
            for token, scores in zip(new.new_token_ids, _logprobs_of(new, output), strict=True)
        ]


def _logprobs_of(new, output):
    index = output.req_ids.index(new.request_id)
    return output.logprobs.slice_request(index, len(new.new_token_ids)).logprobs
