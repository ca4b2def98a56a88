"""A kill for each length of context and each number of streams, on a tiny seeded model."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.kept_kv import streams
from benchmarks.kept_kv.results import Cell
from benchmarks.measures.setup import Setup
from benchmarks.measures.timing import say, settle
from benchmarks.pause import uncached_prompt
from harness.checkpoints import write_llama
from harness.engines import EngineKind, Protected
from harness.snapshots import why_no_snapshots

_MOST_ANSWER_TOKENS = 1000  # the first stream runs on while the others are prefilled
_SPARE_TOKENS = 32  # an engine keeps a few of its context free
_TOKEN_BYTES = 2048  # of the model's KV cache


@dataclass(frozen=True)
class Grid:
    contexts: Sequence[int]
    streams: Sequence[int]

    def measure(self, kind: EngineKind, keep_kv: bool, directory: Path) -> Iterator[Cell]:
        setup = self._setup(kind, directory).with_flags(f"--recover-keep-kv={keep_kv:d}")
        with setup.protected(shadows=1, snapshots=setup.can_snapshot) as replica:
            if setup.can_snapshot:
                replica.wait_for_snapshot()
            for count, context in itertools.product(self.streams, self.contexts):
                yield _measure_cell(replica, keep_kv, count, context)

    def _setup(self, kind: EngineKind, directory: Path) -> Setup:
        obstacle = why_no_snapshots()
        if obstacle:
            say(f"Each kill costs a full start, because {obstacle}")
        length = max(self.contexts) + _MOST_ANSWER_TOKENS + _SPARE_TOKENS
        most = max(self.streams)
        kv_tokens = (most + 1) * length
        model = directory / "model"
        write_llama(model, context=length)
        sizes = {
            "vllm": {
                "--max-model-len": length,
                "--max-num-seqs": most,
                "--kv-cache-memory-bytes": kv_tokens * _TOKEN_BYTES,
            },
            "sglang": {
                "--context-length": length,
                "--max-running-requests": most,
                "--max-total-tokens": kv_tokens,
            },
        }
        flags = [f"{name}={value}" for name, value in sizes[kind.name].items()]
        return Setup(kind, model, (*kind.cpu_flags, *flags), directory, not obstacle)


def _measure_cell(replica: Protected, keep_kv: bool, count: int, context: int) -> Cell:
    """The prompts are prefilled first, so that their streams begin together."""
    prompts = [uncached_prompt(context) for _ in range(count)]
    as_at_kill = [prompt + uncached_prompt(streams.TOKENS_UNTIL_KILL) for prompt in prompts]
    replica.wait_for("parked", interval=0.25)
    settle()
    prefill = streams.seconds_to_first_tokens(replica, as_at_kill)
    tails = streams.seconds_to_first_tokens(replica, as_at_kill)  # all whole blocks are cached now
    requests = [replica.request(prompt, _MOST_ANSWER_TOKENS, logprobs=1) for prompt in prompts]
    killed = streams.kill_under(replica, requests)
    return Cell(
        keep_kv, count, context, prefill, tails, killed.decode_step, killed.pause, killed.recovery
    )
