"""Gathers what is known of the serving engine's failure, until the next engine serves."""

from collections.abc import Collection

from llm_recover.policy.device_faults import Fault
from llm_recover.policy.events import Failed
from llm_recover.policy.poison.origin import Failure, Origin, explain


class Autopsy:
    def __init__(self) -> None:
        self._failed: Failed | None = None
        self._faults: dict[tuple[int | None, bool], Fault] = {}  # one of each kind
        self._had_bad_memory = False

    @property
    def faults(self) -> Collection[Fault]:
        return self._faults.values()

    def engine_failed(self, failed: Failed) -> None:
        self._failed = failed

    def device_faulted(self, fault: Fault) -> None:
        self._faults[fault.xid, fault.is_of_hardware] = fault

    def forget_faults(self) -> None:
        """The engine has outlived them."""
        self._faults.clear()

    def memory_blamed(self) -> None:
        self._had_bad_memory = True

    def conclusion(self) -> Failure | None:
        if self._had_bad_memory:
            return Failure(Origin.HARDWARE)
        return explain(self._failed, self.faults) if self._failed else None
