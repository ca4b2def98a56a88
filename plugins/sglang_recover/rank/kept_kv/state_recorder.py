"""Records a hybrid model, whose pages are of use only up to a checkpoint of its recurrent state.

The tree's checkpoints are constant. A running request has its latest in a *tracking* slot, which a
later step overwrites without freeing it: in a prefill each chunk, and in decode each step that
crosses a multiple of --mamba-track-interval.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.runtime_context import mamba_track_grid

from sglang_recover.rank.kept_kv.recorder import Recorder

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req, ReqKvInfo
    from sglang.srt.managers.schedule_batch import ScheduleBatch


class StateRecorder(Recorder):
    def note_checkpoint(self, request: Req, cached_before: int) -> None:
        super().note_checkpoint(request, cached_before)
        core = self._tree.tree_core
        state = core.get_component_device_value(request.last_node, ComponentType.MAMBA)
        if state is not None:
            pages = request.kv.cache_protected_len // self._layout.page_size
            self.sealer.describe_state(state, request.kv.req_pool_idx, pages)

    def begin_step(self, batch: ScheduleBatch) -> None:
        for request in _tracked(batch.reqs):
            kv: ReqKvInfo = request.kv
            progress = self._progress_of(request, kv.cache_protected_len)
            if self._may_cross_a_boundary(request):
                progress.tracked = None
                self._withdraw(kv, range(len(kv.mamba_ping_pong_empty)))
            elif kv.mamba_last_track_seqlen != progress.tracked:  # by this step
                self._withdraw(kv, [kv.mamba_last_track_idx])

    def finish_step(self, batch: ScheduleBatch) -> None:
        self._step += 1
        has_news = [self._note_tracked(request) for request in _tracked(batch.reqs)]
        if any(has_news) or batch.forward_mode.is_extend() or self._is_time_for_a_round():
            self.sealer.submit()
        self.sealer.seal_arrived()

    @cached_property
    def _interval(self) -> int:
        return int(mamba_track_grid(self._layout.page_size))

    def _may_cross_a_boundary(self, request: Req) -> bool:
        """In a step whose result has not come yet."""
        computed = request.seqlen - 1
        return bool(request.kv.kv_allocated_len // self._interval > computed // self._interval)

    def _note_tracked(self, request: Req) -> bool:
        kv: ReqKvInfo = request.kv
        length = kv.mamba_last_track_seqlen
        progress = self._progress_of(request, kv.cache_protected_len)
        if length in (None, progress.tracked) or self._may_cross_a_boundary(request):
            return False
        pages, rest = divmod(length, self._layout.page_size)
        if rest or length > request.seqlen or not self._is_ordinary(request):
            return False
        progress.tracked = length
        self._note_own_pages([(request, pages)])
        position = kv.mamba_last_track_idx
        state = kv.mamba_ping_pong_track_buffer[position : position + 1].clone()
        self.sealer.describe_state(state, kv.req_pool_idx, pages)
        return True

    def _withdraw(self, kv: ReqKvInfo, positions: Iterable[int]) -> None:
        assert self._layout.states is not None
        for position in positions:
            if not kv.mamba_ping_pong_empty[position]:
                slot = kv.mamba_ping_pong_track_buffer[position : position + 1]
                self.sealer.withdraw(self._layout.states.allocator, slot)


def _tracked(requests: list[Req]) -> list[Req]:
    return [each for each in requests if each.kv.mamba_ping_pong_track_buffer is not None]
