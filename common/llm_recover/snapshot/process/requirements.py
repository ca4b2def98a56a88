"""What CRIU needs of the machine. Each function raises `UsageError`, with the remedy."""

import os
import re
import shutil
from pathlib import Path

from llm_recover.errors import UsageError
from llm_recover.system.processes import Child
from llm_recover.system.waiting import running_timeout

_OLDEST = (4, 2)  # 4.1 fails on a private network namespace
_REMEDY = "`make criu` in a clone of llm-recover unpacks both CRIU and pasta"


def require_root() -> None:
    if os.geteuid() != 0:
        raise UsageError(
            "snapshots need root; run as root (in a container, a privileged one), "
            "or leave --recover-snapshot-dir out: shadows need no privilege"
        )


def locate(chosen: Path | None) -> tuple[Path, Path]:
    """The paths of CRIU and of pasta."""
    program = shutil.which(chosen or "criu")
    if not program:
        raise UsageError(
            f"snapshots need CRIU, and {chosen or 'criu on PATH'} is not a program; "
            f"install it or set --recover-criu. {_REMEDY}"
        )
    pasta = shutil.which(Path(program).with_name("pasta")) or shutil.which("pasta")
    if not pasta:
        raise UsageError(
            "snapshots need pasta (the package `passt`) beside CRIU or on PATH, "
            f"to give engines a network; {_REMEDY}"
        )
    return Path(program), Path(pasta)


async def version_of(program: Path) -> str:
    _, output = await _ask(program, "--version")
    found = re.search(r"Version: (?P<version>(?P<major>\d+)\.(?P<minor>\d+)\S*)", output)
    if not found or (int(found["major"]), int(found["minor"])) < _OLDEST:
        raise UsageError(f"snapshots need CRIU 4.2 or later, not {output!r}; {_REMEDY}")
    return found["version"]


async def require_kernel_support(program: Path) -> None:
    status, output = await _ask(program, "check")
    if status != 0:
        raise UsageError(
            f"`criu check` fails here; a container must be privileged. It said: {output}"
        )


async def _ask(program: Path, argument: str) -> tuple[int, str]:
    child = Child([str(program), argument])
    try:
        async with running_timeout(60):
            status = await child.wait()
        return status, " ".join(child.lines[-5:])
    except TimeoutError:
        raise UsageError(f"`{program} {argument}` did not answer within a minute") from None
    finally:
        await child.close()
