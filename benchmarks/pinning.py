"""What pinning a replica's inputs adds to a start, against the start in the same run.

Runs on the CPU. Exits with status 1 if a target is missed. Run nothing else meanwhile.
"""

import argparse
import asyncio
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import transformers

from harness import engines
from llm_recover.contract import loaded
from llm_recover.contract.pins import Hub, Input
from llm_recover.inputs import pinning
from llm_recover.system.units import format_bytes
from tests.support import hub

MOST_SHARE = 0.02
RUNS = 5


def seconds_of(work):
    samples = []
    for _ in range(RUNS):
        began = time.perf_counter()
        work()
        samples.append(time.perf_counter() - began)
    return median(samples)


def pin(source, environment):
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(pinning.pin(source, Path(folder), environment))


def start_and_promotion_seconds(kind, directory):
    with engines.Protected(kind, directory, *kind.cpu_flags, via=kind.supervisor) as replica:
        start = replica.wait_for("serving").start_seconds
        replica.wait_for("parked")
        replica.kill_primary()
        return start, replica.wait_for_recovery().seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=engines.ENGINES, default="vllm")
    kind, model = engines.ENGINES[parser.parse_args().engine], engines.model_path()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    digest = seconds_of(lambda: loaded.digests({"": loaded.describe_tokenizer(tokenizer)}))
    read_before = psutil.Process().io_counters().read_chars
    from_disk = seconds_of(lambda: pin(Input(str(model), "model"), {}))
    read = (psutil.Process().io_counters().read_chars - read_before) // RUNS
    with tempfile.TemporaryDirectory() as name, hub.Hub(f"{name}/cache") as server:
        server.push("org/model", model)
        environment = os.environ | {key: str(value) for key, value in server.env.items()}
        from_hub = seconds_of(lambda: pin(Input("org/model", "model", Hub()), environment))
        start, promotion = start_and_promotion_seconds(kind, Path(name))

    weights = (model / "model.safetensors").stat().st_size
    print(f"A start: {start:.1f} s. A promotion: {promotion * 1e3:.0f} ms")
    print(f"Pinning read {format_bytes(read)}, beside {format_bytes(weights)} of weights")
    shares = []
    for place, seconds in [("a folder", from_disk), ("the hub", from_hub)]:
        shares.append((seconds + digest) / start)
        print(
            f"From {place}: {seconds * 1e3:.0f} ms, digests {digest * 1e3:.0f} ms: {shares[-1]:.2%}"
        )
    sys.exit(f"MISSED: {MOST_SHARE:.0%}" if max(shares) > MOST_SHARE or read > weights else 0)


if __name__ == "__main__":
    main()
