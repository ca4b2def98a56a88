"""The libraries and modules that processes have loaded, and whether they have changed since."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

MISSING = "missing"  # the stamp of a file that is not there

# A line of /proc/PID/maps for a private mapping of a file that still exists.
_MAPPED_FILE = re.compile(r"^\S+ ...p \S+ \S+ \S+ +(/.*)(?<! \(deleted\))$", re.MULTILINE)


def imported() -> list[str]:
    """By this process."""
    # Not getattr: some modules import others on any access.
    modules = [module for module in list(sys.modules.values()) if isinstance(module, type(sys))]
    files = (object.__getattribute__(module, "__dict__").get("__file__") for module in modules)
    return [file for file in files if isinstance(file, str) and file.startswith("/")]


def mapped(pids: Iterable[int]) -> set[str]:
    """The files that the processes map privately."""
    maps = "".join(Path(f"/proc/{pid}/maps").read_text(errors="replace") for pid in pids)
    return set(_MAPPED_FILE.findall(maps))


def stamp(path: str) -> str:
    """Size and modification time, which survive a copy of a container image to another host."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of thousands of modules is slow)
    except OSError:
        return MISSING
    return f"{status.st_size} {status.st_mtime_ns}"


def stamps(paths: Iterable[str]) -> dict[str, str]:
    return {path: stamp(path) for path in sorted(set(paths))}


def changed(recorded: Mapping[str, str]) -> list[str]:
    return [path for path, stamp_then in recorded.items() if stamp(path) != stamp_then]


def first_change(recorded: Mapping[str, str]) -> str | None:
    paths = changed(recorded)
    return f"{paths[0]} has changed" if paths else None
