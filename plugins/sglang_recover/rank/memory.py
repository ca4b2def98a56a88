"""Divides a rank's memory between its KV cache and the shadows.

Every engine builds pools of the size that stock SGLang would, and captures its graphs on the
warm-up pages. The first then measures itself, and hands out fewer slots to leave room for shadows.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import msgspec
import torch
import torch.distributed as dist
from sglang.srt.model_executor.pool_configurator import create_memory_pool_configurator
from sglang.srt.runtime_context import get_parallel, get_schedule

from llm_recover.contract.control import Assignment
from llm_recover.contract.plans import KvPlan
from llm_recover.engine.rank import gpu
from llm_recover.engine.rank.budget import Budget, Footprint
from llm_recover.errors import RecoverError
from llm_recover.system.units import MIB
from sglang_recover.rank import free_memory
from sglang_recover.rank.kept_kv.keeper import Keeper
from sglang_recover.rank.kv import Pools, warm_up_tokens

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner

logger = logging.getLogger("sglang.recover")

# For a shadow's warm-up requests, which run after the measurement: logits and cuBLAS's workspace.
_WARM_UP_BYTES = 256 * MIB


class _Measurements(msgspec.Struct):
    kv_bytes: int  # what the cache is shrunk to
    free_memory: free_memory.Readings


class RankMemory:
    """The steps of a start, in their order. This class serves a CPU, where nothing is divided."""

    def __init__(self, pools: Pools, keeper: Keeper, inherited: KvPlan | None) -> None:
        self._pools = pools
        self._keeper = keeper
        self._inherited = inherited
        self.plan = inherited or KvPlan(0, 0)
        self.stock_kv_bytes = 0
        self.bytes_with_state = 0

    def begin_load(self) -> None:
        pass

    def finish_load(self, weight_bytes: int, is_writer: bool) -> None:
        pass

    def finish_pools(self) -> None:
        self._pools.find_warm_up_pages()
        self._pools.back_warm_up_pages()

    def settle(self, runner: ModelRunner) -> None:
        """Once the graphs are captured. The first engine gets its pages here."""
        slots = runner.max_total_num_tokens
        self._keeper.lay_out()
        if not self._inherited:
            self._keeper.map_empty()
            self.plan = KvPlan(self.stock_kv_bytes, slots, bytes_with_state=self.bytes_with_state)
        elif not self.plan.blocks:  # the candidate of a reload
            self.plan = msgspec.structs.replace(self.plan, blocks=slots)
        elif slots != self.plan.blocks:
            raise RecoverError(
                f"this engine has {slots} KV slots; the first had {self.plan.blocks}"
            )

    def finish_start(self) -> None:
        pass

    def promote(self) -> None:
        pass


class GpuRankMemory(RankMemory):
    def __init__(
        self,
        pools: Pools,
        keeper: Keeper,
        inherited: KvPlan | None,
        device: torch.device,
        assignment: Assignment,
    ) -> None:
        super().__init__(pools, keeper, inherited)
        self._device = device
        self._assignment = assignment
        self._used_before = gpu.used_by_device()
        self._allocator_peak = 0
        if inherited:
            self._measured = msgspec.convert(inherited.measurements, _Measurements)
            replayer = free_memory.ReadingReplayer(self._measured.free_memory)
            free_memory.answer_sglang_with(replayer)
        else:
            recorder = free_memory.ReadingRecorder(self._free_if_stock)
            self._measured = _Measurements(kv_bytes=0, free_memory=recorder.readings)
            free_memory.answer_sglang_with(recorder)

    def begin_load(self) -> None:
        self._context_bytes = gpu.context_bytes(self._device, self._used_before)
        self._outside_before_load = self._used_outside_allocator()
        if self._assignment.beside_primary:
            gpu.limit_allocator(self._device, self.plan.shadow_allocator_limit)

    def finish_load(self, weight_bytes: int, is_writer: bool) -> None:
        self._weight_bytes = weight_bytes
        self._loaded_bytes = weight_bytes if is_writer else 0
        # Until now the writer's allocator has counted the weights.
        torch.cuda.reset_peak_memory_stats(self._device)
        self._allocator_peak = 0
        self._allocated_before_pools = torch.cuda.memory_allocated(self._device)

    def finish_pools(self) -> None:
        allocated = torch.cuda.memory_allocated(self._device)
        self._bookkeeping_bytes = allocated - self._allocated_before_pools
        super().finish_pools()

    def settle(self, runner: ModelRunner) -> None:
        if self._inherited:
            self._pools.shrink(runner, self._measured.kv_bytes)
            super().settle(runner)
            return
        budget = self._divide(runner)
        self._measured.kv_bytes = budget.kv
        self._pools.shrink(runner, budget.kv)
        super().settle(runner)
        self._leave_room_for_shadows(budget)
        logger.info(
            "Memory budget: %s", budget.summary(self._pools.physical_bytes, self._pools.stock_bytes)
        )

    def finish_start(self) -> None:
        measurements = msgspec.to_builtins(self._measured)
        self.plan = msgspec.structs.replace(self.plan, measurements=measurements)
        free_memory.answer_sglang_with(lambda call_site, free: self._free_when_serving())

    def promote(self) -> None:
        gpu.limit_allocator(self._device, self.plan.serving_allocator_limit)

    def _divide(self, runner: ModelRunner) -> Budget:
        warm_up_kv = self._pools.physical_bytes
        grown = self._used_outside_allocator() - self._outside_before_load
        outside = self._context_bytes + max(grown - warm_up_kv - self._loaded_bytes, 0)
        self._note_allocator_peak()
        # Shrinking or flushing the cache makes new lists of free slots while the old ones exist.
        still_to_come = _WARM_UP_BYTES + self._bookkeeping_bytes
        warmed_up = torch.cuda.memory_reserved(self._device) + still_to_come
        allocator_peak = max(self._allocator_peak, warmed_up)
        # All ranks must arrive at one KV size.
        largest = torch.tensor([outside, allocator_peak, warm_up_kv])
        dist.all_reduce(largest, dist.ReduceOp.MAX, get_parallel().world_group.cpu_group)
        budget = Budget(
            self._weight_bytes,
            self.stock_kv_bytes,
            Footprint(*largest.tolist()),
            self._assignment.shadows,
            self._assignment.shadow_memory,
        )
        stock = create_memory_pool_configurator(runner.kv_cache_configurator).calculate_pool_sizes(
            self.stock_kv_bytes, get_schedule().page_size
        )
        least_kv_bytes = (
            warm_up_tokens(runner.model_config) * self.stock_kv_bytes // stock.max_total_num_tokens
        )
        budget.require(
            least_kv_bytes,
            "Lower --chunked-prefill-size or --cuda-graph-max-bs-decode, "
            "raise --mem-fraction-static",
        )
        return budget

    def _leave_room_for_shadows(self, budget: Budget) -> None:
        """SGLang sets no cap, and torch's cache would grow into the shadows' share."""
        free, _ = torch.cuda.mem_get_info(self._device)
        limit = torch.cuda.memory_reserved(self._device) + free - budget.shadows * budget.per_shadow
        gpu.limit_allocator(self._device, limit)
        self.plan = msgspec.structs.replace(
            self.plan,
            shadow_allocator_limit=budget.shadow_allocator_limit,
            serving_allocator_limit=limit,
            shadow_bytes=budget.per_shadow,
            kv_bytes=self._pools.physical_bytes,
            kv_bytes_alone=self._pools.stock_bytes,
        )

    def _free_if_stock(self, free: int) -> int:
        """What would be free in stock SGLang, which puts pages under the whole of its pools."""
        if self.plan.serving_allocator_limit:
            return self._free_when_serving()
        self._note_allocator_peak()  # at each reading, since SGLang resets torch's own peak
        return max(free - self._pools.stock_bytes + self._pools.physical_bytes, 0)

    def _free_when_serving(self) -> int:
        """What the allocator may still take. The rest of the free memory is the shadows'."""
        return max(self.plan.serving_allocator_limit - torch.cuda.memory_reserved(self._device), 0)

    def _note_allocator_peak(self) -> None:
        peak = torch.cuda.max_memory_reserved(self._device)
        self._allocator_peak = max(self._allocator_peak, peak)

    def _used_outside_allocator(self) -> int:
        free, total = torch.cuda.mem_get_info(self._device)
        return total - free - torch.cuda.memory_reserved(self._device)
