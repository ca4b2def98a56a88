"""Gathers the evidence on the weights: the GPUs' faults, and checksums."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from llm_recover.contract import operations
from llm_recover.memory.host import HOST
from llm_recover.policy import events
from llm_recover.policy.device_faults import Fault
from llm_recover.supervisor.devices.watch import DeviceWatch
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.engines.link import CommandError
from llm_recover.supervisor.state.baseline import Baseline
from llm_recover.system.waiting import running_timeout

logger = logging.getLogger(__name__)

_CHECKSUM_TIMEOUT_SECONDS = 120
# One fault raises several XIDs, on several GPUs. One verification after the last serves for all.
_QUIET_SECONDS = 0.1
_MOST_WAITS_FOR_QUIET = 10


async def checksums_of(engine: EngineHandle) -> list[str]:
    """This host's, by rank. They are computed on a side stream, so the engine serves meanwhile."""
    return await engine.links.ask_ranks(lambda _, place: operations.Checksum(place))


class Integrity:
    def __init__(
        self,
        baseline: Baseline,
        report: Callable[[events.Event], None],
        checksums: Callable[[EngineHandle], Awaitable[list[str]]] = checksums_of,
    ) -> None:
        self._checksums = checksums
        self.watch = DeviceWatch(self._on_fault)
        self._baseline = baseline
        self._report = report
        self._used: set[str] = set()
        self._quiet_at = 0.0

    @property
    def unwatched(self) -> list[str]:
        """Those of our GPUs whose errors we would not hear of."""
        return [device for device in sorted(self._used - {HOST}) if not self.watch.watches(device)]

    def use(self, device: str) -> None:
        is_new = device not in self._used
        self._used.add(device)
        if is_new and device in self.unwatched:
            logger.error("%s is not watched for errors", device)
        self._report(events.DeviceUsed(device))

    def hear_of(self, fault: Fault) -> None:
        """On another host."""
        self._quiet_at = asyncio.get_running_loop().time() + _QUIET_SECONDS
        self._report(events.DeviceFaulted(fault))

    async def record(self, engine: EngineHandle, is_trusted: Callable[[], bool]) -> None:
        try:
            async with running_timeout(_CHECKSUM_TIMEOUT_SECONDS):
                checksums = await self._checksums(engine)
        except (CommandError, TimeoutError) as error:
            logger.warning("no checksums of the weights were recorded: %s", error)
            return
        if is_trusted():
            self._baseline.checksums = checksums

    async def verify(self, engine: EngineHandle) -> None:
        """An engine that cannot tell has failed."""
        await self._until_quiet()
        self._report(events.VerificationBegan(engine.id))
        recorded = self._baseline.checksums
        found = await engine.require(
            self._checksums(engine), "verify the weights", _CHECKSUM_TIMEOUT_SECONDS
        )
        if engine.is_dead:
            return
        if not recorded:
            mismatch = "they cannot be verified"
        elif found != recorded:
            mismatch = "they do not match their checksums"
        else:
            mismatch = None
            logger.info("%s has verified the weights", engine.id)
        self._report(events.Verified(engine.id, mismatch))

    async def _until_quiet(self) -> None:
        for _ in range(_MOST_WAITS_FOR_QUIET):
            await asyncio.sleep(max(self._quiet_at - asyncio.get_running_loop().time(), 0))

    def _on_fault(self, fault: Fault) -> None:
        if fault.device in self._used:
            self._quiet_at = asyncio.get_running_loop().time() + _QUIET_SECONDS
        self._report(events.DeviceFaulted(fault))
