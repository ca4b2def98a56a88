"""The KV cache in parkable memory, and the division of a GPU between it and the shadows."""

import logging

import torch
from msgspec import structs
from torch import nn

from llm_recover.contract.kv import KvVerdict
from llm_recover.contract.plans import KvPlan
from llm_recover.engine.kv.table import OTHER_PAGES, borrow_table
from llm_recover.engine.lifeline import Lifeline
from llm_recover.engine.rank import gpu
from llm_recover.engine.rank.budget import Budget, Footprint
from llm_recover.engine.rank.kv import ParkableKv
from small_engine.cache import FEWEST_SLOTS, IDLE_SLOT, CacheLayout
from small_engine.recover.kept import COLUMNS, KeptCache, checksums_of
from small_engine.step import Step

logger = logging.getLogger(__name__)

# Until it serves, an engine has pages only for these and the idle slot.
WARM_UP_SLOTS = range(IDLE_SLOT + 1, FEWEST_SLOTS)


class CacheMemory:
    """Make it before the process first uses its device."""

    def __init__(self, layout: CacheLayout, device: torch.device, lifeline: Lifeline) -> None:
        assignment = lifeline.assignment
        self.layout = layout
        self.kept: KeptCache | None = None  # only while the engine serves, and keeps its cache
        self._device = device
        self._lifeline = lifeline
        self._inherited = assignment.inherited_kv(rank=0)
        self._is_gpu = device.type == "cuda"
        if self._is_gpu:
            used_before = gpu.used_by_device()
            torch.cuda.synchronize(device)  # creates the context
            self._context_bytes = gpu.context_bytes(device, used_before)
            if self._inherited and assignment.beside_primary:
                gpu.limit_allocator(device, self._inherited.shadow_allocator_limit)
        self.kv = ParkableKv(device)
        self._cache = layout.view(self.kv.allocate(layout.nbytes))
        self.kv.add_warm_up_pages(self._cache.flatten(0, 1), FEWEST_SLOTS, of=layout.slots)
        self._pages = self.kv.serving_pages(lifeline)

    def make_step(self, model: nn.Module, weight_bytes: int) -> tuple[Step, KvPlan]:
        """Leaves the cache with its warm-up pages.

        Only the first engine measures its memory, since a later one shares a busy GPU.
        """
        if self._is_gpu and not self._inherited:
            return self._make_step_and_measure(model, weight_bytes)
        self.kv.back_warm_up_pages()
        plan = self._inherited or KvPlan(self.layout.nbytes, 0)
        return self._warmed_up_step(model), structs.replace(plan, blocks=self.layout.slots)

    def map_all(self, timeout: float) -> None:
        self._pages.map(timeout)
        if self._is_gpu:  # an engine that serves is no longer held to a shadow's budget
            torch.cuda.set_per_process_memory_fraction(1.0, self._device)

    def adopt(self, verdict: KvVerdict) -> str | None:
        """After `map_all`, keep what the verdict allows. Returns any other reason to keep none."""
        assignment = self._lifeline.assignment
        if not assignment.keep_kv:
            self._pages.zero()
            return None
        table = borrow_table("blocks", self.layout.blocks, COLUMNS)
        pools = {"pages": self._pages.id, "layout": repr(self.layout)}
        self.kept = KeptCache(self._cache, table)
        if verdict is KvVerdict.EMPTY or not table.is_about(pools):
            table.start_anew(pools, self._pages.zero)
            return None if verdict is KvVerdict.EMPTY else OTHER_PAGES
        if verdict is KvVerdict.VERIFY:
            self.kept.withdraw_damaged()
        return None

    def _warmed_up_step(self, model: nn.Module) -> Step:
        checksums_of(self._cache, [0])  # so that a promotion loads no kernel
        return Step(model, self._cache)

    def _make_step_and_measure(self, model: nn.Module, weight_bytes: int) -> tuple[Step, KvPlan]:
        torch.cuda.reset_peak_memory_stats(self._device)
        before = self._used_outside_allocator()
        self.kv.back_warm_up_pages()
        with_warm_up_pages = self._used_outside_allocator()
        step = self._warmed_up_step(model)
        kernels_and_graph = self._used_outside_allocator() - with_warm_up_pages
        footprint = Footprint(
            outside_allocator=self._context_bytes + max(kernels_and_graph, 0),
            allocator_peak=torch.cuda.max_memory_reserved(self._device),
            warm_up_kv=max(with_warm_up_pages - before, 0),
        )
        free, _ = torch.cuda.mem_get_info(self._device)
        room = free + footprint.warm_up_kv
        assignment = self._lifeline.assignment
        budget = Budget(weight_bytes, room, footprint, assignment.shadows, assignment.shadow_memory)
        kv_bytes = self.layout.nbytes
        budget.require(kv_bytes, "Lower --kv-cache-size or --max-model-len")
        logger.info("Memory budget: %s", budget.summary(kv_bytes, kv_alone=kv_bytes))
        plan = KvPlan(kv_bytes, self.layout.slots, budget.shadow_allocator_limit)
        return step, structs.replace(
            plan, shadow_bytes=budget.per_shadow, kv_bytes=kv_bytes, kv_bytes_alone=kv_bytes
        )

    def _used_outside_allocator(self) -> int:
        free, total = torch.cuda.mem_get_info(self._device)
        return total - free - torch.cuda.memory_reserved(self._device)
