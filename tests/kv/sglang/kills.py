"""Kills SGLang's real scheduler again and again, over a small pool that is always full.

Each life is a forked child. It adopts the cache, resumes the streams, and dies at a random time or
at a random line of ours. Each token and log-probability is compared with a run that shared no
cache. Usage: DIRECTORY SETUP:FLAW:LIVES ..., which prints one line of JSON for each argument.
"""

import gc
import itertools
import json
import mmap
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import torch

from harness.sglang_rig import in_child
from llm_recover.contract.kv import KvVerdict
from sglang_recover.rank.kept_kv import recorder
from tests.kv.sglang import flaws, setups
from tests.kv.sglang.models import VOCABULARY

STREAMS = 5
LENGTH = 56
TOLERANCE = 1e-3
# Another batch can tip a key's rounding to 8 bits. With nothing kept, that gives 0.02 too.
FP8_TOLERANCE = 0.05
COUNTS = "tokens", "wrong", "crashes", "resumed", "cached", "shared", "unfinished adoptions"
TRACED = "sglang_recover.rank.kept_kv", "llm_recover.engine.kv"


def make_prompts():
    """Many begin alike, so that the tree has branches."""
    generator = random.Random(0)
    stems = [generator.choices(range(VOCABULARY), k=120) for _ in range(3)]
    return [
        generator.choice(stems)[: generator.randrange(120)]
        + generator.choices(range(VOCABULARY), k=generator.randrange(5, 70))
        for _ in range(12)
    ]


PROMPTS = make_prompts()


def shared(*shape, kind=np.int64):
    memory = mmap.mmap(-1, int(np.prod(shape)) * np.dtype(kind).itemsize)
    return np.frombuffer(memory, kind).reshape(shape)


def die_at_line(number):
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if frame.f_globals.get("__name__", "").startswith(TRACED) else None

    sys.settrace(trace)


class Reference:
    def __init__(self, rig):
        self.tokens = shared(len(PROMPTS), LENGTH)
        self.logprobs = shared(len(PROMPTS), LENGTH, kind=np.float64)
        assert in_child(self._compute, rig) == 0

    def _compute(self, rig):
        rig.keeper.take_over(0, KvVerdict.EMPTY)
        requests = [
            rig.send(str(number), prompt, [], LENGTH, f"alone {number}")
            for number, prompt in enumerate(PROMPTS)
        ]
        rig.serve(lambda: not all(request.finished() for request in requests))
        self.tokens[:] = [request.output_ids for request in requests]
        self.logprobs[:] = [request.logprob.output_token_logprobs_val for request in requests]


class Series:
    """What outlives the lives: the gateway's journals, the policy's verdict, and the counts."""

    def __init__(self, rig, reference, flaw):
        self.rig = rig
        self.reference = reference
        self.flaw = flaw
        self.journals = shared(STREAMS, 3)  # a prompt's number, its salt, the tokens delivered
        self.journals[:, 0] = self.journals[:, 1] = range(STREAMS)
        self.verdict = shared(1)
        self.verdict[0] = KvVerdict.EMPTY
        self.counts = dict(zip(COUNTS, shared(len(COUNTS), 1), strict=True))

    def run(self, lives):
        """It stops at the first error."""
        for seed in range(lives):
            ending = in_child(Life(self, seed).live)
            self.counts["crashes"] += ending not in (-signal.SIGKILL, -signal.SIGPROF)
            if self.counts["wrong"] or self.counts["crashes"]:
                break
        return {"lives": seed + 1} | {name: int(count[0]) for name, count in self.counts.items()}


