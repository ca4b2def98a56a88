"""How much more host memory this process can take before the kernel kills one of ours."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from llm_recover.system import cgroups


class _CgroupNames(NamedTuple):
    limit_file: str
    usage_file: str
    cache_fields: tuple[str, ...]  # in memory.stat: usage that the kernel can drop


_NAMES_BY_CONTROLLER = {
    cgroups.UNIFIED: _CgroupNames("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": _CgroupNames(  # version 1 of cgroups
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def available_bytes(root: Path = cgroups.ROOT, membership: Path = cgroups.MEMBERSHIP) -> int:
    room: list[int] = [psutil.virtual_memory().available]
    for controller, names in _NAMES_BY_CONTROLLER.items():
        for group in cgroups.enclosing(controller, root, membership):
            with suppress(OSError, ValueError):  # not visible from here, or without a limit
                room.append(_room_in(group, names))
    return min(room)


def _room_in(group: Path, names: _CgroupNames) -> int:
    stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    cache = sum(int(stat[field]) for field in names.cache_fields)
    usage = int((group / names.usage_file).read_text())
    limit = int((group / names.limit_file).read_text())
    return limit - (usage - cache)
