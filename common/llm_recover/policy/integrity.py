"""What a device's fault or a verification means for the weights and the KV cache."""

from llm_recover.policy.actions import Action, GiveUp, RaiseAlert, Warn
from llm_recover.policy.device_faults import PEER_DEATH_XID, Fault, Verdict
from llm_recover.policy.events import Verified
from llm_recover.policy.roster import Phase
from llm_recover.policy.state import State

_DEGRADED_ADVICE = "it serves on; move the replica and reset the GPU when that suits you"
_NEEDS_RESET = "a GPU needs a reset, so this replica has released it and must move"


def device_used(state: State, device: str) -> list[Action]:
    return [action for fault in state.devices.use(device) for action in _judge(state, fault)]


def device_faulted(state: State, fault: Fault) -> list[Action]:
    if fault.device not in state.devices.names:
        state.devices.keep_for_later(fault)
        return []
    if state.devices.is_harmless(fault):
        return [Warn(f"{fault.device}, while it holds no weights: {fault.reason}")]
    return _judge(state, fault)


def verified(state: State, result: Verified) -> list[Action]:
    if result.engine != state.doubt.verifier:
        return []
    state.doubt.verification_ended()
    if result.mismatch:
        state.devices.mark_corrupt(*state.devices.names)
        return state.invalidate_weights(result.mismatch)
    # The weights are sound, so those that failed the canary are at fault themselves.
    rejected = state.roster.in_phase(Phase.REJECTED)
    return [action for engine in rejected for action in state.kill_failed_shadow(engine)]


def _judge(state: State, fault: Fault) -> list[Action]:
    text = f"{fault.device}: {fault.reason}"
    actions: list[Action] = [Warn(text)]
    state.autopsy.device_faulted(fault)
    match fault.verdict:
        case Verdict.DEGRADED:
            actions.append(RaiseAlert(fault.device, f"{text}; {_DEGRADED_ADVICE}"))
            if _has_served_these_weights(state):  # any that are loaded since are sound
                state.doubt.add_evidence()
                state.kv.doubt(fault.reason)
        case Verdict.DOUBTED:
            state.doubt.add_evidence()
            if fault.xid == PEER_DEATH_XID and len(state.devices.names) > 1:
                state.kv.require_checksums()  # any kill of an engine on several GPUs may raise it
            else:
                state.kv.doubt(fault.reason)
        case Verdict.INVALID | Verdict.NEEDS_RESET:
            state.devices.mark_corrupt(fault.device)
            actions += state.invalidate_weights(fault.reason)
    if fault.verdict is Verdict.NEEDS_RESET:
        state.ending = GiveUp(_NEEDS_RESET, gpu_needs_reset=True)
    return actions


def _has_served_these_weights(state: State) -> bool:
    is_replacing_them = state.outage is not None and state.outage.has_lost_weights
    return state.has_served and not is_replacing_them
