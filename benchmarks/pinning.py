"""What pinning a replica's inputs adds to a start, against the start in the same run.

Runs on the CPU. Exits with status 1 if a target is missed. Run nothing else meanwhile.
"""

import argparse
import asyncio
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median

import psutil
import transformers

from harness import engines, hub
from harness.engines import EngineKind, Protected
from llm_recover.contract import loaded
from llm_recover.contract.pins import Hub, Input
from llm_recover.inputs import pinning
from llm_recover.system.units import format_bytes

MAX_SHARE_OF_START = 0.02
RUNS = 5


def median_seconds(work: Callable[[], object]) -> float:
    samples = []
    for _ in range(RUNS):
        began = time.perf_counter()
        work()
        samples.append(time.perf_counter() - began)
    return median(samples)


def pin(source: Input, environment: Mapping[str, str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(pinning.pin(source, Path(folder), environment))


def digest_seconds(model: Path) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return median_seconds(lambda: loaded.digests({"": loaded.describe_tokenizer(tokenizer)}))


def pin_from_folder(model: Path) -> tuple[float, int]:
    """The seconds that it takes, and the bytes that it reads."""
    read_before = psutil.Process().io_counters().read_chars
    seconds = median_seconds(lambda: pin(Input(str(model), "model"), {}))
    read_in_all_runs = psutil.Process().io_counters().read_chars - read_before
    return seconds, read_in_all_runs // RUNS


def pin_from_hub(model: Path) -> float:
    """The seconds that it takes, with a hub on loopback."""
    with tempfile.TemporaryDirectory() as cache, hub.Hub(cache) as server:
        server.push("org/model", model)
        environment = os.environ | {name: str(value) for name, value in server.env.items()}
        return median_seconds(lambda: pin(Input("org/model", "model", Hub()), environment))


def start_seconds(kind: EngineKind) -> float:
    with (
        tempfile.TemporaryDirectory() as name,
        Protected(kind, Path(name), *kind.cpu_flags, via=kind.supervisor) as replica,
    ):
        return replica.wait_for("serving").start_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=engines.ENGINES, default="vllm")
    arguments = parser.parse_args()
    model = engines.model_path()
    digests = digest_seconds(model)
    from_folder, read_bytes = pin_from_folder(model)
    from_hub = pin_from_hub(model)
    start = start_seconds(engines.ENGINES[arguments.engine])

    missed = []
    print(f"A start: {start:.1f} s")
    for place, seconds in [("a folder", from_folder), ("the hub", from_hub)]:
        share = (seconds + digests) / start
        print(f"From {place}: {seconds * 1e3:.0f} ms, digests {digests * 1e3:.0f} ms: {share:.2%}")
        if share > MAX_SHARE_OF_START:
            missed.append(f"{MAX_SHARE_OF_START:.0%} from {place}")
    weight_bytes = (model / "model.safetensors").stat().st_size
    print(
        f"Pinning read {format_bytes(read_bytes)}, beside {format_bytes(weight_bytes)} of weights"
    )
    if read_bytes > weight_bytes:
        missed.append("reading less than the weights")
    if missed:
        sys.exit(f"MISSED: {', '.join(missed)}")


if __name__ == "__main__":
    main()
