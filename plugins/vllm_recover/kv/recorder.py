"""Keeps the table true after every instruction, while a scheduler works.

Publish late: vLLM marks a block as cached when it schedules the step that will fill it. Nor does
that step's output prove its end, since only one rank reports, and before the drafter has run. So
a block is sealed when the next step has reported too, or when the engine goes idle.

Withdraw early: a block leaves vLLM's map of hashes before it is handed out again, and its row with
it. This code is on the scheduler's path for every block, so it calls no more than it must.
"""

import time
from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np
from vllm.v1.core.kv_cache_utils import BlockHashWithGroupId, KVCacheBlock
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput

from llm_recover.engine.kv.table import FREE, SEALED
from vllm_recover.kv.checksummer import Checksummer
from vllm_recover.kv.pools import Pools
from vllm_recover.kv.rows import IN_USE, NO_CHECKSUM, BlockRows

_Marks = list[tuple[BlockHashWithGroupId, KVCacheBlock]]


class Recorder:
    def __init__(self, scheduler: Scheduler, rows: BlockRows, pools: Pools) -> None:
        self._rows = rows
        self._state = rows.table.state.data
        self._records = rows.records.view(np.uint8).data
        self._pools = pools
        self._checksummer = Checksummer(rows, pools)
        self._block_sizes = scheduler.kv_cache_manager.coordinator.group_block_sizes
        self._unscheduled: _Marks = []
        self._in_flight: deque[_Marks] = deque()  # for each step that has tokens
        self._reported: _Marks = []

        pool = scheduler.kv_cache_manager.block_pool
        hashes = pool.cached_block_hash_to_block
        self._insert = hashes.insert
        self._pop = hashes.pop
        self._clear = hashes.clear
        self._touch = pool.touch
        self._free_blocks = pool.free_blocks
        self._schedule = scheduler.schedule
        self._update_from_output = scheduler.update_from_output
        _replace(hashes, insert=self._mark, pop=self._withdraw, clear=self._withdraw_all)
        _replace(pool, touch=self._note_use, free_blocks=self._note_release)
        _replace(scheduler, schedule=self._begin_step, update_from_output=self._end_step)

    def catch_up(self) -> None:
        """For an engine that has no step in flight."""
        marks = self._reported + self._unscheduled
        if marks:
            self._pools.wait_for_steps()
            self._seal(marks)
            self._reported = []
            self._unscheduled = []
        self._checksummer.catch_up()

    def _mark(self, key: BlockHashWithGroupId, block: KVCacheBlock) -> None:
        self._unscheduled.append((key, block))
        self._insert(key, block)

    def _withdraw(self, key: BlockHashWithGroupId, block_id: int) -> KVCacheBlock | None:
        self._state[block_id] = FREE
        return self._pop(key, block_id)

    def _withdraw_all(self) -> None:
        self._rows.withdraw(self._rows.sealed())
        self._clear()

    def _note_use(self, blocks: Sequence[KVCacheBlock]) -> None:
        if blocks:
            self._rows.used[[block.block_id for block in blocks]] = IN_USE
        self._touch(blocks)

    def _note_release(
        self, ordered_blocks: Iterable[KVCacheBlock], evict_first: bool = False
    ) -> None:
        blocks = list(ordered_blocks)
        self._free_blocks(blocks, evict_first)
        if idle := [block.block_id for block in blocks if not block.ref_cnt]:
            self._rows.used[idle] = time.time_ns()

    def _begin_step(self, throttle_prefills: bool = False) -> SchedulerOutput:
        step = self._schedule(throttle_prefills)
        if step.preempted_req_ids:
            self._forget_unheld_marks()
        if step.total_num_scheduled_tokens:
            self._in_flight.append(self._unscheduled)
            self._unscheduled = []
            self._checksummer.before(step)
        return step

    def _forget_unheld_marks(self) -> None:
        """A request may be scheduled and pre-empted in one step. Nothing then fills its blocks."""
        self._unscheduled = [(key, block) for key, block in self._unscheduled if block.ref_cnt]

    def _forget_all_marks(self) -> None:
        """A connector's load has failed, and any step in flight may have computed from its gaps."""
        for marks in (self._unscheduled, *self._in_flight):
            marks.clear()

    def _end_step(self, step: SchedulerOutput, output: ModelRunnerOutput) -> object:
        if output.kv_connector_output and output.kv_connector_output.invalid_block_ids:
            self._forget_all_marks()
        if step.total_num_scheduled_tokens:
            self._checksummer.after(step)
            self._seal(self._reported)
            self._reported = self._in_flight.popleft()
        return self._update_from_output(step, output)

    def _seal(self, marks: _Marks) -> None:
        write = self._rows.record_format.pack_into
        size = self._rows.record_format.size
        for key, block in marks:
            # Not if it was evicted since. A later mark has another object, even for an equal key.
            if block.block_hash is not key:
                continue
            tokens = block.block_hash_num_tokens
            if tokens is None or tokens % self._block_sizes[key[-2] << 8 | key[-1]]:
                continue  # the rest of it is still being written
            row = block.block_id
            used = IN_USE if block.ref_cnt else time.time_ns()
            write(self._records, row * size, used, NO_CHECKSUM, tokens, key)
            self._state[row] = SEALED
            self._checksummer.waiting.append(row)


def _replace(owner: object, **methods: object) -> None:
    for name, method in methods.items():
        setattr(owner, name, method)
