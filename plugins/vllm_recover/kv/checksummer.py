"""Gives sealed blocks their checksums, a batch at a time, without waiting for a device.

A batch is queued before a step, and stored once that step has reported. So no checksum is stored of
what a failing step has scribbled.
"""

from dataclasses import dataclass

from vllm.v1.core.sched.output import SchedulerOutput

from vllm_recover.kv.pools import Checksums, Pools
from vllm_recover.kv.rows import BlockRows

# A batch goes when it has this many blocks, as in a prefill, or has waited for this many steps.
_BATCH_BLOCKS = 256
_BATCH_STEPS = 16


@dataclass(frozen=True)
class _Batch:
    blocks: list[int]
    checksums: Checksums
    step: SchedulerOutput


class Checksummer:
    def __init__(self, rows: BlockRows, pools: Pools) -> None:
        self.waiting: list[int] = rows.sealed_without_checksum().tolist()
        self._rows = rows
        self._pools = pools
        self._steps_waited = 0
        self._batch: _Batch | None = None

    def before(self, step: SchedulerOutput) -> None:
        """The step is about to be sent to the workers."""
        if not self.waiting or self._batch:
            return
        self._steps_waited += 1
        if self._steps_waited >= _BATCH_STEPS or len(self.waiting) >= _BATCH_BLOCKS:
            self._batch = _Batch(*self._start(), step)

    def after(self, step: SchedulerOutput) -> None:
        """Call it before sealing more: a row that is sealed now was complete before the batch."""
        if self._batch and self._batch.step is step:
            self._rows.checksums[self._batch.blocks] = self._batch.checksums()
            self._batch = None

    def catch_up(self) -> None:
        if self.waiting:
            blocks, checksums = self._start()
            self._rows.checksums[blocks] = checksums()

    def _start(self) -> tuple[list[int], Checksums]:
        blocks = self.waiting
        self.waiting = []
        self._steps_waited = 0
        return blocks, self._pools.start_checksums(blocks)
