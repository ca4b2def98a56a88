"""The pure recovery policy."""

import random
from collections import Counter

import pytest

from llm_recover.policy.actions import (
    BackOff,
    Capture,
    Discard,
    GiveUp,
    Hold,
    Kill,
    Promote,
    Route,
    Start,
    Verify,
)
from llm_recover.policy.rules import MAX_BACKOFF_SECONDS, Policy


def serving(shadows, has_snapshot=False):
    policy = Policy(shadows)
    policy.begin()
    for number in range(shadows + 1):
        policy.ready(f"e{number + 1}")
    policy.has_snapshot = has_snapshot
    return policy


def test_the_old_engine_is_cut_off_and_killed_before_a_promotion():
    policy = serving(shadows=1)
    assert policy.failed("e1") == [Hold(), Kill("e1"), Promote("e2")]
    assert policy.failed("e1") == []
    assert policy.promoted("e2") == [Route("e2", "shadow")]
    assert policy.gone("e1") == [Start("e3", "gms", beside_primary=True)]


def test_each_rung_is_tried_once():
    policy = serving(shadows=1, has_snapshot=True)
    policy.failed("e1")
    assert policy.failed("e2") == [Kill("e2"), Start("e3", "snapshot")]
    assert policy.failed("e3") == [Kill("e3"), Start("e4", "gms")]
    assert policy.failed("e4") == [Kill("e4")]
    assert policy.gone("e1") + policy.gone("e2") + policy.gone("e3") == []
    assert policy.gone("e4") == [Start("e5", "cold")]
    assert policy.failed("e5") == [Kill("e5"), GiveUp("rungs")]


def test_a_shadow_that_dies_with_its_primary_costs_no_rung():
    policy = serving(shadows=1)
    policy.failed("e2")
    policy.gone("e2")
    policy.failed("e1")
    assert policy.failed("e3") == [Kill("e3"), Start("e4", "gms")]


def test_shadows_that_cannot_start_back_off():
    policy = Policy(shadows=1)
    policy.begin()
    policy.ready("e1")
    delays = []
    for number in range(2, 14):
        _, backoff = policy.failed(f"e{number}")
        delays.append(backoff.seconds)
        assert policy.gone(f"e{number}") == []
        assert policy.retry() == [Start(f"e{number + 1}", "gms", beside_primary=True)]
    assert delays[:3] + delays[-1:] == [1, 2, 4, MAX_BACKOFF_SECONDS]


@pytest.mark.parametrize("answers", [False, True])
def test_engines_that_die_before_any_answer_back_off_and_then_end_the_replica(answers):
    world = World(shadows=0, snapshots=False)
    for _ in range(20):
        world.settle()
        if not world.ending:
            if answers:
                world.policy.answered()
            world.do(world.policy.failed(world.routed))
    expected = ([], None) if answers else ([1, 2, 4, 8, 16], "crashes")
    assert (world.delays, world.ending) == expected


def test_in_doubt_a_promoted_engine_gets_traffic_only_after_the_verification():
    policy = serving(shadows=1)
    policy.failed("e1")
    assert policy.doubt() == []
    assert policy.promoted("e2") == [Verify("e2")]
    assert policy.verified("e2", intact=True) == [Route("e2", "shadow")]


def test_invalid_weights_take_every_engine_and_are_rebuilt_by_snapshot():
    policy = serving(shadows=1, has_snapshot=True)
    assert policy.invalidate() == [Hold(), Kill("e1"), Kill("e2")]
    assert policy.gone("e1") == []
    assert policy.gone("e2") == [Discard(), Start("e3", "snapshot")]


def test_evidence_that_comes_before_a_verification_begins_needs_no_second_one():
    policy = serving(shadows=1)
    assert policy.doubt() + policy.doubt() == [Verify("e2")]
    policy.verifying("e2")
    assert policy.verified("e2", intact=True) == []
    assert policy.doubt() == [Verify("e2")]
    policy.verifying("e2")
    policy.doubt()
    assert policy.verified("e2", intact=True) == [Verify("e2")]


def test_a_degraded_gpu_casts_doubt_only_on_weights_that_have_served():
    policy = Policy(shadows=0)
    policy.begin()
    assert policy.degraded() + policy.ready("e1") == [Route("e1", None)]
    assert policy.degraded() == [Verify("e1")]
    policy.invalidate()
    policy.gone("e1")
    assert policy.degraded() + policy.ready("e2") == [Promote("e2")]


@pytest.mark.parametrize(
    ("history", "runs_loader"),
    [
        ("other other other", False),
        ("rebuild rebuild", True),
        ("canary canary", True),
        ("rebuild other rebuild", True),
        ("rebuild parks rebuild", False),
        ("rebuild rebuild parks other parks other", True),
        ("rebuild rebuild other other", False),
    ],
)
def test_only_failures_that_the_attach_can_explain_change_its_way(history, runs_loader):
    policy = Policy(shadows=1)
    policy.begin()
    *_, start = policy.ready("e1")
    for outcome in history.split():
        if outcome == "canary":
            policy.doubt(rejected=start.engine, by_rebuild=True)
            policy.verified(start.engine, intact=True)
        elif outcome == "parks":
            policy.ready(start.engine)
        policy.failed(start.engine, by_rebuild=outcome == "rebuild")
        (start,) = policy.gone(start.engine) + policy.retry()
    assert start.run_loader == runs_loader


