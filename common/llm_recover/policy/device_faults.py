"""What each report from a GPU means for the weights in its memory. No I/O."""

from enum import IntEnum
from typing import NamedTuple


class Verdict(IntEnum):
    """Ordered by severity, so that the worst of several is their `max`."""

    PRESERVED = 0  # at most a process was harmed
    DEGRADED = 1  # it had a memory error, works on, and should be reset at leisure
    DOUBTED = 2  # verify the weights before using them again
    INVALID = 3  # discard all that is on the device
    NEEDS_RESET = 4  # and stop using the device


class Fault(NamedTuple):
    device: str  # UUID
    verdict: Verdict
    reason: str
    xid: int | None = None
    is_of_hardware: bool = False  # neither a process nor its death can have caused it


RECOVERY_ACTION_XID = 154
APPLICATION_XIDS = (13, 31, 43)
PEER_DEATH_XID = 94

# The rows that need a reset are those for which NVIDIA's XID catalog prescribes one, or a reboot.
XIDS = {
    13: (Verdict.PRESERVED, "graphics engine exception"),
    31: (Verdict.PRESERVED, "memory page fault"),
    43: (Verdict.PRESERVED, "application fault"),
    45: (Verdict.PRESERVED, "channel teardown, as after a kill"),
    63: (Verdict.PRESERVED, "memory row remapped"),
    92: (Verdict.PRESERVED, "frequent single-bit errors"),
    # Also what a rank gets whose peer over NVLink has died. A real one shows as XID 48 too.
    PEER_DEATH_XID: (Verdict.DOUBTED, "contained memory error"),
    32: (Verdict.INVALID, "corrupt command stream"),
    48: (Verdict.INVALID, "double-bit memory error"),
    74: (Verdict.INVALID, "NVLink error"),
    64: (Verdict.NEEDS_RESET, "memory row remapping failed"),
    79: (Verdict.NEEDS_RESET, "the GPU has fallen off the bus"),
    95: (Verdict.NEEDS_RESET, "uncontained memory error"),
    109: (Verdict.NEEDS_RESET, "context switch timeout"),
    119: (Verdict.NEEDS_RESET, "firmware timeout"),
    120: (Verdict.NEEDS_RESET, "firmware error"),
    140: (Verdict.NEEDS_RESET, "unrecovered ECC error"),
    # This verdict holds only if the action cannot be read. Otherwise the action decides.
    RECOVERY_ACTION_XID: (Verdict.DOUBTED, "the recovery action changed"),
}
_OTHER_XID = (Verdict.DOUBTED, "of unknown effect on memory")

# Under this one, work that the error did not touch may go on, and other work may start again.
_DRAIN_AND_RESET = 4
_RECOVERY_ACTIONS = {
    1: "a GPU reset",
    2: "a reboot of the node",
    3: "draining peer-to-peer traffic",
    _DRAIN_AND_RESET: "draining and a GPU reset",
}


def from_xid(device: str, xid: int, recovery_action: int | None = None) -> Fault:
    verdict, meaning = XIDS.get(xid, _OTHER_XID)
    if xid == RECOVERY_ACTION_XID and recovery_action is not None:
        action = from_recovery_action(device, recovery_action)
        verdict = action.verdict
        meaning = action.reason
    is_of_hardware = verdict is not Verdict.PRESERVED and xid != PEER_DEATH_XID
    return Fault(device, verdict, f"XID {xid}: {meaning}", xid, is_of_hardware)


def from_recovery_action(device: str, action: int) -> Fault:
    if action == 0:
        return Fault(device, Verdict.PRESERVED, "the driver asks for no recovery action")
    wanted = _RECOVERY_ACTIONS.get(action, f"recovery action {action}")
    verdict = Verdict.DEGRADED if action == _DRAIN_AND_RESET else Verdict.NEEDS_RESET
    return Fault(device, verdict, f"the driver asks for {wanted}", is_of_hardware=True)


def from_ecc_errors(device: str, new_errors: int) -> Fault:
    reason = f"new uncorrectable ECC errors: {new_errors}"
    return Fault(device, Verdict.INVALID, reason, is_of_hardware=True)


def from_lost_gpu(device: str, detail: str) -> Fault:
    reason = f"the GPU cannot be reached: {detail}"
    return Fault(device, Verdict.NEEDS_RESET, reason, is_of_hardware=True)


def from_nvml_failure(device: str, detail: str) -> Fault:
    return Fault(device, Verdict.DOUBTED, f"NVML failed, so errors may go unseen: {detail}")
