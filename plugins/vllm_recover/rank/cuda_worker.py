"""The worker on a GPU. Its KV cache is vLLM's extensible one, whose addresses never move.

It has pages of its own only to warm up, and serves from `KvPages` at the same addresses.
The first engine measures memory as stock vLLM does, then gives the shadows' budget back from
its KV cache. Later engines measure nothing, since they share the GPU with a busy primary.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from typing_extensions import override
from vllm.distributed.parallel_state import resume_device_comms, suspend_device_comms
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.worker.extensible_kv_cache import KV_CACHE_NON_TORCH_RESERVE_BYTES, ExtensibleKVCache

from llm_recover.contract.plans import KvPlan
from llm_recover.engine.kv.checksums import SCRATCH_BYTES
from llm_recover.engine.kv.pages import KvPages
from llm_recover.engine.rank import gpu
from llm_recover.engine.rank.budget import Budget, Footprint
from llm_recover.errors import RecoverError, UsageError
from llm_recover.memory import open_backend
from llm_recover.memory.kv import KvRegion
from llm_recover.pytorch.device.storage import device_name
from vllm_recover.connectors import dormant
from vllm_recover.rank import same_start
from vllm_recover.rank.block_bytes import BlockBytes, Segment
from vllm_recover.rank.warm_up_blocks import NULL_BLOCKS
from vllm_recover.rank.worker import RecoverableWorker

if TYPE_CHECKING:
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.worker.worker_base import CompilationTimes

logger = init_logger("vllm.recover")


class CudaWorker(RecoverableWorker):
    @property
    def _kv(self) -> ExtensibleKVCache:
        kv = self.model_runner.extensible_kv_cache
        assert kv is not None
        return kv

    @override
    def init_device(self) -> None:
        used_before = gpu.used_by_device()
        super().init_device()
        self._context_bytes = gpu.context_bytes(self.device, used_before)
        self._hold_to_budget()

    @override
    def load_model(self, **kwargs: Any) -> None:
        super().load_model(**kwargs)
        if not self.weights.shared.is_writer and not self.inherited:
            self._count_resident_weights_as_ours()

    @override
    def disable_extensible_kv_cache(self) -> None:
        raise UsageError("recovery needs the extensible KV cache, which vLLM cannot use here")

    @override
    def determine_available_memory(self) -> int:
        if not self.inherited:
            return int(super().determine_available_memory())
        with self.lifeline.failures_reported():  # a wrongly rebuilt model first runs here
            same_start.profile_run(self)
        return self.inherited.available_bytes

    @override
    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        super().initialize_from_config(kv_cache_config)
        self._unpadded_kv_bytes = kv_cache_config.kv_cache_tensors[0].size
        self._backend = open_backend(device_name(self.device))
        self._segments = list(map(Segment, self._kv.segment_offsets, self._kv.segment_strides))
        if self.assignment.keep_kv:
            self._warm_up_block_bytes()
        if self.inherited:
            if kv_cache_config.num_blocks != self.inherited.blocks:
                raise RecoverError(
                    f"this engine planned {kv_cache_config.num_blocks} KV blocks, "
                    f"but the first had {self.inherited.blocks}"
                )
            self._kv.warmup_committable_blocks = self.warm_up_count

    @override
    def compile_or_warm_up_model(self) -> CompilationTimes:
        times: CompilationTimes
        if not self.inherited:
            self._measurements: dict[str, Any] = {}
            same_start.record_step_costs(self.model_runner, self._measurements)
            times = super().compile_or_warm_up_model()
            return times._replace(num_kv_blocks=self._divide_memory(times.num_kv_blocks))
        same_start.inherit_step_costs(self.model_runner, self.inherited.measurements)
        with self.lifeline.failures_reported(), same_start.full_size_warm_up(self.model_runner):
            times = super().compile_or_warm_up_model()
        self._kv.set_torch_memory_limit(None)  # vLLM's follows what the primary has left free
        self._hold_to_budget()
        logger.info("Taking the first engine's %d KV blocks instead", self.inherited.blocks)
        return times._replace(num_kv_blocks=self.inherited.blocks)

    @override
    def extend_kv_cache(self, num_blocks: int) -> None:
        if self.inherited:  # its reservation already has the final size
            self._drop_kv()  # fresh pages lack what the warm-up wrote to block 0
            self._kv.commit(self.warm_up_count)
            return
        with dormant.in_worker():
            super().extend_kv_cache(num_blocks)
        self._kv_bytes: int = self._kv.physical_bytes
        self._kv_alone = self._budget.kv_without_shadows
        if self._has_fixed_kv_size:
            self._kv_alone = self._kv_bytes
        logger.info("Memory budget: %s", self._budget.summary(self._kv_bytes, self._kv_alone))

    def create_connector(self) -> None:
        """vLLM does it as it commits the final pages, which here are there already."""
        blocks = self._kv.num_committed_blocks
        sizes = [blocks * segment.stride for segment in self._segments]
        with (
            patch.object(self._kv, "commit", lambda *_, **__: None),
            patch.object(self._kv.buffer, "_committed", sizes),
        ):
            super().extend_kv_cache(blocks)

    def kv_plan(self) -> KvPlan:
        blocks = self._kv.num_committed_blocks
        assert self._kv.torch_memory_limit is not None
        return KvPlan(
            available_bytes=self._unpadded_kv_bytes // self._kv.capacity_blocks * blocks,
            blocks=blocks,
            shadow_allocator_limit=self._budget.shadow_allocator_limit,
            serving_allocator_limit=self._kv.torch_memory_limit,
            measurements=self._measurements,
            shadow_bytes=self._budget.per_shadow,
            kv_bytes=self._kv_bytes,
            kv_bytes_alone=self._kv_alone,
        )

    def recover_park(self) -> None:
        self._drop_kv()

    def recover_release(self) -> None:
        if os.environ.get("NCCL_CUMEM_ENABLE") == "1":  # otherwise the driver saves what they share
            suspend_device_comms()
        self.checkpoint_prepare()

    def recover_warm_up(self) -> None:
        self.checkpoint_restore()
        resume_device_comms()
        self._kv.commit(self.warm_up_count)

    def recover_map_kv(self, timeout: float) -> object:
        plan = self.inherited or self.kv_plan()
        self._drop_kv()
        self.pages = KvPages(self.lifeline, self._spans(plan.blocks))
        self.pages.map(timeout)
        self.block_bytes = self._block_bytes_of(plan.blocks)
        self._kv.num_committed_blocks = plan.blocks  # so that vLLM commits no pages of its own
        self._kv.set_torch_memory_limit(plan.serving_allocator_limit)
        granule = self._backend.granularity
        places = [(segment.offset % granule, segment.stride) for segment in self._segments]
        return [self.pages.id, places]

    def _spans(self, blocks: int) -> dict[KvRegion, list[range]]:
        """A region for each segment, since the first engine's lie further apart than a shadow's.

        Segments that do not begin on a granule stay in the region before them.
        """
        spans: dict[int, list[range]] = {}
        start = 0
        for segment in self._segments:
            if segment.offset % self._backend.granularity == 0:
                start = segment.offset
            first = segment.offset - start
            spans.setdefault(start, []).append(range(first, first + blocks * segment.stride))
        base = self._kv.buffer.base_ptr
        return {
            KvRegion(self._backend, used[-1].stop, base + start): used
            for start, used in spans.items()
        }

    def _block_bytes_of(self, blocks: int) -> BlockBytes:
        return BlockBytes(self._kv.buffer.full_view(), self._segments, blocks)

    def _warm_up_block_bytes(self) -> None:
        """Their kernels are loaded now, and their memory counts when the budget is settled."""
        null_block = self._block_bytes_of(NULL_BLOCKS)
        null_block.zero_all_but([])
        null_block.checksums([0])
        self._kv.reserved_headroom_bytes = max(self._kv.reserved_headroom_bytes, SCRATCH_BYTES)

    def _free_bytes(self) -> int:
        """On an integrated GPU the driver's own figure leaves out the page cache."""
        return int(current_platform.free_device_memory(self.device))

    def _drop_kv(self) -> None:
        self._kv.release_physical()
        self._kv.num_committed_blocks = 0

    def _hold_to_budget(self) -> None:
        if self.inherited and self.assignment.beside_primary:
            gpu.limit_allocator(self.device, self.inherited.shadow_allocator_limit)

    def _count_resident_weights_as_ours(self) -> None:
        """vLLM sizes the KV cache by how far free memory has fallen since its first snapshot."""
        ours = torch.cuda.memory_reserved(self.device) - self.init_snapshot.torch_memory
        free = self._free_bytes() + ours + self.weights.shared.nbytes
        self.init_snapshot.free_memory = free
        self.init_free_memory = free

    @property
    def _has_fixed_kv_size(self) -> bool:
        cache = self.cache_config
        return bool(cache.kv_cache_memory_bytes or cache.num_gpu_blocks_override)

    def _divide_memory(self, measured_blocks: int | None) -> int:
        """Settle the budget, and return how many KV blocks the primary may have."""
        kv: ExtensibleKVCache = self._kv
        free = self._free_bytes()
        reserved = torch.cuda.memory_reserved(self.device)
        transient = max(kv.reserved_headroom_bytes, kv.torch_reserve_growth_bytes)
        grown = self.init_free_memory - free - kv.physical_bytes - self.weights.shared.nbytes
        unaccounted = grown - (reserved - self.init_snapshot.torch_memory)
        footprint = Footprint(
            outside_allocator=self._context_bytes + max(unaccounted, 0),
            allocator_peak=reserved + transient,
            warm_up_kv=kv.physical_bytes_for(self.warm_up_count),
        )
        if self._has_fixed_kv_size:
            room = free + kv.physical_bytes - transient - KV_CACHE_NON_TORCH_RESERVE_BYTES
        else:
            assert measured_blocks is not None
            room = kv.physical_bytes_for(measured_blocks)
        self._budget = Budget(
            self.weights.shared.nbytes,
            room,
            footprint,
            self.assignment.shadows,
            self.assignment.shadow_memory,
        )
        if not self._has_fixed_kv_size:
            self._budget.require(
                kv.physical_bytes_for(self._fewest_blocks()),
                "Lower --max-model-len, --max-num-seqs or --max-num-batched-tokens, "
                "raise --gpu-memory-utilization",
            )
            return int(kv.blocks_within(self._budget.kv))
        kv_bytes = kv.physical_bytes_for(kv.capacity_blocks)
        self._budget.require(kv_bytes, "Lower --kv-cache-memory-bytes or --num-gpu-blocks-override")
        kv.set_torch_memory_limit(reserved + transient + max(self._budget.kv - kv_bytes, 0))
        return int(kv.capacity_blocks)

    def _fewest_blocks(self) -> int:
        """For one request of the greatest length, unless vLLM may still shorten that."""
        if self.model_config.original_max_model_len == -1:
            return self.warm_up_count
        groups = self.model_runner.kv_cache_config.kv_cache_groups
        request = sum(group.max_allocated_blocks_per_request(self.vllm_config) for group in groups)
        return int(request + NULL_BLOCKS)
