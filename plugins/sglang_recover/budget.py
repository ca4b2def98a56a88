"""Divides a GPU between SGLang's KV cache and the shadows.

SGLang sizes the cache before it captures graphs, so a shadow's peak cannot be measured in time.
It is what this engine holds by then, plus SGLang's own estimate for graphs and activations.
"""

from typing import Any

import torch
import torch.distributed as dist
from sglang.srt.arg_groups.memory_hook import reserve_for_graph_mb
from sglang.srt.model_executor.pool_configurator import create_memory_pool_configurator
from sglang.srt.runtime_context import get_parallel, get_schedule

from llm_recover.engine.budget import Budget, Footprint
from llm_recover.engine.control import Assignment
from llm_recover.units import GIB, MIB
from sglang_recover.kv import PROBE_STATE_SLOTS, probe_tokens

# SGLang's own rule of thumb for activations.
_BASE_BYTES = 512 * MIB
_BYTES_PER_PREFILL_TOKEN = 3 * MIB // 2
_GRANULE = 2 * MIB


def divide(
    configurator: Any,
    server_args: Any,
    assignment: Assignment,
    device: torch.device,
    *,
    free_before_load_gib: float,
    stock_kv_bytes: int,
    weight_bytes: int,
    context_bytes: int,
) -> Budget:
    schedule = get_schedule()
    pools = create_memory_pool_configurator(configurator)
    tokens = pools.calculate_pool_sizes(stock_kv_bytes, schedule.page_size).max_total_num_tokens
    bytes_per_token = stock_kv_bytes // tokens
    # Each layer's keys and values are rounded up, at both ends.
    rounding = 3 * _GRANULE * configurator.model_config.num_hidden_layers
    state = 0
    if hybrid := configurator.mambaish_config:
        state = (1 + PROBE_STATE_SLOTS) * hybrid.mamba2_cache_params.mamba_cache_per_req
    prefill_tokens = max(schedule.chunked_prefill_size, 0) or schedule.max_prefill_tokens
    estimate = _BASE_BYTES + prefill_tokens * _BYTES_PER_PREFILL_TOKEN
    estimate += int(reserve_for_graph_mb(server_args) * MIB)
    slack = int(free_before_load_gib * GIB * (1 - schedule.mem_fraction_static))
    # All ranks must arrive at one KV size.
    own = torch.tensor([context_bytes, torch.cuda.memory_reserved(device) + min(estimate, slack)])
    dist.all_reduce(own, dist.ReduceOp.MAX, get_parallel().world_group.cpu_group)
    context_bytes, allocator_peak = own.tolist()
    footprint = Footprint(
        context_bytes, allocator_peak, probe_tokens() * bytes_per_token + state + rounding
    )
    budget = Budget(
        weight_bytes, stock_kv_bytes, footprint, assignment.shadows, assignment.shadow_memory
    )
    budget.require(
        probe_tokens() * bytes_per_token,
        "Lower --chunked-prefill-size or --cuda-graph-max-bs-decode, raise --mem-fraction-static",
    )
    return budget
