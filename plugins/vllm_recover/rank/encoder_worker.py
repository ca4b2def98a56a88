"""The worker of a model that has no KV cache, and so nothing to park or to keep."""

from __future__ import annotations

from typing import TYPE_CHECKING

from typing_extensions import override

from llm_recover.contract.plans import KvPlan
from llm_recover.errors import UsageError
from vllm_recover.rank.worker import RecoverableWorker

if TYPE_CHECKING:
    from vllm.v1.kv_cache_interface import KVCacheConfig


class EncoderWorker(RecoverableWorker):
    @override
    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        if kv_cache_config.kv_cache_tensors:
            raise UsageError("recovery cannot park the KV cache that this encoder has")
        super().initialize_from_config(kv_cache_config)

    def kv_plan(self) -> KvPlan:
        return KvPlan(available_bytes=0, blocks=0)

    def create_connector(self) -> None:
        raise UsageError("an encoder has no KV cache for a connector")

    def recover_map_kv(self, timeout: float) -> object:
        return None

    def recover_zero_kv(self) -> None:
        """It has no pages, here as in the next two."""

    def recover_park(self) -> None:
        pass

    def recover_warm_up(self) -> None:
        pass
