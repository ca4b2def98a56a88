"""Whether an engine failed by itself, as it does when a request harms it."""

import signal
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto

from llm_recover.policy.device_faults import APPLICATION_XIDS, Fault
from llm_recover.policy.events import Failed

# No fault of a process's own raises these.
_SENT_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Origin(Enum):
    OWN = auto()
    OUTSIDE = auto()  # a signal or a handover
    HARDWARE = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Failure:
    origin: Origin
    signature: str = ""  # equal for two failures that may have one cause
    message: str = field(default="", repr=False)  # it may quote a request


def explain(failed: Failed, faults: Collection[Fault]) -> Failure:
    """`faults` are what the engine's GPUs have reported since it began to serve."""
    if any(fault.is_of_hardware for fault in faults):
        return Failure(Origin.HARDWARE)
    symptoms = failed.symptoms
    if failed.cause == "planned" or symptoms.was_stopped:
        return Failure(Origin.OUTSIDE)
    if symptoms.is_out_of_memory:
        return Failure(Origin.OWN, "out of memory")
    status = symptoms.exit_status
    has_kernel_fault = any(fault.xid in APPLICATION_XIDS for fault in faults)
    # Before any exception, which may be another process's complaint about that death.
    if status and -status in _SENT_FROM_OUTSIDE and not has_kernel_fault:
        return Failure(Origin.OUTSIDE)
    if symptoms.exception:
        return Failure(Origin.OWN, symptoms.exception, symptoms.message)
    if failed.cause == "hang":
        return Failure(Origin.OWN, "a hang")
    if status is not None:
        return Failure(Origin.OWN, f"exit status {status}")
    return Failure(Origin.OWN if has_kernel_fault else Origin.UNKNOWN)
