"""All that the policy knows of a replica, and the changes that several of its rules make."""

from dataclasses import dataclass, field

from llm_recover.contract.plans import Source
from llm_recover.policy.actions import Action, BlameDevice, GiveUp, Hold, Kill, Start, Warn
from llm_recover.policy.parts.attaching import Attaching
from llm_recover.policy.parts.autopsy import Autopsy
from llm_recover.policy.parts.back_off import MAX_CRASHES, BackOff
from llm_recover.policy.parts.devices import Devices
from llm_recover.policy.parts.doubt import Doubt
from llm_recover.policy.parts.hosts import Attendance
from llm_recover.policy.parts.kv_cache import HOST_LOST, KvCache
from llm_recover.policy.parts.reload import Reload
from llm_recover.policy.parts.snapshot import SnapshotRules, SnapshotState
from llm_recover.policy.roster import Phase, Roster

SPARE_ATTEMPTS = 3
_TOO_MANY_CRASHES = f"{MAX_CRASHES} engines in a row failed before they had answered a request"


@dataclass
class Outage:
    """The time in which no engine serves, which includes the first start."""

    untried: list[Source]
    shadows: list[str] = field(default_factory=list)  # those that there were at its beginning
    has_lost_weights: bool = False
    spare_attempts: int = SPARE_ATTEMPTS

    def forgive_last_rung(self) -> None:
        """Its engine has failed through no fault of its own."""
        if not self.untried and self.spare_attempts:
            self.spare_attempts -= 1
            self.untried = ["cold"]


class State:
    def __init__(
        self, shadows_wanted: int, snapshots: SnapshotRules, keep_kv: bool, start_timeout: float
    ) -> None:
        self.shadows_wanted = shadows_wanted
        self.roster = Roster()
        self.attaching = Attaching()
        self.autopsy = Autopsy()
        self.back_off = BackOff()
        self.devices = Devices()
        self.doubt = Doubt()
        self.hosts = Attendance(start_timeout)
        self.kv = KvCache(keep_kv)
        self.snapshot = SnapshotState(snapshots, self.devices)
        self.outage: Outage | None = Outage(["snapshot", "cold"])
        self.reload: Reload | None = None
        self.has_served = False
        self.must_discard = False  # the weights are invalid, and still in GMS
        self.ending: GiveUp | None = None  # decided, and due when the engines have been killed
        self.has_stopped = False

    def start(self, source: Source) -> Start:
        is_first = source == "cold" and not self.has_served
        if source == "cold":
            self.devices.vacate()
            self.doubt.weights_replaced()
        engine = self.roster.add(source, Phase.LOADING if is_first else Phase.STARTING)
        if is_first:
            self.kv.give_to_first(engine)
        return Start(
            engine,
            source,
            is_first,
            beside_primary=self.outage is None,
            run_loader=self.attaching.run_loader,
            may_be_captured=self.snapshot.is_possible and not is_first,
        )

    def kill(self, engine: str) -> Kill:
        kill = Kill(engine, was=self.roster.phase_of(engine))
        self.roster.move(engine, Phase.DYING)
        self.doubt.engine_killed(engine)
        self.kv.engine_killed(engine)
        return kill

    def kill_failed_shadow(self, engine: str) -> list[Action]:
        kill = self.kill(engine)
        if self.outage:  # the next rung is taken at once
            return [kill]
        return [kill, *self.back_off.shadow_failed(had_parked=kill.was is Phase.PARKED)]

    def kill_all(self) -> list[Action]:
        living = [engine for engine, phase in self.roster.phases.items() if phase != Phase.DYING]
        return [self.kill(engine) for engine in living]

    def begin_outage(self) -> list[Action]:
        """The serving engine has been cut off and killed."""
        shadows = self.roster.in_phase(Phase.PARKED, Phase.CAPTURING, Phase.CHOSEN)
        self.outage = Outage(["snapshot", "gms", "cold"], shadows)
        actions = self.back_off.crashed()
        if self.back_off.has_crashed_too_often:
            self.ending = GiveUp(_TOO_MANY_CRASHES)
            actions += self.kill_all()
        return actions

    def replace_kv_holder(self, reason: str) -> list[Action]:
        """It has adopted blocks that have come into doubt since."""
        holder = self.kv.holder
        assert holder is not None
        self.autopsy.memory_blamed()
        warning = Warn(f"{holder} is replaced, since its KV cache is in doubt: {reason}")
        if self.outage:
            return [warning, self.kill(holder)]
        return [warning, Hold("device", reason), self.kill(holder), *self.begin_outage()]

    def lose_host(self, reason: str) -> list[Action]:
        """It takes every engine with it, and explains whatever has failed since it fell silent."""
        actions: list[Action] = [Warn(reason)]
        if self.outage is None:
            actions.append(Hold("exit", reason))
        has_lost_weights = self.outage is not None and self.outage.has_lost_weights
        has_weights = self.has_served and not has_lost_weights
        self.outage = Outage(["gms", "cold"] if has_weights else ["cold"], [], has_lost_weights)
        if self.has_served:
            self.autopsy.host_lost()
        self.back_off.end()
        self.back_off.forget_crashes()
        return [*actions, *self.kill_all(), self.kv.drop(HOST_LOST)]

    def invalidate_weights(self, reason: str) -> list[Action]:
        """They take every engine with them."""
        self.back_off.last_failure = reason
        self.autopsy.memory_blamed()
        actions: list[Action] = []
        for primary in self.roster.in_phase(Phase.SERVING):
            actions += [Hold("device", reason), self.kill(primary), *self.begin_outage()]
        actions += [BlameDevice(reason), *self.kill_all()]
        self.must_discard = True
        self.attaching = Attaching()  # bad weights may have failed the canary, and not the rebuild
        assert self.outage is not None
        # The rungs begin anew only once, or a device that keeps failing would never end this.
        if not self.outage.has_lost_weights:
            self.outage = Outage(["snapshot", "cold"], has_lost_weights=True)
        return actions
