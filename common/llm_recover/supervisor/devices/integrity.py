"""Whether the weights can still be trusted: the GPUs' faults, and checksums for doubtful cases."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable

from llm_recover.memory.host import HOST
from llm_recover.policy.device_faults import Fault, Verdict
from llm_recover.supervisor.devices.watch import DeviceWatch
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.engines.link import CommandError
from llm_recover.supervisor.state.alerts import Alerts
from llm_recover.supervisor.state.baseline import Baseline

logger = logging.getLogger(__name__)

_CHECKSUM_TIMEOUT_SECONDS = 120
# One fault raises several XIDs, on several GPUs. One verification after the last serves for all.
_QUIET_SECONDS, _SETTLE_ROUNDS = 0.1, 10
# What these say of a GPU holds whether or not there are weights on it yet.
_LASTING = (Verdict.DEGRADED, Verdict.NEEDS_RESET)


class Integrity:
    def __init__(
        self,
        baseline: Baseline,
        alerts: Alerts,
        on_doubt: Callable[[], None],
        on_degraded: Callable[[], None],
        on_invalid: Callable[[str, bool], None],
    ) -> None:
        self._baseline, self._alerts = baseline, alerts
        self._on_doubt, self._on_degraded, self._on_invalid = on_doubt, on_degraded, on_invalid
        self.watch = DeviceWatch(self._on_fault)
        self.devices: tuple[str, ...] = ()  # ours, as far as an engine has named them
        self._unjudged: dict[tuple[str, Verdict], Fault] = {}  # of GPUs that may yet be named
        self._vacant: set[str] = set()  # ours, between the old weights and the new
        self._corrupt_devices: set[str] = set()
        self._last_fault_at = 0.0

    @property
    def unwatched(self) -> list[str]:
        """An alert for each of our GPUs whose errors we would not hear of."""
        return [
            f"{device} is not watched for errors, so the weights are verified after every failure; "
            "`llm-recover doctor` says why"
            for device in self.devices
            if device != HOST and not self.watch.watches(device)
        ]

    def use(self, devices: Iterable[str]) -> None:
        """Weights are about to come onto these, or are there."""
        for device in devices:
            self._vacant.discard(device)
            if device not in self.devices:
                self._adopt(device)

    def vacate(self) -> None:
        """The weights are given up, and late reports of the same error must not cost the next."""
        self._vacant = set(self.devices)

    async def let_faults_settle(self) -> None:
        for _ in range(_SETTLE_ROUNDS):
            await asyncio.sleep(max(self._last_fault_at + _QUIET_SECONDS - time.monotonic(), 0))

    def take_corrupt_devices(self) -> list[str]:
        devices, self._corrupt_devices = self._corrupt_devices, set()
        return sorted(devices)

    async def record(self, engine: EngineHandle) -> None:
        """While the engine serves, on a side stream."""
        try:
            self._baseline.checksums = await asyncio.wait_for(
                engine.ask_ranks("checksum"), _CHECKSUM_TIMEOUT_SECONDS
            )
        except (CommandError, TimeoutError) as error:
            logger.warning("no checksums of the weights were recorded: %s", error)

    async def verify(self, engine: EngineHandle) -> str | None:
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

    def _adopt(self, device: str) -> None:
        self.devices += (device,)
        if device != HOST and not self.watch.watches(device):
            logger.error("%s is not watched for errors", device)
        for verdict in Verdict:
            if fault := self._unjudged.pop((device, verdict), None):
                self._judge(fault)

    def _on_fault(self, fault: Fault) -> None:
        if fault.device not in self.devices:
            self._unjudged.setdefault((fault.device, fault.verdict), fault)
        elif fault.device in self._vacant and fault.verdict not in _LASTING:
            logger.warning("%s, while it holds no weights: %s", fault.device, fault.reason)
        else:
            self._judge(fault)

    def _judge(self, fault: Fault) -> None:
        logger.warning("%s: %s", fault.device, fault.reason)
        self._last_fault_at = time.monotonic()
        if fault.verdict is Verdict.DEGRADED:
            advice = "it serves on; move the replica and reset the GPU when that suits you"
            self._alerts.set(fault.device, f"{fault.device}: {fault.reason}; {advice}")
            self._on_degraded()
        elif fault.verdict is Verdict.DOUBTED:
            self._on_doubt()
        elif fault.verdict is not Verdict.PRESERVED:
            self._corrupt_devices.add(fault.device)
            self._on_invalid(fault.reason, fault.verdict is Verdict.NEEDS_RESET)
