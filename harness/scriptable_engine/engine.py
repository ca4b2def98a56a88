"""The engine's state, and what the agent asks of it."""

import asyncio
import os
import random
from pathlib import Path

import msgspec

from harness.scriptable_engine.adapters import ScriptedAdapters
from harness.scriptable_engine.cache import ScriptedCache
from harness.scriptable_engine.parts import OtherParts
from harness.scriptable_engine.rank import Rank
from harness.scriptable_engine.settings import ScriptedSettings
from llm_recover.contract.canary import Canary
from llm_recover.contract.control import RunsLoader
from llm_recover.contract.kv import KvVerdict
from llm_recover.contract.pins import Hub
from llm_recover.contract.plans import KvPlan, RankPlan
from llm_recover.engine.rank.devices import claim_device
from llm_recover.engine.server import inputs
from llm_recover.memory.host import HOST


class Engine:
    def __init__(self, line, script, other_parts=0):
        self.line = line  # None without a supervisor
        self.script = script
        self.parked = False
        self.failing = False
        self.counts = {"started": 0, "cancelled": 0, "events": 0}
        self.running = 0
        self.scorings = 0
        self.noise = random.Random(self.id)
        self.adapter_host = ScriptedAdapters()
        self.settings = ScriptedSettings(self)
        self.texts = {}
        self.key = None
        self.name = None
        self.cache = ScriptedCache(self)
        self.other_parts = OtherParts(self, other_parts)

    @property
    def id(self):
        return self.line.assignment.engine if self.line else "stock"

    def scripted(self, behaviour):
        return any((self.script / f"{who}.{behaviour}").exists() for who in (self.id, "all"))

    async def while_scripted(self, behaviour):
        for _ in range(6000):
            if not self.scripted(behaviour):
                return
            await asyncio.sleep(0.01)

    def read_inputs(self, args):
        self.key = args.api_key or os.environ.get("SCRIPTED_KEY")
        self.name = args.served_model_name
        if args.config:
            self.texts["config"] = Path(args.config).read_text()
        if args.model:
            model = inputs.pin(args.model, "model", Hub())
            self.model = Path(model.path)
            if not self.model.exists():
                from huggingface_hub import snapshot_download

                self.model = Path(snapshot_download(model.path, revision=model.revision))
            self.texts["template"] = (self.model / "template.txt").read_text()

    def describe_inputs(self):
        return self.texts | {"tokenizer": self.scripted("other-tokenizer")}

    def load(self, gpus, node=0):
        devices = [HOST]
        if gpus:
            from llm_recover.memory.cuda import visible_gpus

            devices = visible_gpus()[:gpus]
        for device in devices:
            claim_device(self.line, device)
        asyncio.run(self.while_scripted("slow-load"))
        model = self.script / "model.bin"
        numbered = enumerate(devices, node * len(devices))
        self.ranks = [Rank(self, number, device, model) for number, device in numbered]

    async def warm_up(self):
        await self.other_parts.gather()
        if not self.line.assignment.is_shadow or self.scripted("borrow-early"):
            await self._take_over(KvVerdict.EMPTY, 0)
        await self.while_scripted("slow-start")
        if self.scripted("no-rebuild") or self.line.assignment.run_loader:
            self.line.send(RunsLoader("scripted"))
        elif self.scripted("needs-loader"):
            raise AttributeError("scripted: the rebuilt model lacks a scale")
        if self.scripted("no-memory"):
            raise RuntimeError("scripted: CUDA out of memory")

    async def score_canary(self):
        """Of the weights, it sees only each rank's first byte."""
        first_bytes = [-rank.read(1)[0] for rank in self.ranks]
        first_bytes += [
            -byte for part in await self.other_parts.call("first bytes") for byte in part
        ]
        score = -2.5 if self.scripted("wrong-canary") else -2.0
        if self.scripted("noisy"):  # far beyond what float32 allows, and not alike in two engines
            score += self.noise.uniform(-0.05, 0.05)
        if self.scripted("one-outlier") and not self.scorings:
            score -= 1
        if self.scorings and self.line.assignment.is_candidate and not self.parked:
            await self.while_scripted("slow-first-answer")
        self.scorings += 1
        print(f"scoring {self.scorings}")
        return Canary("float32", [*first_bytes, score])

    async def plans(self):
        theirs = [plan for part in await self.other_parts.call("plans") for plan in part]
        ours = [RankPlan(rank.plan, KvPlan(0, 0)) for rank in self.ranks]
        return ours + msgspec.convert(theirs, list[RankPlan])

    async def park(self):
        self.parked = True

    async def promote(self, timeout, verdict):
        await self.while_scripted("slow-promotion")
        if self.scripted("fail-promotion"):
            raise MemoryError("scripted")
        self.parked = False
        return await self._take_over(verdict, timeout)

    async def _take_over(self, verdict, timeout):
        await self.other_parts.call("take over", verdict.value, timeout)
        return self.cache.take_over(verdict, timeout)

    def check(self):
        if self.failing:
            raise RuntimeError("scripted death")

    async def connect(self):
        pass

    async def ping(self):
        await self.while_scripted("stuck-scheduler")
        return bool(self.running)

    async def release(self):
        await self.while_scripted("slow-release")

    async def enter_warm_up(self):
        await self.while_scripted("slow-resume")
        self.parked = False

    def raise_on_signal(self):
        with self.line.failures_reported():
            raise ZeroDivisionError("scripted")
