"""The driver and the GPUs. Child processes make every call, so that a hang is a finding too."""

import asyncio
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress

import msgspec

from llm_recover.doctor import gpu_checks, self_test
from llm_recover.doctor.findings import Finding, from_error, ok, problem, warning
from llm_recover.errors import DeviceError, UsageError
from llm_recover.memory.host import HOST
from llm_recover.options import CPU_VARIABLE
from llm_recover.snapshot.process import cuda
from llm_recover.system.processes import Child

_TIMEOUT_SECONDS = 60
_LOOK_AT_DRIVER = "look at `nvidia-smi` and the kernel log; if both are clean, report this output"


async def check_cpu() -> AsyncIterator[Finding]:
    yield ok("driver", f"not needed with {CPU_VARIABLE}=1")
    yield await _self_test(HOST, "host memory")


async def check_gpus() -> AsyncIterator[Finding]:
    try:
        gpus = await cuda.describe_gpus()
    except DeviceError as error:
        yield problem("driver", str(error), _LOOK_AT_DRIVER)
        return
    if not gpus.visible:
        remedy = (
            "install the NVIDIA driver, and check CUDA_VISIBLE_DEVICES and the container's GPUs; "
            f"or try with {CPU_VARIABLE}=1"
        )
        yield problem("driver", "no GPU is visible", remedy)
        return
    yield ok("driver", f"{gpus.driver}, with {', '.join(gpus.models)}")
    try:
        cuda.require_checkpoint_support(gpus)
    except UsageError as error:
        yield from_error("CUDA checkpoints", error, ("snapshot",))
    if len(gpus.visible) > 1:
        detail = "an engine on several GPUs is captured only on request, as that restricts NCCL"
        yield warning("CUDA checkpoints", detail, "set --recover-snapshot-multi-gpu")
    findings = await _run_gpu_checks()
    for finding in findings:
        yield finding
    if not any("shadow" in finding.blocks for finding in findings):
        for ordinal, gpu in enumerate(gpus.visible):
            yield await _self_test(gpu, f"GPU {ordinal}")


def _start(cleanup: AsyncExitStack, module: str, *arguments: object) -> Child:
    child = Child([sys.executable, "-P", "-m", module, *map(str, arguments)])
    cleanup.push_async_callback(child.close)
    return child


async def _succeeds(child: Child) -> bool:
    with suppress(TimeoutError):
        return await asyncio.wait_for(child.wait(), _TIMEOUT_SECONDS) == 0
    return False


async def _why_it_failed(child: Child) -> str:
    if child.status is None:
        return f"no answer within {_TIMEOUT_SECONDS} s"
    status = await child.wait()
    return child.lines[-1] if child.lines else f"it ended with status {status}"


async def _run_gpu_checks() -> list[Finding]:
    async with AsyncExitStack() as cleanup:
        child = _start(cleanup, gpu_checks.__name__)
        if not await _succeeds(child):
            return [problem("VMM", await _why_it_failed(child), _LOOK_AT_DRIVER)]
        lines = (line for line in child.lines if line.startswith("{"))  # libraries may warn
        return [msgspec.json.decode(line, type=Finding) for line in lines]


async def _self_test(device: str, name: str) -> Finding:
    """Start a GMS, a writer and a reader in turn. If one fails, `child` is that one."""
    async with AsyncExitStack() as cleanup:
        socket = cleanup.enter_context(tempfile.TemporaryDirectory()) + "/gms.sock"
        child = _start(cleanup, "gms_server", "--supervised", "--socket", socket)
        if await child.prints("ready", _TIMEOUT_SECONDS):
            child = _start(cleanup, self_test.__name__, "write", socket, device)
            if await child.prints(self_test.COMMITTED, _TIMEOUT_SECONDS):
                child = _start(cleanup, self_test.__name__, "read", socket, device, child.pid)
                if await _succeeds(child):
                    return ok("self-test", f"{name}: {child.lines[-1]}")
        detail = f"{name}: {await _why_it_failed(child)}"
        if child.status == self_test.EXIT_NO_ROOM:
            return warning("self-test", detail, "try again when the GPU has 2 GiB free")
        return problem("self-test", detail, _LOOK_AT_DRIVER)
