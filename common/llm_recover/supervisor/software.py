"""The versions that a replica runs, and what it can no longer do once others are installed."""

import asyncio
import sys
from collections.abc import Mapping, Sequence
from importlib import metadata

import msgspec

from llm_recover.contract import control
from llm_recover.contract.plugin import Service
from llm_recover.contract.status import Versions
from llm_recover.engine import installation
from llm_recover.engine.forking import python_command
from llm_recover.engine.installation import Installation
from llm_recover.errors import UsageError
from llm_recover.supervisor.launcher import Launcher
from llm_recover.supervisor.state.alerts import Alerts
from llm_recover.system import loaded_files, scarcity, tasks
from llm_recover.system.processes import Child
from llm_recover.system.waiting import ends_within

OUR_VERSION = metadata.version("llm-recover")

_ALERT = "software"
_LOOK_SECONDS = 1
_ASK_SECONDS = 120
_RETRY_SECONDS = 5
_STILL_POSSIBLE = "A parked shadow can still take over, but no new engine can start"


class SoftwareWatch:
    def __init__(self, alerts: Alerts) -> None:
        self._alerts = alerts
        self._watching: asyncio.Task[None] | None = None
        self._at_start: Installation | None = None
        self._now: Installation | None = None

    def versions(self) -> Versions:
        engine = self._at_start.engine if self._at_start else None
        if self._now is None:
            return Versions(OUR_VERSION, engine)
        return Versions(OUR_VERSION, engine, self._now.llm_recover, self._now.engine)

    def begin(self, launcher: Launcher) -> None:
        """Anew for each command."""
        if self._watching:
            self._watching.cancel()
        self._at_start = None
        self._watching = tasks.spawn(self._watch(launcher))

    async def close(self) -> None:
        if self._watching:
            await tasks.cancel(self._watching)

    async def _watch(self, launcher: Launcher) -> None:
        inputs = launcher.inputs
        while True:
            self._now = await _ask(inputs.command, inputs.environment, launcher.service)
            self._at_start = self._at_start or self._now
            if trouble := self._trouble():
                self._alerts.set(_ALERT, trouble)
            else:
                self._alerts.clear(_ALERT)
            await self._until_it_may_differ()

    def _trouble(self) -> str | None:
        if self._at_start is None:
            return None
        if self._now is None or self._now.protocol != control.VERSION:
            return (
                f"llm-recover {OUR_VERSION} has been removed, or replaced by one that its "
                f"supervisor cannot work with. {_STILL_POSSIBLE}: restart the replica"
            )
        if self._now.engine != self._at_start.engine:
            return (
                f"{self._at_start.engine} has been replaced by {self._now.engine}. "
                f"{_STILL_POSSIBLE} until you run `llm-recover reload`"
            )
        return None

    async def _until_it_may_differ(self) -> None:
        if self._now is None:  # an installer may be at work
            await asyncio.sleep(_RETRY_SECONDS)
            return
        while not await asyncio.to_thread(loaded_files.changed, self._now.stamps):
            await asyncio.sleep(_LOOK_SECONDS)


async def require_fitting(
    command: Sequence[str], environment: Mapping[str, str], service: Service
) -> None:
    found = await _ask(command, environment, service)
    if found is None or found.protocol != control.VERSION:
        has = (
            f"llm-recover {found.llm_recover}" if found else "no llm-recover that tells its version"
        )
        raise UsageError(
            f"the environment of {command[0]} has {has}, and its engines cannot join this "
            f"supervisor; install llm-recover {OUR_VERSION} there, or restart the replica"
        )


async def _ask(
    command: Sequence[str], environment: Mapping[str, str], service: Service
) -> Installation | None:
    """The command's own interpreter, which may be of another environment than ours."""
    parsed = await scarcity.retry_call(python_command.parse, command, environment.get("PATH"))
    python = parsed.interpreter[0] if parsed else sys.executable
    words = [python, "-P", "-m", installation.__name__, service.distribution or ""]
    try:
        child = await scarcity.retry_call(lambda: Child(words, environment=environment))
    except UsageError:
        return None
    try:
        await ends_within(_ASK_SECONDS, child.wait())
        if child.status != 0 or not child.lines:
            return None
        return msgspec.json.decode(child.lines[-1], type=Installation)
    except msgspec.DecodeError:
        return None
    finally:
        await child.close()
