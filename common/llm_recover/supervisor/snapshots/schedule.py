"""Asks the policy for a capture whenever the replica lacks a snapshot, but not too often."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from llm_recover.errors import RecoverError
from llm_recover.policy.actions import Action
from llm_recover.policy.rules import Policy
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.snapshots.capture import CorruptWeightsError, InterruptedCaptureError
from llm_recover.supervisor.snapshots.keeper import SnapshotKeeper
from llm_recover.supervisor.state.alerts import Alerts
from llm_recover.supervisor.state.baseline import Baseline
from llm_recover.supervisor.tasks import Tasks

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CaptureSchedule:
    snapshots: SnapshotKeeper
    baseline: Baseline
    policy: Policy
    act: Callable[[list[Action]], None]
    tasks: Tasks
    alerts: Alerts

    def weights_loaded(self) -> None:
        if not self.snapshots.supports(self.baseline):
            logger.warning(
                "no snapshot is taken of an engine on several GPUs, "
                "unless you set the experimental --recover-snapshot-multi-gpu"
            )
            return
        self.snapshots.reject("the weights were loaded anew")
        self._want_one()

    @property
    def is_due(self) -> bool:
        """A parked shadow is to be captured, so it must hold nothing that a client has set."""
        return self.snapshots.supports(self.baseline) and not self.snapshots.has_one

    def clone_failed(self, reason: str) -> None:
        self.snapshots.clone_failed(reason)
        if self.policy.has_snapshot and not self.snapshots.has_one:
            self.policy.has_snapshot = False
            self.tasks.later("capture", self.snapshots.next_delay(), self._want_one)

    async def capture(self, engine: EngineHandle) -> None:
        delay = 0.0
        try:
            if engine.has_taken_settings:
                return engine.fail("planned", "a snapshot needs a shadow without clients' settings")
            await self.snapshots.capture(engine, self.baseline)
            self.alerts.clear("snapshot")
        except InterruptedCaptureError:
            logger.info("the capture of %s gave way to a recovery", engine.id)
        except (RecoverError, OSError) as error:
            delay, headline = self.snapshots.next_delay(), str(error).partition("\n")[0]
            self.alerts.set("snapshot", f"no snapshot could be taken: {headline}", delay)
            if isinstance(error, CorruptWeightsError):
                self.act(self.policy.doubt())
        finally:  # also when cancelled, because the engine was killed
            if engine.is_dead:
                delay = delay or self.snapshots.next_delay()
            elif engine.is_ready:  # in case it never was suspended
                self.act(self.policy.ready(engine.id))
            self.act(self.policy.captured(self.snapshots.has_one))
            self.tasks.later("capture", delay, self._want_one)

    def _want_one(self) -> None:
        self.policy.has_snapshot = self.snapshots.has_one
        if not self.snapshots.has_one:
            self.act(self.policy.want_snapshot())