class World:
    """Does what the policy says, and keeps the events that it owes the policy.

    It knows the truth: the weights are suspect from the moment of any evidence against them until
    a verification that began later has passed, or until they are replaced.
    """

    def __init__(self, shadows, snapshots, stored=False):
        self.shadows, self.snapshots = shadows, snapshots
        self.policy = Policy(shadows, has_snapshot=snapshots and stored)
        self.alive, self.dying, self.proven, self.owed = set(), set(), set(), []
        self.routed = self.ending = None
        self.evidence = self.cleared = 0
        self.is_corrupt = self.is_invalid = self.needs_reset = self.is_empty = False
        self.delays, self.seen = [], Counter()
        self.do(self.policy.begin())

    def do(self, actions):
        for action in actions:
            assert not self.ending
            self.seen[getattr(action, "rung", None) or type(action).__name__] += 1
            match action:
                case Start(engine, source):
                    assert not self.is_invalid
                    assert not self.needs_reset
                    assert not (source == "gms" and self.is_empty)
                    assert source != "snapshot" or self.policy.has_snapshot
                    if source == "cold":
                        self.replace_weights()
                    self.alive.add(engine)
                    self.owed.append(("ready", engine))
                case Promote(engine):
                    assert self.routed is None
                    assert engine in self.alive & self.proven
                    self.owed.append(("promoted", engine))
                case Route(engine):
                    assert self.routed is None, "two engines serve"
                    assert engine in self.alive & self.proven
                    assert self.evidence == self.cleared, "suspect weights"
                    assert not self.is_invalid
                    self.routed, self.is_empty = engine, False
                case Hold():
                    self.routed = None
                case Kill(engine):
                    assert engine != self.routed
                    self.alive.remove(engine)
                    self.dying.add(engine)
                    self.owed.append(("gone", engine))
                case Capture(engine):
                    assert engine != self.routed
                    assert self.evidence == self.cleared
                    self.proven.remove(engine)
                    self.owed += [("ready", engine), ("captured", engine)]
                case Verify(engine):
                    assert engine in self.alive
                    self.owed.append(("verifying", engine))
                case Discard():
                    self.replace_weights()
                    self.is_invalid, self.is_empty = False, True
                case BackOff(seconds):
                    self.delays.append(seconds)
                    self.owed = [event for event in self.owed if event != ("retry",)] + [("retry",)]
                case GiveUp(because):
                    assert not self.alive
                    assert not self.is_invalid, "corrupt weights stay in GMS"
                    self.ending = because

    def replace_weights(self):
        assert not self.alive | self.dying
        self.cleared, self.is_corrupt = self.evidence, False

    def invalidate(self, actions):
        self.is_invalid = True
        self.do(actions)
        assert self.routed is None

    def deliver(self, index):
        policy = self.policy
        match self.owed.pop(index):
            case ("ready", engine):
                self.proven.add(engine)
                self.do(policy.ready(engine))
            case ("captured", engine):
                if ("ready", engine) in self.owed:
                    self.deliver(self.owed.index(("ready", engine)))
                self.do(policy.captured(engine in self.alive))
            case ("verifying", engine):
                policy.verifying(engine)
                self.owed.append(("verified", engine, self.evidence))
            case ("verified", engine, evidence) if engine in self.alive and self.is_corrupt:
                self.invalidate(policy.verified(engine, intact=False))
            case ("verified", engine, evidence):
                if engine in self.alive:
                    self.cleared = evidence
                self.do(policy.verified(engine, intact=True))
            case ("gone", engine):
                self.dying.remove(engine)
                self.do(policy.gone(engine))
            case (event, *arguments):
                self.do(getattr(policy, event)(*arguments))

    def disturb(self, chance):
        policy, roll = self.policy, chance.random()
        if roll < 0.55 and self.alive:
            self.do(policy.failed(chance.choice(sorted(self.alive))))
        elif roll < 0.7:
            self.evidence += 1
            self.is_corrupt |= chance.random() < 0.3
            starting = [event for event in self.owed if event[0] == "ready"]
            if starting and chance.random() < 0.5:  # it fails the canary instead
                self.owed.remove(starting[0])
                self.do(policy.doubt(rejected=starting[0][1]))
            else:
                self.do(policy.doubt())
        elif roll < 0.76:
            needs_reset = chance.random() < 0.2
            self.needs_reset |= needs_reset
            self.invalidate(policy.invalidate(needs_reset))
        elif roll < 0.9 and self.snapshots:
            self.do(policy.want_snapshot())
        elif self.routed:
            policy.answered()

    def settle(self):
        for _ in range(200):
            if self.owed:
                self.deliver(0)
        assert not self.owed


def live_through(seeds):
    seen = Counter()
    for seed in seeds:
        chance = random.Random(seed)
        world = World(chance.choice([0, 1, 1, 3]), chance.random() < 0.6, chance.random() < 0.5)
        unrest = chance.choice([0.1, 0.2, 0.4])
        for _ in range(40):
            if world.ending:
                break
            if chance.random() < unrest or not world.owed:
                world.disturb(chance)
            else:
                world.deliver(chance.randrange(len(world.owed)))
        world.settle()
        if not world.ending:
            assert world.routed, seed
            assert len(world.alive) == 1 + world.shadows, seed
            assert (world.evidence, world.needs_reset) == (world.cleared, False), seed
        seen += world.seen + Counter([world.ending or "serving"])
    rungs, endings = {"shadow", "snapshot", "gms", "cold"}, {"serving", "rungs", "reset"}
    assert seen.keys() >= rungs | endings | {"Capture", "Verify", "Discard"}


def test_random_histories_end_in_full_protection_or_a_reported_stop():
    live_through(range(2000))


@pytest.mark.slow
def test_a_hundred_thousand_more():
    live_through(range(2000, 102_000))
