"""How a replica's state is shown to its operator."""

from collections.abc import Iterable
from typing import Literal

from llm_recover.contract.status import EngineStatus
from llm_recover.policy.rules import Phase, Policy
from llm_recover.supervisor.engines.handle import EngineHandle

_SHOWN_AS: dict[Phase, Literal["starting", "serving", "parked"]] = {
    Phase.STARTING: "starting",
    Phase.CAPTURING: "starting",  # it cannot take over at once
    Phase.PARKED: "parked",
    Phase.PROMOTING: "parked",
    Phase.PROMOTED: "parked",
    Phase.SERVING: "serving",
}


def of_replica(policy: Policy) -> Literal["starting", "serving", "recovering"]:
    if policy.in_phase(Phase.SERVING):
        return "serving"
    return "recovering" if policy.has_served else "starting"


def of_engines(engines: Iterable[EngineHandle], policy: Policy) -> list[EngineStatus]:
    return [
        EngineStatus(e.id, _SHOWN_AS[phase], e.started_from, e.pids, e.start_seconds)
        for e in engines
        if (phase := policy.phases[e.id]) in _SHOWN_AS
    ]


def why_loader(policy: Policy, engines_reason: str | None) -> str | None:
    return "two rebuilt shadows in a row failed" if policy.attaching.run_loader else engines_reason
