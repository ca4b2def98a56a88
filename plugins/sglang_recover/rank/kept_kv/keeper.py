"""Maps a scheduler's KV pages when it is about to serve, and keeps what they hold if it can."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import TYPE_CHECKING

import torch
from sglang.srt.runtime_context import get_disagg

from llm_recover.contract.kv import KvVerdict, Promotion
from llm_recover.engine.kv.checksums import block_checksums
from llm_recover.engine.kv.pages import KvPages
from llm_recover.engine.kv.table import OTHER_PAGES, borrow_table
from llm_recover.engine.lifeline import Lifeline
from llm_recover.memory.kv import KvRegion
from llm_recover.pytorch.device.storage import bytes_of, storage_at
from sglang_recover.rank import peers
from sglang_recover.rank.kept_kv import coverage, namespaces, recording, rows
from sglang_recover.rank.kept_kv.adoption import Adoption
from sglang_recover.rank.kept_kv.layout import Layout, NotKeptError
from sglang_recover.rank.kept_kv.recorder import Recorder
from sglang_recover.rank.kept_kv.sealer import Sealer
from sglang_recover.rank.kept_kv.state_recorder import StateRecorder
from sglang_recover.rank.kv import Pools

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache


class Keeper:
    """After `lay_out`, the first engine calls `map_empty` and `begin`, and others `take_over`."""

    def __init__(self, scheduler: Scheduler, pools: Pools, lifeline: Lifeline) -> None:
        self._scheduler: Scheduler = scheduler
        self._pools = pools
        self._lifeline = lifeline
        self._layout: Layout | None = None  # None if nothing is kept
        self._why_none_kept: str | None = None
        self._version = metadata.version("sglang")

    def lay_out(self) -> None:
        """Once the pools have the size that they will serve with."""
        captured = self._pools.captured
        spans = captured.spans(self._pools.serving_shapes)
        if self._lifeline.assignment.keep_kv:
            try:
                self._layout = Layout(self._pools.built, captured)
            except NotKeptError as error:
                self._why_none_kept = str(error)
        scratch = []  # the table of each request's slots, which grows with the context
        if self._layout:
            scratch = [region for region in spans if region.address not in self._layout.addresses]
            region = KvRegion(captured.backend, self._layout.row_count * torch.int32.itemsize)
            device = self._pools.built[0].req_to_token_pool.req_to_token.device
            storage = storage_at(region.address, region.size, device)
            self._generations = bytes_of(storage).view(torch.int32)
            spans[region] = [range(region.size)]
        # A prefill server that has mapped them could write there for an engine that has died.
        are_private = get_disagg().disaggregation_mode == "decode"
        self._pages = KvPages(self._lifeline, spans, are_private, scratch)

    def map_empty(self) -> None:
        self._pools.captured.map(self._pages)
        self._pools.captured.initialise()

    def begin(self) -> None:
        """Once the first engine's scheduler is complete."""
        if layout := self._covered_layout():
            self._borrow_tables(layout)
            self._start_anew(zero_pools=lambda: None)
            self._record(layout, clock=0)

    def rehearse(self) -> None:
        """In a shadow's warm-up, so that the checksums' kernels are loaded by its promotion."""
        if layout := self._covered_layout():
            padding = torch.zeros(1, dtype=torch.int64, device=self._generations.device)
            for pool in layout.pools:
                block_checksums(pool.stacks, padding)

    def take_over(self, timeout: float, verdict: KvVerdict) -> Promotion:
        phases: dict[str, float] = {}
        captured = self._pools.captured
        layout = self._layout
        with _timed(phases, "back_kv"):
            captured.map(self._pages, timeout)
            if layout is None:
                captured.initialise()
                return Promotion(phases, why_none_kept=self._why_none_kept)
            self._borrow_tables(layout)
            tables = self._rows.table, self._namespaces.table
            is_ours = all(peers.gather(all(t.is_about(self._subject) for t in tables)))
            if verdict is KvVerdict.EMPTY or not is_ours:
                self._start_anew(zero_pools=captured.initialise)
                self._record(layout, clock=0)
                is_explained = verdict is KvVerdict.EMPTY
                return Promotion(phases, why_none_kept=None if is_explained else OTHER_PAGES)
            captured.initialise(kept=layout.addresses)
        self._adopt(layout, verdict, phases)
        return Promotion(phases, self._scheduler.tree_cache.full_evictable_size())

    def _adopt(self, layout: Layout, verdict: KvVerdict, phases: dict[str, float]) -> None:
        tree: UnifiedRadixCache = self._scheduler.tree_cache
        with _timed(phases, "adopt_kv"):
            adoption = Adoption(layout, self._generations, self._rows)
        if verdict is KvVerdict.VERIFY:
            with _timed(phases, "verify_kv"):
                adoption.drop_changed_pages()
        with _timed(phases, "adopt_kv"):
            adoption.choose(self._namespaces)
            adoption.free_the_rest()
        if verdict is KvVerdict.VERIFY:
            with _timed(phases, "verify_kv"):
                adoption.zero_the_rest()
                self._pools.captured.backend.synchronize()  # a successor may not verify
        with _timed(phases, "adopt_kv"):
            self._record(layout, adoption.clock)
            tree.disable = False  # `recording` lets nothing more into one that was off
            adoption.fill(tree)

    def _covered_layout(self) -> Layout | None:
        """The ranks must agree, though the stages of a pipeline have different layers."""
        if self._layout:
            self._why_none_kept = coverage.obstacle(self._scheduler, self._layout)
        if reasons := list(filter(None, peers.gather(self._why_none_kept))):
            self._layout = None
            self._why_none_kept = reasons[0]
        return self._layout

    def _borrow_tables(self, layout: Layout) -> None:
        place = self._lifeline.place
        tokens_in_key = layout.page_size + self._scheduler.tree_cache.tree_core.is_eagle
        self._rows = rows.Rows(
            borrow_table(f"rows of {place}", layout.row_count, rows.columns(tokens_in_key))
        )
        self._namespaces = namespaces.Namespaces(
            borrow_table(f"namespaces of {place}", namespaces.ROWS, namespaces.COLUMNS)
        )
        self._subject = {
            "pages": peers.gather(self._pages.id),
            "sglang": self._version,
            "layout": layout.describe(),
        }

    def _start_anew(self, zero_pools: Callable[[], None]) -> None:
        def reset_the_rest() -> None:
            self._namespaces.table.start_anew(self._subject, zero_pools)

        self._rows.table.start_anew(self._subject, reset_the_rest)

    def _record(self, layout: Layout, clock: int) -> None:
        scheduler: Scheduler = self._scheduler
        sealer = Sealer(scheduler, layout, self._generations, self._rows)
        is_private = scheduler.tree_cache.disable
        kind = StateRecorder if layout.states else Recorder
        recording.start(kind(scheduler, layout, sealer, self._namespaces, clock, is_private))


@contextmanager
def _timed(phases: dict[str, float], name: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    phases[name] = phases.get(name, 0) + time.perf_counter() - began
