"""How the ranks of an engine must talk to each other, if it is to be captured on several GPUs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from llm_recover.errors import UsageError

# The driver cannot checkpoint multicast memory, a network adapter's, or a connection to outside.
_NCCL = {
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_CUMEM_HOST_ENABLE": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",  # it would take a frozen process for a hung one
}
# NCCL can give up its shared memory, and later have it back at the same addresses.
NCCL_THAT_SUSPENDS = _NCCL | {"NCCL_CUMEM_ENABLE": "1", "NCCL_DISABLE_MEM_MANAGER": "0"}
# NCCL shares memory in the older way, which the driver itself checkpoints within a job.
NCCL_IN_A_JOB = _NCCL | {"NCCL_CUMEM_ENABLE": "0"}


@dataclass(frozen=True)
class Communicators:
    """The default changes nothing."""

    environment: Mapping[str, str] = field(default_factory=dict)
    arguments: Sequence[str] = ()  # added to the command
    needs_job: bool = False  # its ranks go on sharing memory while they are captured
    conflicting_flags: Sequence[str] = ()  # those of the command that rule a capture out

    def require_no_conflict(self, environment: Mapping[str, str]) -> None:
        conflicts = list(self.conflicting_flags)
        for name, needed in self.environment.items():
            given = environment.get(name, "").strip()
            if given and {"true": "1", "false": "0"}.get(given.lower(), given) != needed:
                conflicts.append(f"{name}={given} (it needs {needed})")
        if conflicts:
            raise UsageError(
                f"snapshot-multi-gpu cannot be combined with {', '.join(conflicts)}: "
                "the driver could not checkpoint the memory that the ranks would share"
            )
