"""python -m tests.kv.vllm.lives MODEL DIRECTORY CASE=LIVES ...

Each life is a fork of one tiny engine. It takes the KV cache over, resumes the streams of the life
before, and serves from a pool that is always full until it is killed: at a seeded line, or after a
seeded time. Each of its tokens is compared with a run that shared no cache, and a case ends with
the first life that differs. The counts of each case go to DIRECTORY/counts.json.
"""

import gc
import itertools
import json
import mmap
import os
import random
import signal
import sys
import traceback
from pathlib import Path

import numpy as np
import torch

from harness.vllm_scheduler import Lender
from llm_recover.contract.kv import KvVerdict
from llm_recover.engine.kv.table import KvTable
from tests.kv.vllm.tiny_engine import VOCABULARY, TinyEngine
from vllm_recover.kv import adoption, checksummer, rows
from vllm_recover.kv.recorder import Recorder
from vllm_recover.kv.takeover import Takeover

STREAMS, TOKENS, TOLERANCE = 6, 16, 1e-3
COUNTS = (
    *("tokens", "wrong tokens", "wrong log-probabilities", "resumed tokens", "of which cached"),
    *("kills", "kills in an adoption", "kept after a scribble", "NaNs after an adoption"),
)
TRACED = ("vllm_recover.", "llm_recover.engine.kv", "vllm.v1.core.block_pool")
LINES_OF_AN_ADOPTION, LINES_OF_A_LIFE, SECONDS_OF_A_LIFE = 250, 12_000, 0.3
MOST_STEPS = 2000


def seal_when_scheduled(recorder, begin_step=Recorder._begin_step):
    step = begin_step(recorder)
    recorder._seal(recorder._in_flight[-1] if recorder._in_flight else [])
    return step


# For each invariant, what to replace in order to break it.
BREAKS = {
    "publish late": (Recorder, "_begin_step", seal_when_scheduled),
    "withdraw early": (Recorder, "_withdraw", lambda recorder, *entry: recorder._pop(*entry)),
    "the same pages": (KvTable, "is_about", lambda table, pools: True),
    "the same keys": (rows.BlockRows, "restore_first_hash", lambda rows: None),
    "the verdict": (adoption, "discard_damage", lambda rows, pools: None),
}


def make_prompts():
    chance = random.Random(0)
    stems = [chance.choices(range(VOCABULARY), k=160) for _ in range(4)]
    return [
        chance.choice(stems)[: chance.randrange(160)]
        + chance.choices(range(VOCABULARY), k=chance.randrange(5, 90))
        for _ in range(9)
    ]


PROMPTS = make_prompts()


def shared(shape, dtype=np.int64):
    memory = mmap.mmap(-1, int(np.prod(shape)) * np.dtype(dtype).itemsize)
    return np.frombuffer(memory, dtype).reshape(shape)


def fork(function, *args):
    if pid := os.fork():
        return pid
    try:
        function(*args)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def die_at_line(number):
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if frame.f_globals.get("__name__", "").startswith(TRACED) else None

    sys.settrace(trace)


class Reference:
    def __init__(self, engine):
        self.tokens = shared((len(PROMPTS), TOKENS))
        self.logprobs = shared((len(PROMPTS), TOKENS), np.float64)
        assert exit_code(fork(self._compute, engine)) == 0

    def _compute(self, engine):
        for number, prompt in enumerate(PROMPTS):
            engine.add(str(number), prompt, [], TOKENS, salt=f"alone {number}")
        done = [0] * len(PROMPTS)
        for _ in range(MOST_STEPS):
            for name, token, logprob in engine.step():
                number = int(name)
                self.tokens[number, done[number]] = token
                self.logprobs[number, done[number]] = logprob
                done[number] += 1
            if min(done) == TOKENS:
                return
        raise AssertionError("the reference did not end")


