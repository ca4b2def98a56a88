"""One replica and the truth about it."""

import asyncio
from types import SimpleNamespace

from llm_recover.contract.flags import FlagKinds
from llm_recover.contract.plugin import Endpoint, Service
from llm_recover.gateway.switch import Switch
from llm_recover.options import Options
from llm_recover.policy import Phase
from llm_recover.supervisor import launcher, reloading
from llm_recover.supervisor.engines import hangs, witness
from llm_recover.supervisor.snapshots.keeper import SnapshotKeeper
from llm_recover.supervisor.snapshots.tools import SnapshotTools
from tests.policy.world import snapshots
from tests.policy.world.cache import FakeCache
from tests.policy.world.engines import FakeEngine
from tests.policy.world.memory import FakeGms

_HANG_TIMEOUT = 20


async def _nothing(*_):
    pass


class WatchedSwitch(Switch):
    def __init__(self, world):
        super().__init__(hold_limit=1, hold_timeout=1)
        self._world = world

    def route_to(self, upstream):
        self._world.note_route(upstream)
        super().route_to(upstream)


class World:
    def __init__(self, chance, replica_class, directory, patch):
        self.chance = chance
        self.directory = directory
        self.is_restless = True  # things go wrong by themselves
        self.is_watched = chance.random() < 0.8
        self.broken_rules = []
        self.engines = []
        self.known_dead_at = {}  # by engine: those that had been killed when it was prepared
        self.primary = None
        self.reloads = []  # the tasks
        self.adapters = {}
        self.settings = set()
        self.gms = FakeGms(self)
        self.cache = FakeCache(self)
        self.options = Options(
            shadows=chance.choice([0, 1, 1, 3]),
            keep_kv=self.happens(0.85),
            hang_timeout=_HANG_TIMEOUT,
            start_timeout=100,
        )
        self._upstream = None
        self._tasks = set()
        self._install(patch)
        self.switch = WatchedSwitch(self)
        gateway = SimpleNamespace(
            switch=self.switch,
            route_to=lambda upstream, _failure: self.switch.route_to(upstream),
            has_struck_requests=False,
            requests_in_flight=0,
            awaiting_shadow=False,
            renew_descriptions=lambda: None,
            renew_certificate=_nothing,
            change_service=lambda *_: None,
            count_bound_to=lambda *_, **__: self.happens(0.3),
            until_open_requests_end=_nothing,
        )
        self.replica = replica_class(
            self._launcher("plain", self.happens(0.6), self.happens(0.5)), gateway
        )
        self.replica.kv = self.cache
        self.replica.software.begin = lambda _: None
        self.replica.integrity.watch.watches = lambda _device: self.is_watched

    def require(self, holds, rule):
        if not holds:
            self.broken_rules.append(rule)

    def happens(self, probability):
        return self.chance.random() < probability

    async def moment(self):
        await asyncio.sleep(self.chance.choice([0, 0.01, 0.3]))

    async def some_seconds(self):
        await asyncio.sleep(self.chance.uniform(0, 4))

    def spawn(self, work):
        task = asyncio.create_task(work)
        self._tasks.add(task)
        return task

    def note_route(self, upstream):
        if upstream is self._upstream:  # a handover that did not happen
            return
        (name,) = self.replica.roster.in_phase(Phase.SERVING)
        engine = self.replica.engines[name].tree
        if self._upstream:
            self.require(self._upstream.is_cut_off, "requests still wait for the old engine")
            self.require(self.primary.is_dead, "two engines serve")
        self.require(engine.state == "promoted", f"traffic went to an engine while {engine.state}")
        self.require(not engine.has_wrong_canary, "traffic went to an engine with a wrong canary")
        self.require(engine.weights.may_serve, "traffic went to suspect weights")
        self.require(engine.adapters == self.adapters, "an adapter was lost")
        self.require(engine.settings == self.settings, "a setting was lost")
        self.require(not self.cache.misleads(engine), "traffic went to a doubted KV cache")
        is_on_trial = self.replica.trial and name == self.replica.trial.name
        is_current = engine.command == self.replica.launcher.inputs.command
        self.require(is_current or is_on_trial, "traffic went to an engine of another command")
        self._upstream = upstream
        self.primary = engine

    async def close(self):
        await self.switch.close("the history is over")
        await self.replica.stop()
        for task in self._tasks:
            task.cancel()
        for outcome in await asyncio.gather(*self._tasks, return_exceptions=True):
            self.require(not isinstance(outcome, Exception), f"a task raised {outcome!r}")

    def _new_engine(self, name, sandbox):
        self.engines.append(FakeEngine(self, name, sandbox))
        return self.engines[-1]

    def _install(self, patch):
        prepare = launcher.Launcher.prepare

        async def note_and_prepare(the_launcher, start, *arguments):
            killed = [engine for engine in self.engines if engine.was_killed]
            self.known_dead_at[start.engine] = killed
            return await prepare(the_launcher, start, *arguments)

        patch.setattr(launcher.Launcher, "prepare", note_and_prepare)
        patch.setattr(launcher, "ProcessTree", self._new_engine)
        # Fewer rounds, which would otherwise take most of the real time.
        patch.setattr(hangs, "_INTERVAL_SECONDS", _HANG_TIMEOUT / 2)
        patch.setattr(hangs, "_LONGEST_ROUND_SECONDS", _HANG_TIMEOUT)
        patch.setattr(hangs.HangWatch, "_print_stacks", lambda *_: None)
        patch.setattr(witness, "_INTERVAL_SECONDS", 1000)
        patch.setattr(witness.out_of_memory, "count_kills", lambda: 0)
        patch.setattr(reloading, "prepare", self._prepare_reload)
        patch.setattr(reloading, "_POLL_SECONDS", 0.3)
        snapshots.install(patch, self)

    async def _prepare_reload(self, _request, old, _baseline):
        await self.moment()
        flavour = self.chance.choice(["plain", "other"])
        return self._launcher(flavour, bool(old.snapshots), is_stored=False)

    def _launcher(self, flavour, has_snapshots, is_stored):
        inputs = SimpleNamespace(
            command=["engine", flavour, f"--api-key={self.chance.random()}"],
            close=lambda: None,
            environment={},
            pins=[],
            typed_names={},
            require_weights=lambda _plans: None,
            take_downloads=_nothing,
            inherit=_nothing,
        )
        run_dir = SimpleNamespace(
            scratch=self.directory.joinpath,
            control_socket=self.directory / "control.sock",
            adapters=self.directory / "adapters",
            keep_failure=lambda *_: None,
            keep_record=lambda _: None,
        )
        keeper = None
        if has_snapshots:
            tools = SnapshotTools(None, inputs, self.options, self.gms, run_dir.control_socket)
            keeper = SnapshotKeeper(
                tools,
                snapshots.FakeChoice(self, is_stored),
                snapshots.FakePlainImages(self),
            )
        plugin = SimpleNamespace(environment=lambda *_, **__: {})
        service = Service(
            Endpoint("127.0.0.1", 0),
            engine_arguments=[f"--flavour={flavour}", inputs.command[-1]],
            flag_kinds=FlagKinds(harmless=["--api-key"]),
        )
        return launcher.Launcher(inputs, plugin, service, self.options, run_dir, self.gms, keeper)
