"""What a rank does about its device before it loads anything there."""

from llm_recover.contract import control
from llm_recover.engine.lifeline import Lifeline
from llm_recover.errors import UsageError
from llm_recover.memory.host import HOST


def claim_device(lifeline: Lifeline, device: str) -> None:
    """Only a rank knows which of the visible GPUs the engine uses.

    The supervisor ends the replica if that one needs a reset.
    """
    lifeline.send(control.UsesDevice(device))
    refuse_exclusive_mode(lifeline.assignment, device)


def refuse_exclusive_mode(assignment: control.Assignment, device: str) -> None:
    """It makes no CUDA context, so an engine can call it before its own attempt would fail."""
    if device == HOST or not assignment.shadows:
        return
    # Imported late: a machine without a GPU need not have the CUDA bindings.
    from llm_recover.memory.cuda import CudaBackend

    if CudaBackend(device).admits_one_process:
        raise UsageError(
            f"{device} is in exclusive compute mode, so no shadow could start beside the primary; "
            "run `nvidia-smi --compute-mode=DEFAULT`, or set --recover-shadows 0 and no "
            "--recover-snapshot-dir"
        )
