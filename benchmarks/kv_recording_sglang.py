"""What keeping the KV cache costs SGLang's real scheduler: recording, and adoption.

The model computes nothing here, as if a GPU ran it. So a step's time is the scheduler's alone, and
the share of recording is far above what it is of a whole step. The checksums' arithmetic would be
the GPU's too, so they are launched over one page only. All times are CPU time.
"""

import os
import random
import sys
import tempfile
import time
from array import array
from itertools import count

from harness.engines import cpu_environment
from harness.servers import ROOT

PYTHON = ROOT / ".venv-sglang" / "bin" / "python"
VOCABULARY = 512
PROMPT_TOKENS, OUTPUT_TOKENS = 1000, 500
STREAMS = 1, 16, 128
# Slots, their pages' size, and the tokens of each conversation that fills them.
POOLS = [
    (100_000, 1, 2_000),
    (1_600_000, 1, 32_000),
    (1_600_000, 1, 2_000),
    (1_600_000, 16, 2_000),
]


def start(layers, **settings):
    import torch
    import transformers
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput

    from harness.sglang_rig import Rig

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "head_dim": 2}
    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=VOCABULARY,
        num_hidden_layers=layers,
        max_position_embeddings=32768,
        **sizes,
    )
    with tempfile.TemporaryDirectory() as model:
        config.save_pretrained(model)
        rig = Rig(model, load_format="dummy", chunked_prefill_size=8192, **settings)

    def forward(input_ids, positions, batch, **_):
        return LogitsProcessorOutput(torch.zeros(batch.batch_size, VOCABULARY))

    rig.scheduler.tp_worker.model_runner.model.forward = forward
    return rig


def send(rig, number, prompt_tokens, output_tokens):
    prompt = array("B", random.Random(number).randbytes(prompt_tokens)).tolist()
    return rig.send(str(number), prompt, [], output_tokens, salt=None, logprobs=False)


class Stopwatch:
    def __init__(self):
        self.seconds = 0.0

    def time(self, owner, name):
        method = getattr(owner, name)

        def timed(*args):
            began = time.thread_time()
            method(*args)
            self.seconds += time.thread_time() - began

        setattr(owner, name, timed)


def record(rig, streams, page_size):
    from llm_recover.contract.kv import KvVerdict
    from sglang_recover.rank.kept_kv import recording, sealer

    def launch_checksums(stacks, pages):
        return block_checksums(stacks, pages[:1]).expand(len(pages))

    block_checksums, sealer.block_checksums = sealer.block_checksums, launch_checksums
    rig.keeper.take_over(0, KvVerdict.EMPTY)
    ours = Stopwatch()
    for name in ("note_checkpoint", "finish_step"):
        ours.time(recording._recorder, name)
    ours.time(recording._recorder.sealer, "withdraw")
    numbers = count()
    # They begin with different lengths, so that they end at different steps.
    lengths = [OUTPUT_TOKENS * (stream + 1) // streams for stream in range(streams)]
    requests = [send(rig, next(numbers), PROMPT_TOKENS, length) for length in lengths]

    def replace_finished():
        for stream, request in enumerate(requests):
            if request.finished():
                requests[stream] = send(rig, next(numbers), PROMPT_TOKENS, OUTPUT_TOKENS)

    def serve(steps):
        last = rig.scheduler.forward_ct + steps
        rig.serve(lambda: replace_finished() or rig.scheduler.forward_ct < last)

    serve(OUTPUT_TOKENS)
    ours.seconds = 0
    steps = 4 * OUTPUT_TOKENS
    began = time.thread_time()
    serve(steps)
    whole = time.thread_time() - began
    print(
        f"80 layers, pages of {page_size}, {streams} streams: "
        f"{ours.seconds / steps * 1e6:.0f} µs of a step of {whole / steps * 1e6:.0f} µs, "
        f"{ours.seconds / whole:.1%}"
    )


def measure_recording(page_size):
    from harness.sglang_rig import in_child

    settings = {"max_total_tokens": 240_000, "max_running_requests": 256, "context_length": 2048}
    rig = start(layers=80, page_size=page_size, **settings)
    for streams in STREAMS:
        assert in_child(record, rig, streams, page_size) == 0


def fill(rig, slots, tokens):
    """With its pages in no order, as after hours of service."""
    import torch

    from llm_recover.contract.kv import KvVerdict

    rig.keeper.take_over(0, KvVerdict.EMPTY)
    allocator = rig.scheduler.token_to_kv_pool_allocator
    allocator.free_pages = allocator.free_pages[torch.randperm(len(allocator.free_pages))]
    for number in range(slots // tokens):
        request = send(rig, number, tokens, 1)
        rig.serve(lambda request=request: not request.finished())
    rig.scheduler.on_idle()


def adopt(rig, about):
    from llm_recover.contract.kv import KvVerdict

    began = time.thread_time()
    promotion = rig.keeper.take_over(0, KvVerdict.KEEP)
    seconds = time.thread_time() - began
    print(f"{about}: {promotion.kept_tokens:,} tokens mapped and adopted in {seconds * 1e3:.0f} ms")


def measure_adoption(slots, page_size, tokens):
    from harness.sglang_rig import in_child

    settings = {"max_total_tokens": slots + 1024, "max_running_requests": 8}
    rig = start(layers=2, page_size=page_size, **settings)
    assert in_child(fill, rig, slots, tokens) == 0
    about = f"pages of {page_size}, conversations of {tokens:,} tokens"
    assert in_child(adopt, rig, about) == 0


def main():
    if sys.executable != str(PYTHON):
        os.execve(PYTHON, [PYTHON, "-m", __spec__.name], cpu_environment())
    from harness.sglang_rig import in_child

    for page_size in (1, 64):
        assert in_child(measure_recording, page_size) == 0
    for pool in POOLS:
        assert in_child(measure_adoption, *pool) == 0


if __name__ == "__main__":
    main()
