"""SGLang's pools in parkable memory: whatever they allocate in its `kv_cache` region."""

from __future__ import annotations

import dataclasses
import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import TYPE_CHECKING

import torch
from sglang.srt.constants import GPU_MEMORY_TYPE_KV_CACHE
from sglang.srt.model_executor.pool_configurator import create_memory_pool_configurator
from sglang.srt.runtime_context import get_schedule

from llm_recover.engine.rank.captured_kv import CapturedKv, Shapes
from llm_recover.engine.server import speech
from llm_recover.system.units import round_up

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigResult, KVCacheConfigurator
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.model_executor.pool_configurator import MemoryPoolConfig

# Before promotion a shadow takes only prompts up to this length. Slots are handed out in order,
# so that its warm-up requests and its canary stay within the warm-up pages.
_WARM_UP_PROMPT_TOKENS = 256
_WARM_UP_REQUESTS = 4
# Slots of recurrent state. A request takes up to five of them when prefixes are cached.
_WARM_UP_STATE_SLOTS = 16

_being_built: list[CapturedKv] = []
_has_tensors_elsewhere = False


def warm_up_prompt_tokens(model: ModelConfig) -> int:
    """An encoder's output has slots too, and counts as a part of the prompt."""
    if model.hf_config.model_type == speech.MODEL_TYPE:
        return _WARM_UP_PROMPT_TOKENS + int(model.hf_config.max_source_positions)
    return _WARM_UP_PROMPT_TOKENS


def warm_up_tokens(model: ModelConfig) -> int:
    page = int(get_schedule().page_size)
    return round_up(_WARM_UP_REQUESTS * (warm_up_prompt_tokens(model) + 2 * page), page)


def region(
    original: object, adapter: object, tag: str, enable_cpu_backup: bool = False
) -> AbstractContextManager[None]:
    """Only while pools are built. What an attention backend allocates here later is not parked."""
    global _has_tensors_elsewhere
    if tag != GPU_MEMORY_TYPE_KV_CACHE:
        return nullcontext()
    if _being_built:
        return _being_built[-1].allocating()
    _has_tensors_elsewhere = True
    return nullcontext()


def has_tensors_elsewhere() -> bool:
    """Whether a part of the KV cache was made after the pools, and so lies in torch's memory."""
    return _has_tensors_elsewhere


@contextmanager
def building(kv: CapturedKv) -> Iterator[None]:
    _being_built.append(kv)
    try:
        with kv.building():
            yield
    finally:
        _being_built.pop()


