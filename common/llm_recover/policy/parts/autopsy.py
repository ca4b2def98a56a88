"""Gathers what is known of the serving engine's failure, until the next engine serves."""

from collections.abc import Collection

from llm_recover.policy.device_faults import Fault
from llm_recover.policy.events import AlsoFailed, Failed
from llm_recover.policy.poison.origin import Failure, Origin, explain


class Autopsy:
    def __init__(self) -> None:
        self._failed: Failed | None = None
        self._faults: dict[tuple[int | None, bool], Fault] = {}  # one of each kind
        self._had_bad_memory = False
        self._has_lost_host = False

    @property
    def faults(self) -> Collection[Fault]:
        return self._faults.values()

    def engine_failed(self, failed: Failed) -> None:
        self._failed = failed

    def also_failed(self, also: AlsoFailed) -> None:
        if self._failed and self._failed.engine == also.engine:
            self._failed = self._failed.with_more(also.symptoms)

    def host_lost(self) -> None:
        self._has_lost_host = True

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
        failure = explain(self._failed, self.faults) if self._failed else None
        # A request can cost a host its memory, and with that its supervisor.
        is_out_of_memory = self._failed is not None and self._failed.symptoms.is_out_of_memory
        return Failure(Origin.OUTSIDE) if self._has_lost_host and not is_out_of_memory else failure
