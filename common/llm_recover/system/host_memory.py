"""How much more host memory this process can take before the kernel kills one of ours."""

from contextlib import suppress
from pathlib import Path

import psutil

from llm_recover.system import cgroups

# For each version of cgroups: the limit, the usage, and the cache that can go.
_VERSIONS = {
    cgroups.UNIFIED: ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def available_bytes(root: Path = cgroups.ROOT, membership: Path = cgroups.MEMBERSHIP) -> int:
    room: list[int] = [psutil.virtual_memory().available]
    for controller, (limit, usage, caches) in _VERSIONS.items():
        for group in cgroups.enclosing(controller, root, membership):
            with suppress(OSError, ValueError):  # not visible from here, or without a limit
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                used = int((group / usage).read_text()) - sum(int(stat[c]) for c in caches)
                room.append(int((group / limit).read_text()) - used)
    return min(room)
