"""What the next scheduler finds, on vLLM's real block managers."""

import pytest

from llm_recover.contract.kv import KvVerdict

pytestmark = pytest.mark.slow  # importing vLLM is

BLOCK = 16
IDLE, RUNNING, NEW = (list(range(start, start + 10 * BLOCK + 1)) for start in (0, 1000, 2000))


class Engine:
    def __init__(self, lender, verdict, blocks=100, **options):
        from harness.vllm_scheduler import NoPools, make_scheduler
        from vllm_recover.kv.takeover import Takeover

        self.scheduler = make_scheduler(blocks, BLOCK, max_num_batched_tokens=256, **options)
        self.promotion = Takeover(self.scheduler, NoPools()).keeping(0, verdict, lender)

    def run(self, prompt, tokens, steps, priority=0):
        from harness.vllm_scheduler import make_request

        name = str(self.scheduler.current_step)
        self.scheduler.add_request(make_request(name, prompt, tokens, BLOCK, priority))
        self.step(steps)

    def step(self, steps):
        from harness.vllm_scheduler import output_of

        for _ in range(steps):
            step = self.scheduler.schedule()
            sampled = {
                name: [] if self.scheduler.requests[name].is_prefill_chunk else [7]
                for name in step.num_scheduled_tokens
            }
            self.scheduler.update_from_output(step, output_of(sampled))

    def cached(self, prompt, output=0):
        from harness.vllm_scheduler import make_request

        request = make_request("resumed", prompt, 1000, BLOCK)
        request.append_output_token_ids([7] * output)
        return self.scheduler.kv_cache_manager.get_computed_blocks(request)[1]


def test_new_requests_evict_an_idle_prefix_from_its_end_before_any_running_stream(lender):
    old = Engine(lender, KvVerdict.EMPTY, blocks=27)
    old.run(RUNNING, tokens=2, steps=3)
    old.run(RUNNING, tokens=100, steps=1)  # so its blocks are the oldest, and in use again
    old.run(IDLE, tokens=2, steps=4)
    new = Engine(lender, KvVerdict.KEEP, blocks=27)
    assert new.promotion.kept_tokens == 20 * BLOCK
    new.run(NEW, tokens=100, steps=1)  # 11 blocks, of which 6 are free
    assert (new.cached(RUNNING), new.cached(IDLE)) == (10 * BLOCK, 5 * BLOCK)


@pytest.mark.parametrize(
    ("second_layer", "retention", "cached_blocks"),
    [("window", 0, 10), ("window", 4 * BLOCK, 12), ("state", 0, 10), ("state", None, 15)],
)
def test_a_stream_goes_on_from_its_last_checkpoint(lender, second_layer, retention, cached_blocks):
    options = {"layers": ("full", second_layer), "retention": retention}
    Engine(lender, KvVerdict.EMPTY, **options).run(RUNNING, tokens=1000, steps=90)
    new = Engine(lender, KvVerdict.KEEP, **options)
    assert new.promotion.kept_tokens == 15 * BLOCK
    assert new.cached(RUNNING, output=88) == cached_blocks * BLOCK


def test_blocks_of_a_request_that_was_scheduled_and_pre_empted_in_one_step_are_not_kept(lender):
    from vllm.v1.request import RequestStatus

    options = {"policy": "priority", "scheduler_reserve_full_isl": False, "blocks": 26}
    options["long_prefill_token_threshold"] = 4 * BLOCK
    long_prompt = list(range(40 * BLOCK))
    old = Engine(lender, KvVerdict.EMPTY, **options)
    old.run(long_prompt, tokens=1, steps=1, priority=1)
    old.run(NEW[:BLOCK], tokens=100, steps=2)  # its second block comes from the other's third chunk
    assert old.scheduler.requests["0"].num_preemptions == 1
    old.scheduler.finish_requests("0", RequestStatus.FINISHED_ABORTED)
    old.step(3)
    assert old.cached(long_prompt) == 23 * BLOCK  # as vLLM has it, with three that nothing wrote
    assert Engine(lender, KvVerdict.KEEP, **options).cached(long_prompt) == 20 * BLOCK


def test_blocks_that_a_connector_failed_to_load_are_not_kept(lender):
    from vllm.v1.outputs import KVConnectorOutput

    from harness.vllm_scheduler import make_request, output_of

    old = Engine(lender, KvVerdict.EMPTY)
    old.run(IDLE, tokens=2, steps=4)
    old.scheduler.add_request(make_request("loaded", NEW, 100, BLOCK))
    step = old.scheduler.schedule()
    failure = output_of({"loaded": [7]})
    failure.kv_connector_output = KVConnectorOutput(
        invalid_block_ids={step.scheduled_new_reqs[0].block_ids[0][2]}
    )
    old.scheduler.update_from_output(step, failure)
    old.step(2)
    new = Engine(lender, KvVerdict.KEEP)
    assert (new.cached(IDLE), new.cached(NEW)) == (10 * BLOCK, 0)


def test_an_engine_that_cannot_record_leaves_no_table_to_trust(lender, monkeypatch):
    from llm_recover.engine.kv.table import OTHER_PAGES

    Engine(lender, KvVerdict.EMPTY).run(RUNNING, tokens=100, steps=4)
    with monkeypatch.context() as patched:
        patched.setattr("vllm_recover.kv.takeover._obstacle", lambda config: "it cannot")
        assert Engine(lender, KvVerdict.KEEP).promotion.why_none_kept == "it cannot"
    promotion = Engine(lender, KvVerdict.KEEP).promotion
    assert (promotion.kept_tokens, promotion.why_none_kept) == (0, OTHER_PAGES)
