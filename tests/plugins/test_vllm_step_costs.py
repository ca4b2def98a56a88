"""A shadow verifies drafts by the first engine's timings, on vLLM's own manager."""

from types import SimpleNamespace

import msgspec
import pytest

from llm_recover.contract.plans import KvPlan

pytestmark = pytest.mark.slow  # importing vLLM is

ALONE = [(1, 0.2), (8, 0.3)], [(1, 1.0), (16, 1.5), (64, 4.0)]
BESIDE_A_PRIMARY = [(1, 0.9), (8, 1.0)], [(1, 7.0), (16, 7.1), (64, 7.2)]


@pytest.fixture
def new_runner(monkeypatch):
    from vllm.v1.worker.gpu.spec_decode import adaptive_verification

    lone_rank = SimpleNamespace(broadcast_object=lambda value, src: value)
    monkeypatch.setattr(adaptive_verification, "get_tp_group", lambda: lone_rank)

    def make():
        # Its constructor needs a device.
        manager = object.__new__(adaptive_verification.AdaptiveVerificationManager)
        manager.req_states = SimpleNamespace(max_num_reqs=8, max_num_batched_tokens=64)
        manager._cudagraph_limit = 16
        return SimpleNamespace(adaptive_verification=manager)

    return make


def tables_after(runner, timings):
    runner.adaptive_verification.set_cost_curves(*timings)
    return [table.tolist() for table in runner.adaptive_verification.cost_tables]


def test_a_shadow_keeps_the_costs_that_the_first_engine_timed(new_runner):
    from vllm_recover.rank import same_start

    first, shadow, measurements = new_runner(), new_runner(), {}
    same_start.record_step_costs(first, measurements)
    expected = tables_after(first, ALONE)
    sent = msgspec.msgpack.encode(KvPlan(available_bytes=1, blocks=1, measurements=measurements))
    same_start.inherit_step_costs(shadow, msgspec.msgpack.decode(sent, type=KvPlan).measurements)
    assert tables_after(shadow, BESIDE_A_PRIMARY) == expected
    assert tables_after(new_runner(), BESIDE_A_PRIMARY) != expected
