"""The kernel, and the limits that a replica started from here would inherit."""

import os
import platform
import resource
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from llm_recover.doctor.findings import Finding, advise, ok, problem, warning
from llm_recover.options import Options
from llm_recover.system import cgroups
from llm_recover.system.host_memory import available_bytes
from llm_recover.system.units import GIB, format_bytes

# Each held request needs a connection from its client, and one to the engine.
_DESCRIPTORS = 2 * Options.hold_limit + 4096
_TASKS = 4096  # each thread is a task, and three engines overlap in a failover
_SHARED_MEMORY = GIB
_HOST_MEMORY = 8 * GIB  # two engines with no weights


def check_kernel() -> Finding:
    try:
        os.close(os.pidfd_open(os.getpid()))
    except OSError as error:
        remedy = "use Linux 5.3 or later, with a seccomp profile that allows the call"
        return problem("kernel", f"pidfd_open fails: {error.strerror}", remedy)
    return ok("kernel", f"Linux {platform.release()} on {platform.machine()}")


def check_limits() -> Iterator[Finding]:
    _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
    yield advise(
        "open files",
        f"up to {files}",
        files >= _DESCRIPTORS,
        f"raise the hard limit to {_DESCRIPTORS}, or lower --recover-hold-limit",
    )
    core_limit, _ = resource.getrlimit(resource.RLIMIT_CORE)
    if core_limit in (0, 1):  # 1 also stops the dumps that the kernel would pipe to a program
        yield ok("core dumps", "off")
    else:
        detail = "on, so that a failover waits for the dump"
        yield warning("core dumps", detail, "set `ulimit -c 0`")
    shared = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 0
    yield advise(
        "/dev/shm",
        f"{format_bytes(shared)} free",
        shared >= _SHARED_MEMORY,
        "give it what one engine needs for each engine, and one more (docker: --shm-size)",
    )
    memory = available_bytes()
    yield advise(
        "host memory",
        f"{format_bytes(memory)} available",
        memory >= _HOST_MEMORY,
        "each shadow takes as much host memory as the primary; raise the limit",
    )


def check_cgroups(
    root: Path = cgroups.ROOT, membership: Path = cgroups.MEMBERSHIP
) -> Iterator[Finding]:
    def settings(name: str, *controllers: str) -> Iterator[tuple[Path, int]]:
        for controller in controllers:
            for group in cgroups.enclosing(controller, root, membership):
                with suppress(OSError, ValueError):  # not visible from here, or without a limit
                    yield group, int((group / name).read_text())

    grouped = [group for group, is_on in settings("memory.oom.group", cgroups.UNIFIED) if is_on]
    if grouped:
        yield warning(
            "out of memory",
            f"memory.oom.group is set on {grouped[0]}, so one kill takes every engine and GMS",
            "set the kubelet's singleProcessOOMKill or systemd's OOMPolicy=continue, "
            "or leave ample room under the memory limit",
        )
    else:
        yield ok("out of memory", "the kernel kills one process at a time")
    limits = [limit for _, limit in settings("pids.max", cgroups.UNIFIED, "pids")]
    if limits:
        tasks = min(limits)
        remedy = f"raise pids.max (systemd: TasksMax) to {_TASKS} or more"
        yield advise("threads", f"up to {tasks}", tasks >= _TASKS, remedy)
