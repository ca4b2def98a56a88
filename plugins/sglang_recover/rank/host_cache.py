"""SGLang's hierarchical cache. A scheduler gets it only when it is about to serve.

So a shadow has no host pool, and no store sees a warm-up.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from sglang.srt.mem_cache import kv_cache_builder
from sglang.srt.mem_cache.hicache_auto_size import auto_size_hicache
from sglang.srt.runtime_context import get_memory, get_schedule

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.registry import TreeCacheBuildContext
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

_context: TreeCacheBuildContext | None = None


def note_context(
    original: Callable[..., object], context: TreeCacheBuildContext, **kwargs: object
) -> object:
    global _context
    _context = context
    return original(context, **kwargs)


def hold_back(scheduler: Scheduler) -> None:
    """Once the scheduler is initialised, so that its parts are made as for the real thing."""
    scheduler.enable_hierarchical_cache = False
    scheduler.enable_hicache_storage = False


def attach(scheduler: Scheduler) -> None:
    """What was left out of the scheduler's start. The scheduler must be idle."""
    assert _context is not None
    tree: UnifiedRadixCache = scheduler.tree_cache
    scheduler.flush_cache(empty_cache=False)  # a store needs hashes that the warm-up's nodes lack
    draft_plan = scheduler.draft_worker and scheduler.draft_worker.hicache_draft_plan
    with auto_size_hicache(_context.params, draft_plan, enabled=True):
        tree.init_hicache(_context.server_args, _context.params)
        controller = tree.cache_controller
        scheduler.tp_worker.register_hicache_layer_transfer_counter(controller.layer_done_counter)
        if draft_plan:
            kv_cache_builder.maybe_register_hicache_draft(tree_cache=tree, draft_plan=draft_plan)

    runner = scheduler.tp_worker.model_runner
    controller.load_fence_stream = runner.forward_stream
    controller.write_fence_stream = runner.forward_stream
    controller.forward_on_fence_stream = get_schedule().launches_before_result
    runner.kv_offload_fenced_on_forward_stream = True
    scheduler.enable_hierarchical_cache = True
    scheduler.enable_hicache_storage = get_memory().hicache_storage_backend is not None
