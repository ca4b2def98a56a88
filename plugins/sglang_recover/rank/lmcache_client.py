"""SGLang's client of an LMCache server. Until a scheduler serves, its tree is an ordinary one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from llm_recover.engine import lmcache
from llm_recover.engine.refusals import refuse
from sglang_recover import connections

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler

_client_arguments: dict[str, Any] = {}


@contextmanager
def left_out() -> Iterator[None]:
    """Around the building of the tree."""
    if not connections.has_lmcache():
        yield
        return
    from sglang.srt.mem_cache.storage.lmcache import lmcache_unified_radix_cache as module

    with patch.object(module, "UnifiedLMCacheMPConnector", _client_arguments.update):
        yield


def hold_back(scheduler: Scheduler) -> None:
    if _client_arguments:
        scheduler.tree_cache.__class__ = UnifiedRadixCache
    scheduler.enable_lmcache = False


def attach(scheduler: Scheduler, typed_names: Mapping[str, str]) -> None:
    """The server knows a model by the name in its command, and not by our pinned copy's."""
    from sglang.srt.mem_cache.storage.lmcache import lmcache_unified_radix_cache as module

    scheduler.flush_cache(empty_cache=False)
    model = scheduler.model_config
    with patch.object(model, "model_path", typed_names.get(model.model_path, model.model_path)):
        client = module.UnifiedLMCacheMPConnector(**_client_arguments)
    refuse(lmcache.refusal_row(client._mp_transfer_mode))
    scheduler.tree_cache.__class__ = module.LMCacheUnifiedRadixCache
    scheduler.tree_cache.lmcache_connector = client
    scheduler.enable_lmcache = True
