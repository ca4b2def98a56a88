"""The worker on a CPU. Its KV cache is in parkable host memory."""

from typing import Any

import torch
from vllm.v1.worker import utils
from vllm.v1.worker.cpu_worker import CPUWorker

from llm_recover.contract.plans import KvPlan
from llm_recover.engine.rank.kv import ParkableKv
from vllm_recover.rank.worker import RecoverableWorker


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
        self._kv = ParkableKv(self.device)
        # The CPU runner has no way to pass an allocator in.
        stock = utils._allocate_kv_cache_buffer
        utils._allocate_kv_cache_buffer = lambda size, device: self._kv.allocate(size).view(
            torch.int8
        )
        try:
            super().initialize_from_config(kv_cache_config)
        finally:
            utils._allocate_kv_cache_buffer = stock
        self._kv.add_warm_up_pages(self.model_runner.kv_caches, self.warm_up_count, of=self._blocks)
        self.recover_warm_up()
        if not self.inherited:
            self._kv.back()

    def compile_or_warm_up_model(self) -> Any:
        if not self.inherited:
            return super().compile_or_warm_up_model()
        with self.lifeline.failures_reported():  # a wrongly rebuilt model first runs here
            return super().compile_or_warm_up_model()

    def kv_plan(self) -> KvPlan:
        return KvPlan(self._available_bytes, self._blocks)

    def recover_park(self) -> None:
        self._kv.park()

    def recover_warm_up(self) -> int:
        self._kv.back_warm_up_pages()
        return self.warm_up_count

    def recover_back_kv(self, timeout: float) -> None:
        self._kv.back(timeout)
