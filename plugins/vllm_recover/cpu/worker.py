"""The worker on a CPU. Its KV cache is a `ParkableBuffer` in host memory."""

from typing import Any

import torch
from vllm.v1.worker import utils
from vllm.v1.worker.cpu_worker import CPUWorker

from llm_recover.engine.control import KvPlan
from llm_recover.errors import RecoverError
from llm_recover.pytorch import ParkableBuffer
from llm_recover.units import round_up
from vllm_recover.worker import RecoverableWorker


class CpuWorker(RecoverableWorker, CPUWorker):
    def determine_available_memory(self) -> int:
        self._available_bytes: int = (
            self.inherited.available_bytes
            if self.inherited
            else super().determine_available_memory()
        )
        return self._available_bytes

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        self._blocks = kv_cache_config.num_blocks
        self._kv = ParkableBuffer(kv_cache_config.kv_cache_tensors[0].size, "cpu")
        # The CPU runner has no way to pass an allocator in.
        stock = utils._allocate_kv_cache_buffer
        utils._allocate_kv_cache_buffer = lambda size, device: self._kv.tensor.view(torch.int8)
        try:
            super().initialize_from_config(kv_cache_config)
        finally:
            utils._allocate_kv_cache_buffer = stock
        probe = [self._first_blocks(layer) for layer in self.model_runner.kv_caches]
        self._kv.back(probe if self.inherited else None)

    def kv_plan(self) -> KvPlan:
        return KvPlan(self._available_bytes, self._blocks)

    def recover_park(self) -> None:
        self._kv.park()

    def recover_back_kv(self, timeout: float) -> None:
        self._kv.back(timeout=timeout)

    def _first_blocks(self, layer: torch.Tensor) -> range:
        """The bytes under a layer's probe blocks. Kernels may split a block into several rows."""
        if layer.untyped_storage().data_ptr() != self._kv.tensor.data_ptr():
            raise RecoverError("vLLM allocated its KV cache elsewhere, so it could not be parked")
        probe = layer[: round_up(len(layer) * self.probe_blocks, self._blocks) // self._blocks]
        last = sum(
            (size - 1) * step for size, step in zip(probe.shape, probe.stride(), strict=True)
        )
        start = probe.data_ptr() - self._kv.tensor.data_ptr()
        return range(start, start + (last + 1) * probe.element_size())
