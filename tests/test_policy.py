"""The pure recovery policy."""

import random

import pytest

from llm_recover.supervisor.policy import (
    MAX_BACKOFF_SECONDS,
    BackOff,
    GiveUp,
    Hold,
    Kill,
    Policy,
    Promote,
    Route,
    Start,
)


def serving(shadows):
    policy = Policy(shadows)
    policy.begin()
    for number in range(shadows + 1):
        policy.ready(f"e{number + 1}")
    return policy


def test_the_old_engine_is_cut_off_and_killed_before_a_promotion():
    policy = serving(shadows=1)
    assert policy.failed("e1") == [Hold(), Kill("e1"), Promote("e2")]
    assert policy.failed("e1") == []
    assert policy.promoted("e2") == [Route("e2", "shadow")]
    assert policy.gone("e1") == [Start("e3", beside_primary=True)]


def test_each_rung_is_tried_once():
    policy = serving(shadows=1)
    policy.failed("e1")
    assert policy.failed("e2") == [Kill("e2"), Start("e3")]
    assert policy.failed("e3") == [Kill("e3")]
    assert policy.gone("e1") + policy.gone("e2") == []
    assert policy.gone("e3") == [Start("e4", reload_weights=True)]
    assert policy.failed("e4") == [Kill("e4"), GiveUp()]


def test_a_shadow_that_dies_with_its_primary_costs_no_rung():
    policy = serving(shadows=1)
    policy.failed("e2")
    policy.gone("e2")
    policy.failed("e1")
    assert policy.failed("e3") == [Kill("e3"), Start("e4")]


def test_shadows_that_cannot_start_back_off():
    policy = Policy(shadows=1)
    policy.begin()
    policy.ready("e1")
    delays = []
    for number in range(2, 14):
        _, backoff = policy.failed(f"e{number}")
        delays.append(backoff.seconds)
        assert policy.gone(f"e{number}") == []
        assert policy.retry() == [Start(f"e{number + 1}", beside_primary=True)]
    assert delays[:3] + delays[-1:] == [1, 2, 4, MAX_BACKOFF_SECONDS]


class World:
    """Does what the policy says, and keeps the events that it owes the policy."""

    def __init__(self, shadows):
        self.policy = Policy(shadows)
        self.alive, self.proven, self.owed = set(), set(), []
        self.routed, self.gave_up = None, False
        self.do(self.policy.begin())

    def do(self, actions):
        for action in actions:
            assert not self.gave_up
            match action:
                case Start(engine):
                    self.alive.add(engine)
                    self.owed.append(("ready", engine))
                case Promote(engine):
                    assert self.routed is None
                    assert engine in self.alive & self.proven
                    self.owed.append(("promoted", engine))
                case Route(engine):
                    assert self.routed is None
                    assert engine in self.alive & self.proven
                    self.routed = engine
                case Hold():
                    self.routed = None
                case Kill(engine):
                    assert engine != self.routed
                    self.alive.remove(engine)
                    self.owed.append(("gone", engine))
                case BackOff():
                    self.owed.append(("retry",))
                case GiveUp():
                    assert not self.alive
                    self.gave_up = True

    def deliver(self, index):
        event, *arguments = self.owed.pop(index)
        if event == "ready":
            self.proven.update(arguments)
        self.do(getattr(self.policy, event)(*arguments))


@pytest.mark.parametrize("shadows", [0, 1, 3])
def test_random_histories_end_in_full_protection_or_a_reported_stop(shadows):
    endings = set()
    for seed in range(1000):
        chance, world = random.Random(seed), World(shadows)
        for _ in range(40):
            if world.alive and chance.random() < 0.2:
                world.do(world.policy.failed(chance.choice(sorted(world.alive))))
            elif world.owed:
                world.deliver(chance.randrange(len(world.owed)))
        for _ in range(100):
            if world.owed:
                world.deliver(0)
        assert not world.owed
        assert world.gave_up or (world.routed and len(world.alive) == 1 + shadows)
        endings.add(world.gave_up)
    assert endings == {True, False}
