"""How a replica's state is shown to its operator."""

import os
from typing import Literal

import msgspec

from llm_recover.contract.status import EngineStatus, HostStatus, ShadowCost, SnapshotStatus, Status
from llm_recover.policy import Phase
from llm_recover.supervisor.host import Host
from llm_recover.supervisor.hosts.followers import Member
from llm_recover.supervisor.replica import Replica

_SHOWN_AS: dict[Phase, Literal["starting", "serving", "parked"]] = {
    Phase.LOADING: "starting",
    Phase.STARTING: "starting",
    Phase.TRYING: "starting",
    Phase.CHOSEN: "starting",
    Phase.CAPTURING: "starting",  # it cannot take over at once
    Phase.PARKED: "parked",
    Phase.PROMOTING: "parked",
    Phase.PROMOTED: "parked",
    Phase.SERVING: "serving",
}
_UNWATCHED = (
    "is not watched for errors, so the weights are verified after every failure; "
    "`llm-recover doctor` says why"
)


def status_of(replica: Replica, changed_inputs: tuple[str, ...] = ()) -> Status:
    canary = replica.baseline.canary
    return Status(
        state=_state(replica),
        address=str(replica.launcher.service.endpoint),
        pid=os.getpid(),
        engines=_engines(replica),
        gms=replica.launcher.gms.status(),
        recoveries=list(replica.recoveries.finished),
        alerts=_alerts(replica),
        snapshot=_snapshot(replica),
        devices=tuple(replica.policy.state.devices.names),
        loader_reason=_loader_reason(replica),
        canary_tolerance=canary.tolerance if canary else None,
        changed_inputs=changed_inputs,
        waiting_for=replica.policy.waiting_for,
        hosts=_hosts(replica),
        versions=replica.software.versions(),
        shadow_cost=_shadow_cost(replica),
    )


def alerts_of(host: Host) -> list[str]:
    alerts = host.alerts.raised
    alerts += [f"{device} {_UNWATCHED}" for device in host.integrity.unwatched]
    if gms_alert := host.launcher.gms.alert:
        alerts.append(gms_alert)
    return alerts


def _state(replica: Replica) -> Literal["starting", "serving", "recovering", "stopping"]:
    if replica.is_stopping:
        return "stopping"
    if replica.roster.in_phase(Phase.SERVING):
        return "serving"
    return "recovering" if replica.policy.state.has_served else "starting"


def _engines(replica: Replica) -> list[EngineStatus]:
    return [
        EngineStatus(name, _SHOWN_AS[phase], engine.started_from, engine.pids, engine.start_seconds)
        for name, engine in replica.engines.items()
        if (phase := replica.roster.phase_of(name)) in _SHOWN_AS
    ]


def _alerts(replica: Replica) -> list[str]:
    alerts = alerts_of(replica)
    for name, report in replica.followers.reports.items():
        alerts += [f"on {name}, {alert}" for alert in report.alerts]
    return alerts


def _hosts(replica: Replica) -> tuple[HostStatus, ...]:
    if replica.launcher.service.hosts is None:
        return ()
    leaders = msgspec.structs.replace(replica.describe(), state="leading")
    absent = [HostStatus(name, "absent") for name in replica.policy.state.hosts.absent]
    return leaders, *map(_follower, replica.followers.in_order), *absent


def _follower(member: Member) -> HostStatus:
    status = member.report.status if member.report else HostStatus(member.seat.name, "following")
    if member.is_silent:
        return msgspec.structs.replace(status, state="silent")
    return msgspec.structs.replace(status, state="leaving") if member.is_leaving else status


def _snapshot(replica: Replica) -> SnapshotStatus | None:
    keeper = replica.launcher.snapshots
    return keeper.status() if keeper and replica.policy.state.snapshot.is_possible else None


def _shadow_cost(replica: Replica) -> ShadowCost | None:
    plans = [plan.kv for plan in replica.baseline.plans]
    if not plans:
        return None
    return ShadowCost(
        replica.shadow_host_bytes,
        gpu_bytes=max(plan.shadow_bytes for plan in plans),
        kv_bytes=max(plan.kv_bytes for plan in plans),
        kv_given_up_bytes=max(max(plan.kv_bytes_alone - plan.kv_bytes, 0) for plan in plans),
    )


def _loader_reason(replica: Replica) -> str | None:
    if replica.policy.state.attaching.run_loader:
        return "two rebuilt shadows in a row failed"
    return replica.baseline.loader_reason
