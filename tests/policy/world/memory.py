"""The weights on the one GPU, and the GMS that keeps them."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from llm_recover.contract.canary import Canary
from llm_recover.contract.plans import KvPlan, RankPlan, WeightsPlan
from llm_recover.contract.status import GmsStatus
from llm_recover.gms.protocol import SetKey

GPU = "GPU-0"
SOUND = "sound"
LAYOUT = "layout"
CANARY = Canary("float32", [-1.0])
WRONG_CANARY = Canary("float32", [-2.0])


def plans(read_from_disk):
    weights = WeightsPlan("source", "gms.sock", SetKey(GPU, "key"), read_from_disk)
    return [RankPlan(weights, KvPlan(0, 0))]


@dataclass
class Weights:
    """Suspect from any evidence against them until a checksum that began later has been sound."""

    is_corrupt: bool = False
    is_condemned: bool = False  # the GPU has said that they are lost
    evidence: int = 0
    cleared: int = 0

    @property
    def checksum(self):
        return "corrupt" if self.is_corrupt else SOUND

    @property
    def may_serve(self):
        return self.evidence == self.cleared and not self.is_condemned


class FakeGms:
    sockets = (Path("gms.sock"),)
    alert = None
    deaths = 0

    def __init__(self, world):
        self.weights = None
        self.layouts = []
        self._world = world
        self._turn = asyncio.Lock()

    def status(self):
        return GmsStatus(None, 0)

    def fill(self):
        self._world.require(self.weights is None, "the weights are in memory twice")
        self._world.require(self._world.cache.pages is None, "the KV cache was in a load's way")
        self.weights = Weights()
        return self.weights

    async def ensure_running(self):
        async with self._turn:
            await self._world.moment()

    async def has(self, _plans):
        return self.weights is not None

    async def hold(self, _plans):
        async with self._turn:
            self.layouts = [LAYOUT]

    async def evict_unused(self, _keys):
        await self._world.moment()

    async def discard(self, _corrupt_devices=()):
        async with self._turn:
            users = [engine for engine in self._world.engines if engine.holds_memory]
            self._world.require(not users, "weights were discarded while they were mapped")
            await self._world.moment()
            self.weights = None
            self.layouts = []
