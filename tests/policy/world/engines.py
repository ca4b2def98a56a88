"""An engine's processes, as the supervisor's handle sees them. Each step takes a random time."""

import asyncio
import itertools

from llm_recover.contract import control, operations
from llm_recover.contract.archive_summary import Summary
from llm_recover.contract.kv import KvVerdict, Promotion
from llm_recover.contract.roles import Place, Role
from llm_recover.supervisor.engines.link import CommandError
from tests.policy.world.memory import CANARY, GPU, WRONG_CANARY, plans

_pids = itertools.count(2**22 + 1)  # above any real one


class FakeLink:
    version = control.VERSION

    def __init__(self, engine, role):
        self.role = role
        self.place = Place()
        self.ranks = [Place()] if role is Role.WORKER else []
        self.pid = next(_pids)
        self.ended = asyncio.Event()
        self.send = None
        self._engine = engine

    def __str__(self):
        return f"the {self.role.value}"

    async def serve(self, _assignment, on_message, _on_death):
        self.send = on_message
        await self.ended.wait()

    async def ask(self, operation):
        if self._engine.is_dead:
            raise CommandError(f"{self} is gone")
        answer = await self._engine.obey(self, operation)
        if self._engine.is_hung:
            await self.ended.wait()
        if self._engine.is_dead:
            raise CommandError(f"{self} died")
        return answer

    def close(self):
        self._engine.was_killed = True
        if not self.ended.is_set():
            self._engine.die()


class FakeSandbox:
    engine = None

    async def connect(self):
        if self.engine.state == "suspended":
            await self.engine.join()

    async def disconnect(self):
        pass


class FakeEngine:
    """Stands in for a `ProcessTree`."""

    last_output = ()
    tether = None

    def __init__(self, world, name, sandbox):
        self.name = name
        self.sandbox = sandbox
        self.pid = 0
        self.command = None
        self.handle = None
        self.state = "new"
        self.weights = None
        self.links = []
        self.adapters = {}
        self.settings = set()
        self.has_wrong_canary = False
        self.is_hung = False
        self.is_dead = False
        self.was_killed = False  # by the supervisor, which so knows that it is dead
        self.is_gone = False
        self._world = world
        self._exited = asyncio.Event()
        if sandbox:
            sandbox.engine = self

    @property
    def flavour(self):
        """What it computes depends on this."""
        return self.command[1]

    @property
    def holds_memory(self):
        return self.pid != 0 and not self.is_gone

    def run(self, command, _environment):
        self.command = command
        self.begin()
        self._world.spawn(self._start())

    def end_start(self):
        pass

    def begin(self):
        self.handle = self._world.replica.engines[self.name]
        if self.handle.assignment.beside_primary:
            in_the_way = [e for e in self._world.known_dead_at[self.name] if e.holds_memory]
            self._world.require(not in_the_way, "a shadow started in a dead engine's memory")
        self.pid = next(_pids)

    async def join(self):
        if self.is_dead:
            raise CommandError("one of its processes did not resume")
        self.links = [FakeLink(self, Role.SERVER), FakeLink(self, Role.WORKER)]
        for link in self.links:
            self._world.spawn(self.handle.serve_lifeline(link))
        await asyncio.sleep(0)

    def say(self, message):
        if not self.is_dead and not self.is_hung and self.links[0].send:
            self.links[0].send(message)

    def die(self):
        self.is_dead = True
        self._exited.set()
        for link in self.links:
            link.ended.set()

    async def obey(self, link, operation):
        match operation:
            case operations.Pulse():
                return operations.Progress(0, None)
            case operations.Ping():
                return False
            case operations.Promote(_, verdict):
                return await self._promote(verdict)
            case operations.Checksum():
                return await self._checksum()
            case operations.SetAdapters(wanted):
                await self._world.moment()
                self.adapters = wanted
                return {}
            case operations.Replay(call):
                await self._world.moment()
                self.settings.add(call.path)
                return True
            case operations.SaveWeights():
                await self._world.some_seconds()
                return Summary("", 0, 0)
            case operations.Suspend():
                self.state = "suspended"
                if not self.is_hung:
                    link.ended.set()
                else:
                    await self._exited.wait()
                return []
            case operations.Prove():
                return await self._prove(read_from_disk=False)
        return None

    async def until_leader_exits(self):
        await self._exited.wait()

    def outside_path(self, _path):
        return self._world.directory / self.name / "http.sock"

    def members(self):
        return []

    def kill(self, _pids):
        self.die()

    def step_aside(self):
        self._world.require(self.is_dead, "a living engine lost its priority")

    async def destroy(self):
        self.die()
        await self._world.some_seconds()
        self.is_gone = True

    async def _start(self):
        assignment = self.handle.assignment
        loads = assignment.reload_weights or not assignment.is_shadow
        await self._world.moment()
        if self.is_dead:
            return
        await self.join()
        self.say(control.UsesDevice(GPU))
        if self.is_dead or self.is_hung:
            return
        self.weights = self._world.gms.fill() if loads else self._world.gms.weights
        if self.weights is None:
            self.say(control.Fatal("GMS has no weights"))
            return
        await self._prove(read_from_disk=loads)

    async def _prove(self, read_from_disk):
        await self._world.some_seconds()
        self.weights = self.weights or self._world.gms.weights
        is_first = not self.handle.assignment.is_shadow
        # Nothing can tell a first engine's canary wrong, and few corruptions show in any.
        may_show = self.weights.is_corrupt or self._world.is_restless
        self.has_wrong_canary = not is_first and may_show and self._world.happens(0.15)
        self.state = "promoted" if is_first else "parked"
        if is_first:
            self._world.cache.take_over(self, KvVerdict.EMPTY)
        canary = WRONG_CANARY if self.has_wrong_canary else CANARY
        self.say(control.Ready(canary, plans(read_from_disk), {}, {}))

    async def _promote(self, verdict):
        rivals = [e for e in self._world.engines if e.state == "promoted" and not e.is_dead]
        self._world.require(not rivals, "an engine was promoted beside a living primary")
        self._world.require(self.state == "parked", f"an engine was promoted while {self.state}")
        kept_tokens = self._world.cache.take_over(self, verdict)
        await self._world.moment()
        self.state = "promoted"
        return Promotion({}, kept_tokens)

    async def _checksum(self):
        evidence = self.weights.evidence
        await self._world.moment()
        if not (self.weights.is_corrupt or self.is_dead or self.is_hung):
            self.weights.cleared = max(self.weights.cleared, evidence)
        return self.weights.checksum
