"""The worker on a CPU. Its KV cache is in parkable host memory."""

import copy
from unittest.mock import patch

import torch
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer import ensure_kv_transfer_initialized
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker import utils
from vllm.v1.worker.cpu import kv_connector, standalone_model_runner
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.worker_base import CompilationTimes

from llm_recover.contract.plans import KvPlan
from llm_recover.engine.rank.kv import ParkableKv
from vllm_recover.rank.block_bytes import BlockBytes, segments_of
from vllm_recover.rank.encoder_worker import EncoderWorker
from vllm_recover.rank.worker import RecoverableWorker


class CpuEncoderWorker(EncoderWorker, CPUWorker):
    pass


class CpuWorker(RecoverableWorker, CPUWorker):
    @override
    def determine_available_memory(self) -> int:
        self._available_bytes: int = (
            self.inherited.available_bytes
            if self.inherited
            else super().determine_available_memory()
        )
        return self._available_bytes

    @override
    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        self._blocks = kv_cache_config.num_blocks
        self._kv = ParkableKv(self.device)
        self._connector_config = copy.deepcopy(kv_cache_config)
        with (
            patch.object(utils, "_allocate_kv_cache_buffer", self._allocate_kv),
            patch.object(standalone_model_runner, "get_kv_connector", self._note_layers),
        ):
            super().initialize_from_config(kv_cache_config)
        self._kv.add_warm_up_pages(self.model_runner.kv_caches, self.warm_up_count, of=self._blocks)
        self.recover_warm_up()
        layout = self.cache_config.get_resolved_kv_cache_layout()
        self._segments = segments_of(kv_cache_config, layout)
        self.block_bytes = BlockBytes(self._pool, self._segments, self._blocks)

    @override
    def compile_or_warm_up_model(self) -> CompilationTimes:
        if not self.inherited:
            return super().compile_or_warm_up_model()
        with self.lifeline.failures_reported():  # a wrongly rebuilt model first runs here
            return super().compile_or_warm_up_model()

    def _allocate_kv(self, nbytes: int, device: torch.device) -> torch.Tensor:
        self._pool = self._kv.allocate(nbytes)
        return self._pool.view(torch.int8)

    def _note_layers(self, config: VllmConfig, layers: dict[str, torch.Tensor]) -> object:
        self._kv_by_layer = layers
        return kv_connector.NO_OP_KV_CONNECTOR

    def create_connector(self) -> None:
        config = self.vllm_config
        ensure_kv_transfer_initialized(config, self._connector_config)
        self.model_runner.kv_connector = kv_connector.get_kv_connector(config, self._kv_by_layer)

    def kv_plan(self) -> KvPlan:
        return KvPlan(self._available_bytes, self._blocks)

    def recover_park(self) -> None:
        self._kv.park()

    def recover_warm_up(self) -> None:
        self._kv.back_warm_up_pages()

    def recover_map_kv(self, timeout: float) -> object:
        self.pages = self._kv.serving_pages(self.lifeline)
        self.pages.map(timeout)
        return [self.pages.id, [(segment.offset, segment.stride) for segment in self._segments]]
