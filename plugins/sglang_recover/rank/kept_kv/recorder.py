"""Decides when which pages of a request go into the table."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.runtime_context import get_spec

from sglang_recover.rank import peers
from sglang_recover.rank.kept_kv.layout import Layout
from sglang_recover.rank.kept_kv.namespaces import Namespace, Namespaces
from sglang_recover.rank.kept_kv.sealer import Sealer, Span

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

# Between two looks at the running requests. Their tokens since the last are computed again.
STEPS_BETWEEN_ROUNDS = 32


@dataclass
class _Progress:
    """Of one request, since it was last admitted. It counts pages."""

    number: int
    retractions: int
    described: int
    # So many have their final links. None until the links of its hit have been renewed, which is
    # needed where the tree has replaced a page by an equal one.
    linked: int | None = None
    tracked: int | None = None  # the tokens before its recurrent state that was last described


class Recorder:
    """`clock` is above every step's and request's number in the table."""

    def __init__(
        self,
        scheduler: Scheduler,
        layout: Layout,
        sealer: Sealer,
        namespaces: Namespaces,
        clock: int,
        is_private: bool,
    ) -> None:
        self.sealer = sealer
        self.is_private = is_private  # the radix cache is off, and holds only what was adopted
        self._scheduler: Scheduler = scheduler
        self._tree: UnifiedRadixCache = scheduler.tree_cache
        self._layout = layout
        self._namespaces = namespaces
        self._has_bigrams: bool = self._tree.tree_core.is_eagle
        self._step = clock
        self._request_numbers = count(clock)
        self._progress: WeakKeyDictionary[Req, _Progress] = WeakKeyDictionary()
        tokens_in_step = get_spec().speculative_num_draft_tokens or 1
        # The most by which the table lags behind a request, with a round to spare.
        self.lag = 2 * STEPS_BETWEEN_ROUNDS * tokens_in_step + layout.page_size

    def note_checkpoint(self, request: Req, cached_before: int) -> None:
        """The tree has taken more of the request's pages, or given it equal ones of its own."""
        progress = self._progress_of(request, cached_before)
        cached: int = request.kv.cache_protected_len // self._layout.page_size
        used = self._step if request.finished() else self._step + self.lag
        self._relink(request, progress, used)
        self._describe([(request, progress, cached)], used)

    def begin_step(self, batch: ScheduleBatch) -> None:
        """Before its kernels are queued. They write no sealed page, since each was freed first."""

    def finish_step(self, batch: ScheduleBatch) -> None:
        self._step += 1
        if self._is_time_for_a_round():
            self._note_running(peers.running_requests(self._scheduler))
            self.sealer.submit()
        if batch.forward_mode.is_extend():
            self._note_running(batch.reqs)
            self.sealer.submit()
        self.sealer.seal_arrived()

    def _is_time_for_a_round(self) -> bool:
        return self._step % STEPS_BETWEEN_ROUNDS == 0

    def _note_running(self, requests: Iterable[Req]) -> None:
        page_size = self._layout.page_size
        self._note_own_pages(
            (request, min(request.kv.kv_committed_len, request.seqlen - 1) // page_size)
            for request in requests
            if self._is_ordinary(request)
        )

    def _note_own_pages(self, counts: Iterable[tuple[Req, int]]) -> None:
        """So many pages of each running request, of which the tree need not have all."""
        used = self._step + self.lag  # so that they are evicted last
        wanted = []
        for request, pages in counts:
            progress = self._progress_of(request, request.kv.cache_protected_len)
            if progress.linked is None:
                self._relink(request, progress, used)
            wanted.append((request, progress, pages))
        self._describe(wanted, used)

    def _is_ordinary(self, request: Req) -> bool:
        """Whether its pages are its own until it ends, and its key says all about them."""
        return bool(
            request.kv.holds_kv
            and not request.finished()
            and not request.skip_radix_cache_insert
            and request.session is None
            and request.beam_group is None
            and request.input_embeds is None
            and request.bidir_prefix_len < 0
            and (request.cache_salt or not self.is_private)
        )

    def _progress_of(self, request: Req, cached_tokens: int) -> _Progress:
        progress = self._progress.get(request)
        if progress is None or progress.retractions != request.retraction_count:
            number = next(self._request_numbers)
            hit = cached_tokens // self._layout.page_size
            progress = _Progress(number, request.retraction_count, described=hit)
            self._progress[request] = progress
        return progress

    def _relink(self, request: Req, progress: _Progress, used: int) -> None:
        start = progress.linked or 0
        if start < progress.described:
            self.sealer.relink(request.kv.req_pool_idx, start, progress.described, used)
        progress.linked = request.kv.cache_protected_len // self._layout.page_size

    def _describe(self, wanted: list[tuple[Req, _Progress, int]], used: int) -> None:
        """Each request's pages, up to the given count."""
        spans = []
        tokens = array("q")
        for request, progress, stop in wanted:
            start = progress.described
            if start >= stop:
                continue
            progress.described = stop
            namespace = self._namespaces.number_of(Namespace.of(request))
            if namespace is None:
                continue
            row = request.kv.req_pool_idx
            spans.append(Span(row, start, stop - start, progress.number, namespace))
            tokens += self._keys(request, start, stop)
        if spans:
            self.sealer.describe(spans, tokens, used)

    def _keys(self, request: Req, start: int, stop: int) -> array[int]:
        """Of these pages, in turn. With bigram keys each has the next page's first token too."""
        page_size = self._layout.page_size
        if not self._has_bigrams:
            return _key_tokens(request, start * page_size, stop * page_size)
        tokens = np.asarray(_key_tokens(request, start * page_size, stop * page_size + 1))
        keys = np.column_stack([tokens[:-1].reshape(-1, page_size), tokens[page_size::page_size]])
        return array("q", keys.tobytes())


def _key_tokens(request: Req, start: int, stop: int) -> array[int]:
    prompt_length = len(request.origin_input_ids)
    output: array[int] = request.output_ids
    if start >= prompt_length:
        return output[start - prompt_length : stop - prompt_length]
    prompt: array[int] = RadixKey.from_req(request, request.origin_input_ids).token_ids
    return prompt[start:stop] + output[: max(stop - prompt_length, 0)]
