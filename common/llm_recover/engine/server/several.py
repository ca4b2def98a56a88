"""Several API servers on one socket. The first to come speaks for the engine.

It scores the canary and parks only once all are warm, since a parked engine refuses their requests.
"""

import asyncio
import os
from pathlib import Path

import msgspec

from llm_recover.contract.roles import Role
from llm_recover.engine import lifeline
from llm_recover.engine.server import inputs

_VARIABLE = "LLM_RECOVER_SERVERS"
_LOOK_SECONDS = 0.05


class _Launch(msgspec.Struct):
    """What the servers inherit from their launcher."""

    count: int
    scratch: str
    typed_names: dict[str, str]


def announce(count: int) -> None:
    """In the launcher, once it has pinned its inputs, and before it starts a server."""
    scratch = Path(lifeline.join(Role.LAUNCHER).assignment.http_socket).parent
    launch = _Launch(count, str(scratch), inputs.all_typed_names())
    os.environ[_VARIABLE] = msgspec.json.encode(launch).decode()


def are_launched() -> bool:
    return _VARIABLE in os.environ


def join() -> lifeline.Lifeline:
    """An API server's lifeline, whether it is alone or not."""
    if lifeline.has_joined() or not are_launched():
        return lifeline.join(Role.SERVER)
    launch = _launch()
    for path, name in launch.typed_names.items():
        inputs.remember(path, name)
    try:
        Path(launch.scratch, "first-server").touch(exist_ok=False)
    except FileExistsError:
        return lifeline.join(Role.FURTHER_SERVER)
    return lifeline.join(Role.SERVER)


def report_warm() -> None:
    if are_launched():
        Path(_launch().scratch, f"warm-server-{os.getpid()}").touch()


async def until_all_are_warm() -> None:
    """The supervisor has the deadline."""
    if not are_launched():
        return
    launch = _launch()
    while len(list(Path(launch.scratch).glob("warm-server-*"))) < launch.count:
        await asyncio.sleep(_LOOK_SECONDS)


def _launch() -> _Launch:
    return msgspec.json.decode(os.environ[_VARIABLE], type=_Launch)
