"""A follower's pinned inputs, which must be what the leader has."""

import asyncio
from collections.abc import Mapping

import msgspec

from llm_recover.contract.pins import Hub, Input, Location, Pin
from llm_recover.errors import RecoverError, UsageError
from llm_recover.inputs import copies, pinning, samples
from llm_recover.supervisor.follower.parts import Parts
from llm_recover.supervisor.hosts import messages
from llm_recover.system import scarcity


class OtherCheckpointError(UsageError):
    """This host cannot be a part of the leader's replica."""


class Copies:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._inputs = parts.launcher.inputs
        self._compared: dict[Input, Input] = {}  # each model as it is named, and as it is pinned
        self._adapters: dict[str, tuple[str, copies.Folder]] = {}  # by the leader's path
        self._turn = asyncio.Lock()

    async def locate(self, source: Input) -> Location:
        if source.kind == "model":
            return await self._inputs.locate(await self._same_model(source))
        if source.kind == "adapter" and not self._parts.seat.has_api:
            # Ranks know an adapter by the path that their API server has for it.
            return (await self._parts.line.ask(messages.DescribePin(source))).location
        return await self._inputs.locate(source)

    async def find_adapter(self, leaders_path: str) -> Location:
        async with self._turn:
            if leaders_path not in self._adapters:
                pins = {
                    pin.path: pin for pin in await self._parts.line.ask(messages.ListAdapters())
                }
                self._drop_adapters(keep=pins)
                if leaders_path not in pins:
                    raise RecoverError(f"the leader has no adapter at {leaders_path}")
                self._adapters[leaders_path] = await self._copy_adapter(pins[leaders_path])
            return Location(self._adapters[leaders_path][0])

    def close(self) -> None:
        self._drop_adapters(keep={})

    async def _same_model(self, source: Input) -> Input:
        async with self._turn:
            if source not in self._compared:
                leaders = await self._parts.line.ask(messages.DescribePin(source))
                ours = _at_commit(source, leaders.commit)
                await self._require_equal(ours, leaders.digests)
                self._compared[source] = ours
            return self._compared[source]

    async def _require_equal(self, model: Input, leaders: Mapping[str, str]) -> None:
        refusal = f"{self._parts.seat.name} has another checkpoint than the leader"
        try:
            await self._inputs.locate(model)
            ours = await scarcity.retry_in_thread(samples.digests_of, self._inputs.pin_of(model))
        except (RecoverError, OSError) as error:
            raise OtherCheckpointError(f"{refusal}: {error}") from error
        if names := samples.differences(leaders, ours):
            more = f", and {len(names) - 1} more" if len(names) > 1 else ""
            raise OtherCheckpointError(f"{refusal}: {model.name} differs in {names[0]}{more}")

    async def _copy_adapter(self, leaders: Pin) -> tuple[str, copies.Folder]:
        parent = self._parts.launcher.run_dir.adapters
        parent.mkdir(mode=0o700, exist_ok=True)
        folder = copies.Folder.new(parent)
        source = _at_commit(leaders.input, leaders.commit)
        try:
            ours = await pinning.pin(source, folder.path, self._inputs.hub_environment)
            if ours.path is None or ours.digests != leaders.digests:
                host = self._parts.seat.name
                raise RecoverError(f"{host} does not have the leader's files of {source.name}")
        except BaseException:
            folder.close()
            raise
        return ours.path, folder

    def _drop_adapters(self, keep: Mapping[str | None, Pin]) -> None:
        for path in self._adapters.keys() - keep.keys():
            _, folder = self._adapters.pop(path)
            folder.close()


def _at_commit(source: Input, commit: str | None) -> Input:
    """A branch may have moved since the leader started."""
    if commit is None:
        return source
    hub = msgspec.structs.replace(source.hub or Hub(), revision=commit)
    return msgspec.structs.replace(source, hub=hub)
