"""The hooks that keep the table true. They do nothing until this engine has borrowed it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from sglang_recover.rank.kept_kv.recorder import Recorder

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.allocator.mamba import MambaSlotAllocator
    from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
    from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

_Original = Callable[..., Any]

_recorder: Recorder | None = None


def start(recorder: Recorder) -> None:
    global _recorder
    _recorder = recorder


def begin_step(batch: ScheduleBatch) -> None:
    if _recorder:
        _recorder.begin_step(batch)


def free_slots(original: _Original, allocator: TokenToKVPoolAllocator, free_index: Tensor) -> None:
    # A group's slots come here again when it ends.
    if _recorder and allocator.free_group is None:
        _recorder.sealer.withdraw(allocator, free_index)
    original(allocator, free_index)


def free_pages(original: _Original, allocator: PagedTokenToKVPoolAllocator, *pages: Tensor) -> None:
    if _recorder:
        for some in pages:
            _recorder.sealer.withdraw(allocator, some)
    original(allocator, *pages)


def free_states(
    original: _Original, allocator: MambaSlotAllocator, free_index: Tensor, **kwargs: bool
) -> None:
    if _recorder:
        _recorder.sealer.withdraw(allocator, free_index)
    original(allocator, free_index, **kwargs)


def checkpoint(original: _Original, tree: UnifiedRadixCache, req: Req, **kwargs: object) -> None:
    if _recorder and _recorder.is_private:
        return
    cached_before = req.kv.cache_protected_len
    original(tree, req, **kwargs)
    if _recorder and req.kv.cache_protected_len > cached_before:
        _recorder.note_checkpoint(req, cached_before)


def process_batch_result(
    original: _Original, scheduler: Scheduler, batch: ScheduleBatch, result: object
) -> None:
    original(scheduler, batch, result)
    if _recorder:
        _recorder.finish_step(batch)


def on_idle(original: _Original, scheduler: Scheduler) -> None:
    if _recorder:
        _recorder.sealer.seal_all()
    original(scheduler)


def flush_cache(original: _Original, *args: object, **kwargs: object) -> bool:
    has_flushed: bool = original(*args, **kwargs)
    if _recorder and has_flushed:
        _recorder.sealer.withdraw_all()
    return has_flushed


def retire_window(
    original: _Original, batch: ScheduleBatch, req: Req, pre_len: int, **kwargs: int
) -> None:
    """A little later than SGLang would, unless the pool of windows is short of room."""
    if _recorder and batch.forward_mode.is_decode():
        allocator = batch.token_to_kv_pool_allocator
        evictable = batch.tree_cache.window_evictable_size(allocator.target_window_pool())
        room = allocator.swa_available_size() + evictable
        if room > _recorder.lag * len(batch.reqs):
            pre_len -= _recorder.lag
    original(batch, req, pre_len, **kwargs)


HOOKS: list[Callable[..., object]] = [
    free_slots,
    free_pages,
    free_states,
    checkpoint,
    process_batch_result,
    on_idle,
    flush_cache,
    retire_window,
]
