"""How much more host memory this process can take before the kernel kills one of ours."""

from contextlib import suppress
from pathlib import Path

import psutil

# For each version of cgroups: its directory, the limit, the usage, and the cache that can go.
_VERSIONS = {
    "": ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def available_bytes(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    room: list[int] = [psutil.virtual_memory().available]
    for line in membership.read_text().splitlines():
        _, controller, name = line.split(":", 2)
        if controller not in _VERSIONS:
            continue
        mount, limit, usage, caches = _VERSIONS[controller]
        own = Path(name.lstrip("/"))
        for group in (cgroups / mount / part for part in (own, *own.parents)):
            with suppress(OSError, ValueError):  # not visible from here, or without a limit
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                used = int((group / usage).read_text()) - sum(int(stat[c]) for c in caches)
                room.append(int((group / limit).read_text()) - used)
    return min(room)
