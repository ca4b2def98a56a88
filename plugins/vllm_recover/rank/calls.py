"""What the engine core and the API server ask of every worker.

It is apart from `worker`, so that they can name a method without importing a worker's code.
"""

from abc import ABC, abstractmethod


class WorkerCalls(ABC):
    @abstractmethod
    def recover_map_kv(self, timeout: float) -> object:
        """Map the whole KV pool as it is, and describe it. Wait up to `timeout` for the memory."""

    @abstractmethod
    def recover_zero_kv(self) -> None: ...

    @abstractmethod
    def recover_zero_all_but(self, kept: list[int]) -> None:
        """`kept` are blocks, in ascending order."""

    @abstractmethod
    def recover_checksums(self, blocks: list[int]) -> object:
        """The executor makes a list of it, with one number for each block."""

    @abstractmethod
    def recover_connect(self, engine_id: str, typed_names: dict[str, str]) -> None:
        """Make the KV connector, over the pool that is mapped."""

    @abstractmethod
    def recover_park(self) -> None:
        """Drop all KV pages."""

    @abstractmethod
    def recover_release(self) -> None:
        """Give up what a snapshot cannot hold."""

    @abstractmethod
    def recover_warm_up(self) -> None:
        """Undo `recover_release`, and give the warm-up blocks their pages."""

    @abstractmethod
    def recover_warm_up_blocks(self) -> int:
        """How many warm-up blocks there are."""

    @abstractmethod
    def recover_plan(self) -> object:
        """This rank's `RankPlan`, as plain data. Asked for when the engine is otherwise ready."""
