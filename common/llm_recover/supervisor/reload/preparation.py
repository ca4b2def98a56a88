"""Makes the launcher for a reload's command, or says why there can be none. It starts no engine."""

import asyncio
import dataclasses
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from llm_recover import options
from llm_recover.contract import control
from llm_recover.contract.plugin import Service
from llm_recover.errors import UsageError
from llm_recover.memory.host import HOST
from llm_recover.supervisor import software
from llm_recover.supervisor.launcher import Launcher
from llm_recover.supervisor.reload import room
from llm_recover.supervisor.reload.comparison import changed_flags
from llm_recover.supervisor.snapshots.keeper import SnapshotKeeper
from llm_recover.supervisor.state.baseline import Baseline
from llm_recover.supervisor.state.inputs import Inputs

_RESTART = "that takes a restart"


async def prepare(request: control.Reload, old: Launcher, baseline: Baseline) -> Launcher:
    """The caller closes it."""
    _require_a_place(old, baseline)
    command = request.command or old.inputs.typed_command
    if request.command:
        _require_same_paths(command, request.directory)
    if not old.plugin.recognises(command):
        raise UsageError("that is no serve command of this replica's engine")
    service = await asyncio.to_thread(old.plugin.describe, command)
    _require_same_replica(old, service, request.variables)
    environment = old.inputs.environment | request.variables
    await software.require_fitting(command, environment, service)
    await asyncio.to_thread(service.check_engine)
    inputs = Inputs(command, service, environment, old.inputs.store, old.inputs.ours)
    new = dataclasses.replace(old, inputs=inputs, service=service, snapshots=None)
    if fixed := [flag for flag in changed_flags(old, new) if flag in service.flag_kinds.fixed]:
        raise UsageError(
            f"a reload cannot change {', '.join(fixed)}, by which the first engine divided the "
            f"devices and their memory; {_RESTART}"
        )
    async with _closed_on_failure(new):
        await inputs.begin()
        await room.require(old, baseline, new)
        if old.snapshots is None:
            return new
        keeper = await SnapshotKeeper.open(
            inputs, old.plugin, service, old.options, old.run_dir, old.gms
        )
        return dataclasses.replace(new, snapshots=keeper)


@asynccontextmanager
async def _closed_on_failure(launcher: Launcher) -> AsyncIterator[None]:
    async with AsyncExitStack() as unless_kept:
        unless_kept.push_async_callback(launcher.close)
        yield
        unless_kept.pop_all()


def _require_a_place(old: Launcher, baseline: Baseline) -> None:
    if not (old.options.shadows or old.snapshots or baseline.devices == [HOST]):
        raise UsageError(
            "with --recover-shadows 0 the KV cache has left no room for a second engine on the GPU"
        )


def _require_same_paths(command: list[str], callers_directory: str) -> None:
    """An engine runs in the supervisor's directory."""
    for word in command[1:]:
        value = word.rpartition("=")[2]
        meant = os.path.join(callers_directory, value)  # noqa: PTH118 (it may be too long for Path)
        is_ambiguous = value and os.path.exists(meant) and word != "serve"  # noqa: PTH110
        if is_ambiguous and os.path.realpath(meant) != os.path.realpath(value):
            raise UsageError(f"the replica runs in {Path.cwd()}; write {value} as {meant}")


def _require_same_replica(old: Launcher, service: Service, variables: dict[str, str]) -> None:
    if service.hosts:
        raise UsageError(f"the command is for several hosts; {_RESTART}")
    service.check_snapshots(old.snapshots is not None)
    if service.endpoint != old.service.endpoint:
        raise UsageError(
            f"the replica listens on {old.service.endpoint}, and a reload changes neither that nor "
            f"the TLS flags; this command has {service.endpoint}"
        )
    asked = options.resolve(service.flags, {})
    for name, typed in service.flags.items():
        is_new = typed != old.service.flags.get(name)
        if is_new and getattr(asked, name) != getattr(old.options, name):
            raise UsageError(f"a reload cannot change the option {name}; {_RESTART}")
    for name in variables:
        if name.startswith(options.ENABLE_VARIABLE) or name == "CUDA_VISIBLE_DEVICES":
            raise UsageError(f"a reload cannot change {name}; {_RESTART}")
