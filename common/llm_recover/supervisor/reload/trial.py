"""A new command, from the start of its first engine until it is committed or abandoned."""

import asyncio
from dataclasses import dataclass, field

from llm_recover.contract import control
from llm_recover.policy.changes import Changes
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.launcher import Launcher
from llm_recover.supervisor.reload.comparison import changes_between
from llm_recover.supervisor.state.baseline import Baseline


@dataclass
class Trial:
    launcher: Launcher
    name: str | None = None  # of the candidate
    candidate: EngineHandle | None = None
    # These two hold once the candidate is ready.
    baseline: Baseline = field(default_factory=Baseline)
    changes: Changes = field(default_factory=Changes)
    failure: str | None = None
    is_ready: asyncio.Event = field(default_factory=asyncio.Event)
    has_ended: asyncio.Event = field(default_factory=asyncio.Event)

    def judge(self, ready: control.Ready, old: Launcher, olds: Baseline) -> str | None:
        """Why the candidate must not serve, if so. Otherwise it has settled the new baseline."""
        new = Baseline(ready.plans, ready.canary, loaded=ready.loaded)
        if [plan.key.device for plan in new.weights] != [plan.key.device for plan in olds.weights]:
            return "it has other ranks or devices than the replica, which takes a restart"
        changes = changes_between(old, olds, self.launcher, new)
        mismatch = olds.canary_mismatch(ready)
        if mismatch and changes.is_same_model:
            return mismatch
        if not_finite := new.canary_mismatch(ready):
            return not_finite
        if not mismatch:  # it has scored only once, and so knows nothing of its spread
            new.canary = olds.canary
        self.baseline = new
        self.changes = changes
        self.is_ready.set()
        return None

    def end(self, failure: str | None) -> None:
        self.failure = failure
        self.has_ended.set()
