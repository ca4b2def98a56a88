"""A seeded history: a restless time, and then a calm one in which all must come right."""

import asyncio
import random
from contextlib import suppress

import async_solipsism
import pytest

from llm_recover.contract import control
from llm_recover.contract.client_state import Adapter, Call, Setting
from llm_recover.errors import RecoverError
from llm_recover.policy import events
from llm_recover.policy.device_faults import Fault, Verdict
from llm_recover.supervisor.handover import hand_over
from llm_recover.supervisor.reloading import Reloading
from llm_recover.supervisor.status import status_of
from tests.policy.world.memory import GPU
from tests.policy.world.world import World

_DISTURBANCES = 12
_CALM_LOOKS = 800  # of 10 s each, which outlasts the longest back-off and capture delay


def live_through(seed, replica_class, directory):
    """Returns the rules that were broken, and words for what happened."""
    with (
        pytest.MonkeyPatch.context() as patch,
        asyncio.Runner(loop_factory=async_solipsism.EventLoop) as runner,
    ):
        return runner.run(_history(random.Random(seed), replica_class, directory, patch))


async def _history(chance, replica_class, directory, patch):
    world = World(chance, replica_class, directory, patch)
    replica = world.replica
    loop = asyncio.get_running_loop()
    loop.set_exception_handler(lambda _, context: world.require(False, repr(context)))
    replica.report(events.Begun())
    if world.happens(0.85):  # most failures of a first start end the replica, and so the history
        await asyncio.sleep(chance.uniform(4, 20))
    pace = chance.choice([1, 4, 12])
    for _ in range(_DISTURBANCES):
        await asyncio.sleep(chance.choice([0, 0.05, chance.uniform(0, 2 * pace)]))
        if replica.ended.is_set():
            break
        _check_status(world)
        (disturb,) = chance.choices(list(_WEIGHTS), _WEIGHTS.values())
        disturb(world)
    world.is_restless = False
    await _settle(world)
    happened = {recovery.path for recovery in replica.recoveries.finished}
    happened |= {recovery.cause for recovery in replica.recoveries.finished}
    happened |= {"kept" for recovery in replica.recoveries.finished if recovery.kept_tokens}
    happened.add(replica.ending if replica.ended.is_set() else "serving")
    await asyncio.sleep(10)
    world.require(all(task.done() for task in world.reloads), "a reload never ended")
    ended = [task.result() or "reloaded" for task in world.reloads if task.done()]
    happened |= {outcome.partition(",")[0] for outcome in ended}
    await world.close()
    left = [engine.name for engine in world.engines if engine.holds_memory]
    world.require(not left, "processes were left behind")
    return world.broken_rules, happened


async def _settle(world):
    replica = world.replica
    for _ in range(_CALM_LOOKS):
        await asyncio.sleep(10)
        _check_status(world)
        is_quiet = all(engine.is_gone or not engine.is_hung for engine in world.engines)
        if replica.ended.is_set() or (is_quiet and replica.policy.waiting_for is None):
            break
    if replica.ended.is_set():
        world.require(replica.ending != "the supervisor failed", "the supervisor failed")
        await asyncio.sleep(1)
        left = world.gms.weights
        world.require(not (left and left.is_condemned), "lost weights stay in GMS")
        return
    weights = world.gms.weights
    world.require(replica.policy.waiting_for is None, f"it waits: {replica.policy.waiting_for}")
    world.require(weights and weights.may_serve, "suspect weights serve on")
    world.require(weights and not weights.is_corrupt, "corrupt weights serve on")


def _check_status(world):
    """A replica that lacks anything says why."""
    status = status_of(world.replica)
    states = [engine.state for engine in status.engines]
    is_whole = sorted(states) == [*["parked"] * world.options.shadows, "serving"]
    has_snapshot = status.snapshot is None or status.snapshot.state == "ready"
    world.require(status.waiting_for or (is_whole and has_snapshot), "a wait has no reason")


def _living(world):
    return [engine for engine in world.engines if engine.pid and not engine.is_dead]


def _serving(world):
    primary = world.primary
    is_able = primary and not (primary.is_dead or primary.is_hung or primary.handle.is_dead)
    return primary if is_able else None


def _kill(world):
    if living := _living(world):
        world.chance.choice(living).die()


def _hang(world):
    if living := _living(world):
        world.chance.choice(living).is_hung = True


def _raise_exception(world):
    if joined := [engine for engine in _living(world) if engine.links]:
        engine = world.chance.choice(joined)
        if not engine.is_hung and not engine.handle.is_dead and engine.links[0].send:
            world.cache.scribble(engine)
        engine.say(control.Fatal("it raised Error", world.happens(0.5)))


def _fault(world, verdict):
    world.replica.integrity.watch._on_fault(Fault(GPU, verdict, "a fault"))


def _in_use(world):
    """The weights, unless they are being replaced: their GPU's faults are then old news."""
    weights = world.gms.weights
    return weights if weights and GPU in world.replica.policy.state.devices.names else None


def _cast_doubt(world):
    if weights := _in_use(world):
        weights.evidence += 1
        weights.is_corrupt |= world.happens(0.3)
        world.cache.cast_doubt()
    _fault(world, Verdict.DOUBTED)


def _lose_weights(world):
    if weights := _in_use(world):
        weights.is_condemned = True
    _fault(world, Verdict.NEEDS_RESET if world.happens(0.2) else Verdict.INVALID)


def _report_harmless_fault(world):
    _fault(world, world.chance.choice([Verdict.PRESERVED, Verdict.DEGRADED]))


def _answer(world):
    if _serving(world) and world.switch.serving:
        world.switch.serving.note_work()


def _load_adapter(world):
    if primary := _serving(world):
        name = f"adapter {len(world.adapters)}"
        adapter = Adapter(f"/pinned-1/disk/{name}", name, {})
        world.adapters = {**world.adapters, name: adapter}
        primary.say(control.AdaptersChanged(name, adapter))


def _change_setting(world):
    if primary := _serving(world):
        path = f"/setting-{len(world.settings)}"
        world.settings.add(path)
        setting = Setting(path, Call("POST", path, b"", b""), while_parked=world.happens(0.5))
        primary.say(control.SettingChanged(path, setting))


def _ask_for_handover(world):
    async def ask():
        with suppress(RecoverError):
            await hand_over(world.replica, timeout=1)

    world.spawn(ask())


def _ask_for_reload(world):
    if all(task.done() for task in world.reloads):
        reloading = Reloading(world.replica, control.Reload([], {}, "/", timeout=1))
        world.reloads.append(world.spawn(reloading.why_it_fails()))
        if world.happens(0.15):
            asyncio.get_running_loop().call_later(world.chance.uniform(0, 8), reloading.cancel)


_WEIGHTS = {
    _kill: 8,
    _hang: 2,
    _raise_exception: 2,
    _cast_doubt: 3,
    _lose_weights: 1,
    _report_harmless_fault: 1,
    _answer: 2,
    _load_adapter: 1,
    _change_setting: 2,
    _ask_for_handover: 2,
    _ask_for_reload: 3,
}
