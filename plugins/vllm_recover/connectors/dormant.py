"""Keeps vLLM from making its connector while it starts."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from typing_extensions import override
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    SupportsHMA,
)

from vllm_recover.connectors import kinds

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.kv_cache_interface import KVCacheConfig


def in_worker() -> AbstractContextManager[object]:
    """A worker can do without any."""
    return patch.object(KVConnectorFactory, "create_connector", lambda **_: None)


def create_scheduler(
    original: Callable[..., None], scheduler: Scheduler, *args: object, **kwargs: object
) -> None:
    with patch.object(KVConnectorFactory, "create_connector", _create_stand_in):
        original(scheduler, *args, **kwargs)


def _create_stand_in(
    config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
) -> KVConnectorBase_V1:
    kinds.import_libraries(config.kv_transfer_config)
    return _StandIn(config, role, kv_cache_config)


class _StandIn(KVConnectorBase_V1, SupportsHMA):
    """With it, the scheduler and the core set up all that they need for the real one."""

    has_unordered_loads = True  # the real one may, and the scheduler asks only once

    @override
    def get_num_new_matched_tokens(self, *_: Any) -> tuple[int, bool]:
        return 0, False

    @override
    def build_connector_meta(self, *_: Any) -> KVConnectorMetadata:
        return KVConnectorMetadata()

    @override
    def request_finished_all_groups(self, *_: Any) -> tuple[bool, None]:
        return False, None

    def _do_nothing(self, *_: Any, **__: Any) -> None:
        pass

    update_state_after_alloc = _do_nothing
    start_load_kv = _do_nothing
    wait_for_layer_load = _do_nothing
    save_kv_layer = _do_nothing
    wait_for_save = _do_nothing
