"""Tells a policy of events, and gives its answers in a form that a test can compare."""

from llm_recover.policy import Policy, SnapshotRules, actions, events
from llm_recover.policy.actions import Promote, Route
from llm_recover.policy.device_faults import Fault
from llm_recover.policy.events import CaptureOutcome, Timer

GPU = "GPU-0"
SNAPSHOTS = SnapshotRules(is_enabled=True)


class Told:
    """A policy whose answers leave out notices, and give the commonest actions in short words."""

    def __init__(self, shadows, snapshots=None, keep_kv=False):
        self.policy = Policy(shadows, snapshots or SnapshotRules(), keep_kv)
        self.timers = {}
        self.last_start = None
        self(events.Begun())
        self(events.DeviceUsed(GPU))

    def __call__(self, *told):
        said = []
        for event in told:
            for action in self.policy.handle(event):
                match action:
                    case actions.SetTimer(timer, seconds):
                        self.timers[timer] = seconds
                    case actions.Start(engine, source):
                        self.last_start = action
                        said.append(f"start {engine} from {source}")
                    case actions.Kill(engine):
                        said.append(f"kill {engine}")
                    case Route(engine, rung, failure):
                        self.last_failure = failure
                        said.append(Route(engine, rung))
                    case Promote(engine):
                        self.last_promotion = action
                        said.append(f"promote {engine}")
                    case actions.Hold():
                        said.append("hold")
                    case actions.GiveUp(reason):
                        said.append(reason)
                    case _ if not isinstance(action, actions.Notice | actions.AdoptWeights):
                        said.append(action)
        return said

    def retry(self):
        return self(events.TimerExpired(Timer.RETRY))


def failed(engine, **facts):
    return events.Failed(engine, "it died", **facts)


def fault(verdict, device=GPU):
    return events.DeviceFaulted(Fault(device, verdict, "a fault"))


def verification(engine, mismatch=None):
    return events.VerificationBegan(engine), events.Verified(engine, mismatch)


def wrong_canary(engine, has_checksums=True):
    return events.CanaryFailed(engine, "it is wrong", True, has_checksums)


def serving(shadows, with_snapshot=False, keep_kv=False):
    tell = Told(shadows, SNAPSHOTS if with_snapshot else None, keep_kv)
    tell(*(events.Ready(f"e{number + 1}") for number in range(shadows + 1)))
    if with_snapshot:
        tell(events.Ready("e2"), events.CaptureEnded("e2", CaptureOutcome.SAVED))
    assert tell.policy.waiting_for is None
    return tell