class Pools:
    """The target's pools and any draft model's. Their tensors are as large as in stock SGLang."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.captured = CapturedKv(device)
        self._built: list[tuple[KVCacheConfigurator, KVCacheConfigResult]] = []
        self._warm_up_shapes: Shapes = ()
        self.serving_shapes: Shapes = self.captured.shapes

    @property
    def built(self) -> list[KVCacheConfigResult]:
        """The target's come first."""
        return [pools for _, pools in self._built]

    @property
    def physical_bytes(self) -> int:
        return self.captured.physical_bytes

    @property
    def stock_bytes(self) -> int:
        return self.captured.nbytes

    def build(
        self, configurator: KVCacheConfigurator, configure: Callable[[], KVCacheConfigResult]
    ) -> KVCacheConfigResult:
        with building(self.captured):
            pools = configure()
        self._built.append((configurator, pools))
        return pools

    def find_warm_up_pages(self) -> None:
        """Call it once the target's pools and any draft model's are built."""
        configurator, pools = self._built[0]
        config = _warm_up_config(configurator, pools.memory_pool_config)
        state_slots = _at_most(get_schedule().max_mamba_cache_size, _WARM_UP_STATE_SLOTS)
        with get_schedule().override(max_mamba_cache_size=state_slots):
            self._warm_up_shapes = self._shapes_for(config)

    def shrink(self, runner: ModelRunner, nbytes: int) -> None:
        """Serve only as many tokens as fit in `nbytes`. The graphs that are captured stay valid."""
        configurator = runner.kv_cache_configurator
        stock = runner.memory_pool_config
        config = configurator.config_from_budget(nbytes, cap_tokens=stock.max_total_num_tokens)
        if config.max_total_num_tokens == stock.max_total_num_tokens:
            return
        config.mem_fraction_static = stock.mem_fraction_static
        config = _with_requests(configurator, config, stock.max_running_requests)
        self.serving_shapes = self._shapes_for(config)
        gc.collect()  # frees the GPU tensors in which the discarded pools list their free slots
        # The same steps as in SGLang's own resizing after graph capture.
        runner.token_to_kv_pool_allocator.resize(config)
        runner.req_to_token_pool.reset_aux_cache_allocator()
        runner.memory_pool_config = config
        runner.max_total_num_tokens = config.max_total_num_tokens
        if runner.is_hybrid_swa:
            runner.full_max_total_num_tokens = config.full_max_total_num_tokens
            runner.swa_max_total_num_tokens = config.swa_max_total_num_tokens

    def back_warm_up_pages(self) -> None:
        self.captured.back_warm_up_pages(self._warm_up_shapes)

    def hand_out_first_rows(self) -> None:
        """SGLang gives a request the last free row of its tables, which has no warm-up page.

        The reversed order lasts until the cache is flushed.
        """
        for _, pools in self._built:
            pools.req_to_token_pool.free_slots.sort(reverse=True)

    def park(self) -> None:
        self.captured.park()

    def _shapes_for(self, config: MemoryPoolConfig) -> Shapes:
        """Builds the same pools at another size, on filler, and discards them."""
        # A draft model shares some pools with the target, so its twin must share their twins.
        twins: dict[int, object] = {}  # by the `id` of the real pool
        with closing(CapturedKv(self._device)) as kv, building(kv), _without_info_logs():
            for configurator, pools in self._built:
                twin = configurator._init_pools(
                    sizes=configurator._derive_pool_sizes(config=config),
                    req_to_token_pool=twins.get(id(configurator.req_to_token_pool)),
                    token_to_kv_pool_allocator=twins.get(
                        id(configurator.token_to_kv_pool_allocator)
                    ),
                )
                twins[id(pools.req_to_token_pool)] = twin.req_to_token_pool
                twins[id(pools.token_to_kv_pool_allocator)] = twin.token_to_kv_pool_allocator
        return kv.shapes


def _warm_up_config(configurator: KVCacheConfigurator, stock: MemoryPoolConfig) -> MemoryPoolConfig:
    tokens = warm_up_tokens(configurator.model_config)
    window = stock.swa_max_total_num_tokens or tokens
    config = dataclasses.replace(
        stock,
        max_total_num_tokens=min(stock.max_total_num_tokens, tokens),
        full_max_total_num_tokens=_at_most(stock.full_max_total_num_tokens, tokens),
        swa_max_total_num_tokens=_at_most(stock.swa_max_total_num_tokens, tokens),
        c4_max_total_num_tokens=min(stock.c4_max_total_num_tokens, tokens // 4),
        c128_max_total_num_tokens=min(stock.c128_max_total_num_tokens, tokens // 128),
        # This pool's size is proportional to the sliding window's.
        c4_state_pool_size=stock.c4_state_pool_size * min(tokens, window) // window,
    )
    return _with_requests(configurator, config, min(stock.max_running_requests, _WARM_UP_REQUESTS))


def _with_requests(
    configurator: KVCacheConfigurator, config: MemoryPoolConfig, requests: int
) -> MemoryPoolConfig:
    config.max_running_requests = requests
    return create_memory_pool_configurator(configurator).finalize_with_max_running_requests(config)


def _at_most(count: int | None, limit: int) -> int | None:
    if count is None:
        return None
    return min(count, limit)


@contextmanager
def _without_info_logs() -> Iterator[None]:
    """SGLang would announce pools that it does not keep."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.INFO))
    try:
        yield
    finally:
        logging.disable(before)
