"""Seeded histories of the real replica, which must catch faults that are planted in its code."""

import inspect
import logging

import pytest

from llm_recover.contract.plans import RUNGS
from llm_recover.supervisor import host, replica
from tests.policy.world.history import live_through

# A sleep of less than the virtual clock's microsecond ends at once, which is as good.
pytestmark = pytest.mark.filterwarnings("ignore::async_solipsism.ResolutionWarning")


@pytest.fixture(autouse=True)
def quiet():
    logging.disable(logging.CRITICAL)
    yield
    logging.disable(logging.NOTSET)


def assert_sound(seeds, directory):
    seen = set()
    for seed in seeds:
        broken_rules, happened = live_through(seed, replica.Replica, directory)
        assert not broken_rules, f"seed {seed}"
        seen |= happened
    assert seen >= {*RUNGS, "exit", "hang", "device", "planned", "serving", "kept"}
    assert seen >= {"reloaded", "the old command serves on"}
    assert any("no engine can serve" in word for word in seen)
    assert any("needs a reset" in word for word in seen)


def test_histories_end_in_full_protection_or_a_reported_stop(tmp_path):
    assert_sound(range(300), tmp_path)


@pytest.mark.slow
def test_thousands_more(tmp_path):
    assert_sound(range(300, 5000), tmp_path)


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_a_hundred_thousand_in_all(tmp_path):
    assert_sound(range(5000, 100_000), tmp_path)


@pytest.mark.parametrize(
    ("right", "wrong", "broken_rule"),
    [
        pytest.param(
            "self.gateway.switch.hold()",
            "pass",
            "requests still wait for the old engine",
            id="the old engine is not cut off",
        ),
        pytest.param(
            "status = await engine.destroy()",
            "status = self._tasks.spawn(engine.destroy())",
            "a shadow started in a dead engine's memory",
            id="an engine counts as gone before it has exited",
        ),
        pytest.param(
            "self.baseline.canary_mismatch(ready)",
            "None",
            "traffic went to an engine with a wrong canary",
            id="the canary is not compared",
        ),
        pytest.param(
            "await self.client_state.settings.give_to_promoted(engine)",
            "pass",
            "a setting was lost",
            id="a promotion leaves out the settings",
        ),
        pytest.param(
            "spawn(self.launcher.gms.discard(corrupt_devices))",
            "pass",
            "traffic went to suspect weights",
            id="lost weights are not discarded",
        ),
        pytest.param(
            "spawn(self.integrity.verify(self.engines[engine]), engine)",
            "self._tasks.later(engine, 0, lambda: [self.report(event) for event in "
            "(events.VerificationBegan(engine), events.Verified(engine, None))])",
            "corrupt weights serve on",
            id="a verification is reported and not made",
        ),
        pytest.param(
            "await self.kv.fence.wait()",
            "True",
            "two engines may write to one KV cache",
            id="nothing is fenced",
        ),
        pytest.param(
            "_take_over(engine, promote.kv_verdict)",
            "_take_over(engine, KvVerdict.KEEP)",
            "a KV cache was kept unverified after a fault",
            id="the KV cache is always kept",
        ),
    ],
)
def test_a_planted_fault_is_caught(right, wrong, broken_rule, tmp_path):
    source = inspect.getsource(host) + inspect.getsource(replica)
    source = source.replace(f"from {host.__name__} import Host\n", "")
    assert source.count(right) == 1
    faulty = {"__name__": replica.__name__}
    exec(source.replace(right, wrong), faulty)
    histories = (live_through(seed, faulty["Replica"], tmp_path) for seed in range(300))
    assert any(broken_rule in broken_rules for broken_rules, _ in histories)
