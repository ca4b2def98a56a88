"""Seeded requests on vLLM's real scheduler, over a device that runs behind it.

A slot holds a digest of the tokens up to its own, and a recurrent state that of all so far. The
device ends a step only when the next one reports, as a drafter or another rank may. After each call
to the scheduler the engine could die, with any part of the queued steps done. So each sealed row
must be true now, and no queued step may make it false.
"""

import random
from collections import Counter, deque

import numpy as np
from vllm.v1.request import RequestStatus

from harness.vllm_scheduler import Lender, NoPools, make_request, make_scheduler, output_of
from llm_recover.contract.kv import KvVerdict
from vllm_recover.kv.rows import NO_CHECKSUM, BlockRows
from vllm_recover.kv.takeover import Takeover

BLOCKS, BLOCK, VOCABULARY, TURNS = 40, 4, 50, 200


def digest(tokens):
    return hash(tuple(tokens))


class Device(NoPools):
    def __init__(self):
        self.slots = {}
        self.queued = deque()  # the writes of each step

    def end_steps(self, but=0):
        while len(self.queued) > but:
            self.slots |= self.queued.popleft()

    def wait_for_steps(self):
        self.end_steps()

    def start_checksums(self, blocks):
        slots = dict(self.slots)
        for writes in self.queued:
            slots |= writes
        return lambda: np.array([checksum(slots, block) for block in blocks])


def checksum(slots, block):
    return digest(slots.get((block, slot), 0) for slot in range(BLOCK)) | 1


class Run:
    """`seen` counts the rows that were checked, and what was wrong with them."""

    def __init__(self, seed, layers=("full",), steps_in_flight=2, **options):
        self.seen = Counter()
        self._chance = random.Random(seed)
        self._layers = layers
        self._steps_in_flight = steps_in_flight
        options |= {"max_num_batched_tokens": 24, "max_num_seqs": 6}
        options["async_scheduling"] = steps_in_flight > 1
        self._scheduler = make_scheduler(BLOCKS, BLOCK, layers, **options)
        self._device, lender = Device(), Lender()
        takeover = Takeover(self._scheduler, self._device)
        takeover.keeping(0, KvVerdict.EMPTY, lender)
        self._recorder, self._rows = takeover.recorder, BlockRows(lender.table)
        self._stems = [self._tokens(40) for _ in range(4)]
        self._requests, self._texts, self._text_of_hash = {}, {}, {}
        self._in_flight = deque()

    def play(self):
        for turn in range(TURNS):
            self._act_as_clients(str(turn))
            self._schedule()
            while len(self._in_flight) >= self._steps_in_flight:
                self._report()
            if not self._scheduler.has_unfinished_requests():
                self._go_idle()
        return self.seen

    def _tokens(self, count):
        return self._chance.choices(range(VOCABULARY), k=count)

    def _act_as_clients(self, name):
        chance, scheduler = self._chance, self._scheduler
        is_busy_time = int(name) % 100 < 60
        if is_busy_time and chance.random() < 0.4 and len(scheduler.requests) < 10:
            prompt = chance.choice(self._stems)[: chance.randrange(40)]
            prompt += self._tokens(chance.randrange(1, 30))
            request = make_request(
                name, prompt, chance.randrange(1, 30), BLOCK, chance.randrange(5)
            )
            self._requests[name], self._texts[name] = request, list(prompt)
            for _ in range(32):
                self._texts[name].append(digest(self._texts[name]) % VOCABULARY)
            scheduler.add_request(request)
        if scheduler.requests and chance.random() < 0.05:
            scheduler.finish_requests(
                chance.choice(list(scheduler.requests)), RequestStatus.FINISHED_ABORTED
            )
        if chance.random() < 0.01:
            scheduler.reset_prefix_cache(reset_running_requests=True)
            self.seen["resets"] += 1
            self.seen["rows that outlived a reset"] += len(self._rows.sealed())

    def _schedule(self):
        step = self._scheduler.schedule()
        self.seen["pre-emptions"] += len(step.preempted_req_ids)
        writes, sampled = {}, {}
        for name, count in step.num_scheduled_tokens.items():
            request, text = self._requests[name], self._texts[name]
            end = request.num_computed_tokens
            tables = self._scheduler.kv_cache_manager.get_block_ids(name)
            for kind, blocks in zip(self._layers, tables, strict=True):
                if kind == "state":
                    writes[blocks[(end - 1) // BLOCK], 0] = digest(text[:end])
                    continue
                for at in range(end - count, end):
                    writes[blocks[at // BLOCK], at % BLOCK] = digest(text[: at + 1])
            sampled[name] = [] if request.is_prefill_chunk else [text[end]]
        if sampled:
            self._device.queued.append(writes)
        self._in_flight.append((step, sampled))
        self._check()

    def _report(self):
        step, sampled = self._in_flight.popleft()
        if sampled:
            self._device.end_steps(but=1 + sum(bool(later) for _, later in self._in_flight))
        self._scheduler.update_from_output(step, output_of(sampled))
        self._check()

    def _go_idle(self):
        while self._in_flight:
            self._report()
        self._recorder.catch_up()
        self._check()
        self.seen["idle rows without a checksum"] += len(self._rows.sealed_without_checksum())

    def _check(self):
        for name, request in self._requests.items():
            for index, block_hash in enumerate(request.block_hashes):
                if block_hash not in self._text_of_hash:
                    self._text_of_hash[block_hash] = self._texts[name][: (index + 1) * BLOCK]
        sealed = self._rows.sealed()
        for block, group in zip(sealed.tolist(), self._rows.groups_of(sealed), strict=True):
            self._check_row(block, self._layers[group])

    def _check_row(self, block, kind):
        text = self._text_of_hash[self._rows.keys[block].tobytes()[:-4]]
        ends = [len(text)] if kind == "state" else range(len(text) - BLOCK + 1, len(text) + 1)
        wanted = {(block, slot): digest(text[:end]) for slot, end in enumerate(ends)}
        slots = self._device.slots
        self.seen[f"{kind} rows"] += 1
        self.seen["false rows"] += any(
            slots.get(slot) != value or any(slot in writes for writes in self._device.queued)
            for slot, value in wanted.items()
        )
        if (stored := self._rows.checksums[block]) != NO_CHECKSUM:
            self.seen["checksums"] += 1
            self.seen["false checksums"] += int(stored != checksum(slots, block))
