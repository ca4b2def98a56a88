"""The control groups that this process is in."""

from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
UNIFIED = ""  # the controller name that stands for version 2


def enclosing(controller: str, root: Path = ROOT, membership: Path = MEMBERSHIP) -> list[Path]:
    """The directories of our group and of its parents. In a container, not all of them exist."""
    for line in membership.read_text().splitlines():
        _, listed, name = line.split(":", 2)
        if listed == controller:
            own = Path(name.lstrip("/"))
            return [root / controller / part for part in (own, *own.parents)]
    return []
