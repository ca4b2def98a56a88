"""The KV cache in parkable memory, and the division of a GPU between it and the shadows."""

import logging

import torch
from torch import nn

from llm_recover.contract.control import Assignment
from llm_recover.contract.plans import KvPlan
from llm_recover.engine.rank import gpu
from llm_recover.engine.rank.budget import Budget, Footprint
from llm_recover.engine.rank.kv import ParkableKv
from small_engine.cache import FEWEST_SLOTS, CacheLayout
from small_engine.step import Step

logger = logging.getLogger(__name__)

# Until it serves, an engine has pages for these slots only.
WARM_UP_SLOTS = FEWEST_SLOTS


class CacheMemory:
    """Make it before the process first uses its device."""

    def __init__(self, layout: CacheLayout, device: torch.device, assignment: Assignment) -> None:
        self.layout = layout
        self._device = device
        self._assignment = assignment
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
        self.kv.add_warm_up_pages(self._cache.flatten(0, 1), WARM_UP_SLOTS, of=layout.slots)

    def make_step(self, model: nn.Module, weight_bytes: int) -> tuple[Step, KvPlan]:
        """Leaves the cache with its warm-up pages.

        Only the first engine measures its memory, since a later one shares a busy GPU.
        """
        if self._is_gpu and not self._inherited:
            return self._make_step_and_measure(model, weight_bytes)
        self.kv.back_warm_up_pages()
        plan = self._inherited or KvPlan(self.layout.nbytes, self.layout.slots)
        return Step(model, self._cache), plan

    def back_all(self, timeout: float) -> None:
        self.kv.back(timeout)
        if self._is_gpu:  # an engine that serves is no longer held to a shadow's budget
            torch.cuda.set_per_process_memory_fraction(1.0, self._device)

    def _make_step_and_measure(self, model: nn.Module, weight_bytes: int) -> tuple[Step, KvPlan]:
        torch.cuda.reset_peak_memory_stats(self._device)
        before = self._used_outside_allocator()
        self.kv.back_warm_up_pages()
        with_warm_up_pages = self._used_outside_allocator()
        step = Step(model, self._cache)
        kernels_and_graph = self._used_outside_allocator() - with_warm_up_pages
        footprint = Footprint(
            outside_allocator=self._context_bytes + max(kernels_and_graph, 0),
            allocator_peak=torch.cuda.max_memory_reserved(self._device),
            warm_up_kv=max(with_warm_up_pages - before, 0),
        )
        free, _ = torch.cuda.mem_get_info(self._device)
        room = free + footprint.warm_up_kv
        assignment = self._assignment
        budget = Budget(weight_bytes, room, footprint, assignment.shadows, assignment.shadow_memory)
        kv_bytes = self.layout.nbytes
        budget.require(kv_bytes, "Lower --kv-cache-size or --max-model-len")
        logger.info("Memory budget: %s", budget.summary(kv_bytes, kv_alone=kv_bytes))
        return step, KvPlan(kv_bytes, self.layout.slots, budget.shadow_allocator_limit)

    def _used_outside_allocator(self) -> int:
        free, total = torch.cuda.mem_get_info(self._device)
        return total - free - torch.cuda.memory_reserved(self._device)