class Life:
    def __init__(self, series, seed):
        self.series = series
        self.seed = seed
        self.rig = series.rig
        self.is_private = series.rig.scheduler.tree_cache.disable
        self.requests = {}
        self.not_yet_counted = {}
        self.names = map(str, itertools.count())

    def live(self):
        random.seed(self.seed)
        flaws.delay_the_device()
        flaws.FLAWS[self.series.flaw](self.rig)
        if self.seed % 8 == 3:
            die_at_line(random.randrange(1200))
        self.take_over()
        if self.seed % 8 in (1, 5):
            die_at_line(random.randrange(4000))
        signal.setitimer(signal.ITIMER_PROF, random.uniform(0.001, 0.2))  # as abrupt as SIGKILL
        if self.seed % 16 == 6:
            assert self.rig.scheduler.flush_cache()
        for stream in range(STREAMS):
            self.send(stream)
        self.rig.serve(self.deliver)

    def take_over(self):
        series = self.series
        series.counts["unfinished adoptions"] += 1
        self.rig.keeper.take_over(0, KvVerdict(series.verdict[0]))
        series.counts["unfinished adoptions"] -= 1
        series.verdict[0] = KvVerdict.KEEP
        # SGLang's own check that each slot is either free or in the tree.
        self.rig.scheduler.on_idle()
        if self.seed % 8 == 2:
            series.verdict[0] = KvVerdict.VERIFY
            flaws.scribble(self.rig)
            os.kill(os.getpid(), signal.SIGKILL)

    def send(self, stream):
        number, salt, delivered = self.series.journals[stream].tolist()
        output = self.series.reference.tokens[number, :delivered].tolist()
        if self.is_private and not delivered:  # as `sglang_recover.server.salts` does
            salt = self.series.journals[stream, 1] = random.getrandbits(60)
        name = next(self.names)
        self.requests[stream] = self.rig.send(name, PROMPTS[number], output, LENGTH, f"s{salt}")
        self.not_yet_counted[stream] = delivered

    def deliver(self):
        for stream, request in list(self.requests.items()):
            number, _, delivered = self.series.journals[stream].tolist()
            if len(request.output_ids) == delivered:
                continue
            self.count_hit(stream, request)
            self.compare(request, number, delivered)
            if request.finished():
                self.series.journals[stream] = random.randrange(len(PROMPTS)), self.seed % 2, 0
                self.send(stream)
            else:
                self.series.journals[stream, 2] = len(request.output_ids)
        return True

    def count_hit(self, stream, request):
        counts = self.series.counts
        earlier_output = self.not_yet_counted.pop(stream, None)
        if earlier_output:
            counts["resumed"] += len(request.origin_input_ids) + earlier_output
            counts["cached"] += request.cached_tokens
        elif earlier_output == 0:
            counts["shared"] += request.cached_tokens

    def compare(self, request, number, delivered):
        reference = self.series.reference
        is_fp8 = self.rig.scheduler.tp_worker.model_runner.kv_cache_dtype.itemsize == 1
        tolerance = FP8_TOLERANCE if is_fp8 else TOLERANCE
        for at in range(delivered, len(request.output_ids)):
            error = request.logprob.output_token_logprobs_val[at] - reference.logprobs[number, at]
            is_right = request.output_ids[at] == reference.tokens[number, at]
            self.series.counts["tokens"] += 1
            self.series.counts["wrong"] += not (is_right and abs(error) < tolerance)


def run_setup(directory, name, cases):
    rig = setups.SETUPS[name](directory / name)
    gc.freeze()  # or each child would copy the heap
    reference = Reference(rig)
    for _, flaw, lives in cases:
        counts = Series(rig, reference, flaw).run(int(lives))
        print(json.dumps({"setup": name, "flaw": flaw} | counts), flush=True)


def main():
    torch.set_num_threads(1)
    recorder.STEPS_BETWEEN_ROUNDS = 6  # a life is short
    directory, *arguments = sys.argv[1:]
    cases = [argument.split(":") for argument in arguments]
    failures = [
        in_child(run_setup, Path(directory), name, list(its_cases))
        for name, its_cases in itertools.groupby(cases, key=lambda case: case[0])
    ]
    sys.exit(any(failures))


if __name__ == "__main__":
    main()
