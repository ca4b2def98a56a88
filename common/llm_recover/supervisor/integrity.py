"""Whether the weights can still be trusted: the GPUs' faults, and checksums for doubtful cases."""

import asyncio
import logging
from collections.abc import Callable

from llm_recover.supervisor.baseline import Baseline
from llm_recover.supervisor.device_faults import Fault, Verdict
from llm_recover.supervisor.device_watch import DeviceWatch
from llm_recover.supervisor.engine import Engine
from llm_recover.supervisor.link import CommandError

logger = logging.getLogger(__name__)

_CHECKSUM_TIMEOUT_SECONDS = 120


class Integrity:
    def __init__(
        self,
        baseline: Baseline,
        on_doubt: Callable[[], None],
        on_invalid: Callable[[str, bool], None],
    ) -> None:
        self._baseline, self._on_doubt, self._on_invalid = baseline, on_doubt, on_invalid
        self.watch = DeviceWatch(self._on_fault)
        # The worst of each GPU. Which are ours is known only once an engine has loaded.
        self._unjudged: dict[str, Fault] = {}
        self._corrupt_devices: set[str] = set()

    def judge_faults(self) -> None:
        faults, self._unjudged = self._unjudged, {}
        for fault in faults.values():
            self._on_fault(fault)

    def take_corrupt_devices(self) -> list[str]:
        devices, self._corrupt_devices = self._corrupt_devices, set()
        return sorted(devices)

    async def record(self, engine: Engine) -> None:
        """While the engine serves, on a side stream."""
        try:
            self._baseline.checksums = await asyncio.wait_for(
                engine.ask_ranks("checksum"), _CHECKSUM_TIMEOUT_SECONDS
            )
        except (CommandError, TimeoutError) as error:
            logger.warning("no checksums of the weights were recorded: %s", error)

    async def verify(self, engine: Engine) -> str | None:
        """Why the weights cannot be trusted, if so. An engine that cannot tell has failed."""
        recorded = self._baseline.checksums  # any that come later prove nothing
        found = await engine.require(
            engine.ask_ranks("checksum"), "verify the weights", _CHECKSUM_TIMEOUT_SECONDS
        )
        if found is None:
            return None
        if found == recorded:
            logger.info("%s has verified the weights", engine.id)
            return None
        self._corrupt_devices.update(self._baseline.devices)
        return "they do not match their checksums" if recorded else "they cannot be verified"

    def _on_fault(self, fault: Fault) -> None:
        if not self._baseline.plans:
            known = self._unjudged.get(fault.device, fault)
            self._unjudged[fault.device] = max(known, fault, key=lambda each: each.verdict)
        elif fault.device in self._baseline.devices:
            logger.warning("%s: %s", fault.device, fault.reason)
            if fault.verdict is Verdict.DOUBTED:
                self._on_doubt()
            elif fault.verdict is not Verdict.PRESERVED:
                self._corrupt_devices.add(fault.device)
                self._on_invalid(fault.reason, fault.verdict is Verdict.NEEDS_RESET)
