"""How many processes the kernel has killed for want of memory."""

from contextlib import suppress
from pathlib import Path

from llm_recover.system import cgroups

_WHOLE_MACHINE = Path("/proc/vmstat")
_FILE_BY_CONTROLLER = {cgroups.UNIFIED: "memory.events", "memory": "memory.oom_control"}


def count_kills(root: Path = cgroups.ROOT, membership: Path = cgroups.MEMBERSHIP) -> int | None:
    """In the smallest group around us that counts them. It rises before the victim dies."""
    with suppress(OSError):  # no descriptor is free, so that the right file cannot be read
        files = [
            group / name
            for controller, name in _FILE_BY_CONTROLLER.items()
            for group in cgroups.enclosing(controller, root, membership)
        ]
        for file in filter(Path.exists, [*files, _WHOLE_MACHINE]):
            counters = dict(line.split() for line in file.read_text().splitlines())
            if "oom_kill" in counters:
                return int(counters["oom_kill"])
    return None
