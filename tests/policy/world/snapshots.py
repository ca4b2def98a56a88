"""The real capture and restore, with CRIU, the driver and the store taken out."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

from llm_recover.contract.archive_summary import Summary
from llm_recover.errors import SnapshotError, UnusableSnapshotError
from llm_recover.snapshot.choice import Found
from llm_recover.snapshot.manifest import Images, Manifest, Weights
from llm_recover.snapshot.process.cuda import Gpus
from llm_recover.supervisor.snapshots import capture, keeper, restore
from tests.policy.world.engines import FakeSandbox
from tests.policy.world.memory import CANARY, LAYOUT, SOUND, plans

_NO_GPUS = Gpus("", [], [], [])
_EMPTY = Summary("", 0, 0)
_IMAGES = Images(_EMPTY, "", "", [], {})


class FakeChoice:
    wanted = SimpleNamespace(facts={}, gpus=_NO_GPUS, folders=[])

    def __init__(self, world, is_stored):
        self.current = None
        self._world = world
        if is_stored:
            weights = [Weights(_EMPTY, LAYOUT, SOUND)]
            self._keep(Manifest(0, {}, _NO_GPUS, plans(True), CANARY, _IMAGES, weights, []))

    def draft(self):
        return SimpleNamespace(path=Path("draft"), close=lambda: None)

    async def publish(self, _draft, manifest):
        is_sound = manifest.weights[0].checksum == SOUND
        self._world.require(is_sound, "corrupt weights were stored")
        self._keep(manifest)

    def reject(self, _reason):
        self.current = None

    def retire(self, _reason):
        self.current = None

    def close(self):
        pass

    def _keep(self, manifest):
        self.current = SimpleNamespace(manifest=manifest, path="snapshot", opened=Path("snapshot"))
        self.found = Found([], manifest.plans, {})


class FakePlainImages:
    """Unpacking may find that the snapshot is damaged, at any moment."""

    def __init__(self, world):
        self._world = world
        self._finding = None

    def begin(self, _snapshot, on_damage):
        if not self._finding and self._world.is_restless and self._world.happens(0.1):
            delay = self._world.chance.uniform(0, 5)
            self._finding = asyncio.get_running_loop().call_later(delay, on_damage, "it is damaged")

    async def close(self):
        self.drop()

    def drop(self, _reason=None):
        if self._finding:
            self._finding.cancel()
            self._finding = None


def install(patch, world):
    async def nothing(*_):
        return []

    async def dump(job, *_):
        world.require(not job._engine.tree.settings, "a client's settings were stored")
        await world.some_seconds()
        if job._interrupted.is_set():
            raise capture.InterruptedCaptureError("the shadow was needed")
        if world.is_restless and world.happens(0.2):
            raise SnapshotError("CRIU failed")
        return _IMAGES

    async def restore_tree(job, engine):
        engine.command = job._tools.inputs.command
        engine.begin()
        engine.state = "suspended"
        await world.some_seconds()
        if world.is_restless and world.happens(0.2):
            raise world.chance.choice([SnapshotError, UnusableSnapshotError])("CRIU failed")

    async def refill(_job, _timeout):
        await asyncio.sleep(0.5)
        world.gms.fill()
        await world.gms.hold([])

    def no_check(*_, **__):
        pass

    descriptors = SimpleNamespace(reset_outside_connections=no_check, require_dumpable=no_check)
    patch.setattr(capture, "descriptors", descriptors)
    patch.setattr(capture, "cuda", SimpleNamespace(checkpoint=nothing, restore=nothing))
    patch.setattr(capture.CaptureJob, "_dump", dump)
    patch.setattr(restore, "server_for", lambda sockets, _device: sockets[0])
    patch.setattr(restore.RestoreJob, "_restore_tree", restore_tree)
    patch.setattr(restore.RestoreJob, "_refill", refill)
    patch.setattr(keeper.SnapshotKeeper, "new_sandbox", lambda _keeper: FakeSandbox())