class Replica:
    """Plays the supervisor and the gateway. What it has in `shared` outlives each fork."""

    def __init__(self, engine, reference, case):
        self._engine, self._reference, self._case = engine, reference, case
        self._counts = {name: shared(1) for name in COUNTS}
        self._journals = shared((STREAMS, 3))  # a prompt's number, its salt, the tokens delivered
        self._journals[:, 0] = range(STREAMS)
        self._is_promoted = shared(1)
        self._verdict = KvVerdict.EMPTY
        self._lender = Lender()
        self._lender(engine.scheduler.kv_cache_manager.block_pool.num_gpu_blocks, rows.columns())

    def run(self, lives):
        for seed in range(lives):
            self._counts["kills"] += 1
            self._is_promoted[0] = False
            assert exit_code(fork(self._live, seed)) in (-signal.SIGKILL, -signal.SIGPROF), seed
            if self._is_promoted[0]:
                self._verdict = KvVerdict.KEEP
            else:
                self._counts["kills in an adoption"] += 1
            if self._counts["wrong log-probabilities"]:
                break
            self._do_harm(seed)
            if seed % 100 == 99:
                print(self._case, self._so_far(), flush=True)
        return self._so_far()

    def _so_far(self):
        return {name: int(count[0]) for name, count in self._counts.items()}

    def _do_harm(self, seed):
        chance, pool = random.Random(-seed), self._engine.pool.view(torch.float32)
        if seed % 5 == 2:  # as a faulty kernel would
            for value in (9, 9, torch.nan, torch.nan):
                pool[chance.randrange(len(pool) - 256) :][:256] = value
            self._verdict = max(self._verdict, KvVerdict.VERIFY)
        elif seed % 20 == 9:
            pool.fill_(torch.nan)
            self._engine.pages_id += 1
        elif seed % 50 == 29:
            pool.fill_(torch.nan)
            self._verdict = KvVerdict.EMPTY

    def _live(self, seed):
        chance = random.Random(seed)
        if self._case in BREAKS:
            setattr(*BREAKS[self._case])
        self._engine.become_another_process()
        predecessor = self._leave_a_predecessor() if self._case == "the fence" else None
        if seed % 2 == 0 and self._case == "also at times":  # every other case repeats itself
            signal.setitimer(signal.ITIMER_PROF, chance.uniform(0.001, SECONDS_OF_A_LIFE))
        else:
            die_at_line(
                chance.randrange(LINES_OF_AN_ADOPTION if seed % 4 == 3 else LINES_OF_A_LIFE)
            )
        self._take_over()
        self._serve(chance, predecessor)

    def _take_over(self):
        takeover = Takeover(self._engine.scheduler, self._engine.pools)
        promotion = takeover.keeping(0, self._verdict, self._lender)
        self._is_promoted[0] = True
        self._counts["NaNs after an adoption"] += int(
            self._engine.pool.view(torch.float32).isnan().sum()
        )
        if self._verdict is KvVerdict.VERIFY:
            self._counts["kept after a scribble"] += promotion.kept_tokens

    def _leave_a_predecessor(self):
        """It has adopted the cache too, and takes some steps when the result is called."""
        adopted, wake = os.pipe(), os.pipe()

        def linger():
            os.close(wake[1])
            self._take_over()
            os.write(adopted[1], b".")
            if os.read(wake[0], 1):
                self._engine.add("stale", PROMPTS[0][::-1], [], TOKENS, salt="stale")
                self._engine.step()

        pid = fork(linger)
        os.close(adopted[1])
        os.read(adopted[0], 1)
        return lambda: os.write(wake[1], b".") and exit_code(pid)

    def _serve(self, chance, predecessor):
        self._streams, self._resumed, self._diverged = {}, {}, set()
        for stream in range(STREAMS):
            self._send(stream)
        for step in range(MOST_STEPS):
            if predecessor and step == 2:
                predecessor()
            for name, token, logprob in self._engine.step():
                self._deliver(name, token, logprob, chance)

    def _send(self, stream):
        number, salt, done = self._journals[stream].tolist()
        name = str(len(self._streams))
        self._streams[name] = stream
        if done:
            self._resumed[name] = len(PROMPTS[number]) + done
        output = self._reference.tokens[number, :done].tolist()
        self._engine.add(name, PROMPTS[number], output, TOKENS, f"salt {salt}")

    def _deliver(self, name, token, logprob, chance):
        stream, counts = self._streams[name], self._counts
        number, _, done = self._journals[stream]
        if name in self._resumed:
            counts["resumed tokens"] += self._resumed.pop(name)
            counts["of which cached"] += self._engine.cached_tokens[name]
        if name not in self._diverged:
            error = abs(logprob - self._reference.logprobs[number, done])
            counts["tokens"] += 1
            counts["wrong log-probabilities"] += not error < TOLERANCE
            if token != self._reference.tokens[number, done]:
                counts["wrong tokens"] += 1
                self._diverged.add(name)
        if done + 1 < TOKENS:
            self._journals[stream, 2] += 1
        else:
            self._journals[stream] = chance.randrange(len(PROMPTS)), chance.randrange(2), 0
            self._send(stream)


def main(model, directory, *cases):
    engine = TinyEngine(model, Path(directory, "model"))
    checksummer._BATCH_STEPS = 3  # a life is short
    gc.freeze()  # or each fork would copy the heap
    reference = Reference(engine)
    counts = {}
    for case, _, lives in (argument.partition("=") for argument in cases):
        counts[case] = Replica(engine, reference, case).run(int(lives))
        print(case, counts[case], flush=True)
    Path(directory, "counts.json").write_text(json.dumps(counts))


if __name__ == "__main__":
    with torch.inference_mode():
        main(*sys.argv[1:])
