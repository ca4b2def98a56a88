"""Measures every way of recovering, and writes results.json and plots. Run nothing else meanwhile.

It uses the visible GPUs, or else the CPU. Snapshots need root. Parts that are not run keep their
results in --out.
"""

import argparse
import asyncio
import json
import os
import shlex
import shutil
import tempfile
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.evaluation import ladder, load, plots, summary, theirs, under_load
from benchmarks.evaluation.setup import Setup
from benchmarks.timing import say
from harness import engines
from harness.checkpoints import write_llama
from harness.servers import find_program
from harness.snapshots import why_no_snapshots
from llm_recover.options import CPU_VARIABLE, is_on
from llm_recover.snapshot.process import cuda

PARTS = "ladder", "growth", "replenish", "fleet"
TENFOLD = {"layers": 30, "hidden": 2048, "intermediate": 5312}  # of the default model
ON_CPU, ON_GPU = load.Workload(64, 16, 32, 120), load.Workload(4096, 256, 256, 900)
# The environment that `make` builds for SGLang has no FlashInfer.
GPU_FLAGS = {
    "vllm": (),
    "sglang": (
        *("--attention-backend", "triton", "--sampling-backend", "pytorch"),
        *("--grammar-backend", "none"),
    ),
}


def parse():
    parser = argparse.ArgumentParser("make bench", description=__doc__)
    parser.add_argument("--engine", choices=engines.ENGINES, help="default: both, vLLM under load")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--model", default=engines.MODEL, help="a hub's name, or a directory")
    parser.add_argument("--large-model", help="for growth; the default model has a seeded one")
    for name in engines.ENGINES:
        parser.add_argument(f"--{name}-flags", default="", help="write it with an = and quotes")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--slow-repeats", type=int, default=1, help="of what takes a full start")
    for name in asdict(ON_CPU):
        parser.add_argument(f"--load-{name.replace('_', '-')}", dest=name, type=int)
    parser.add_argument("--out", type=Path, default=Path("build/evaluation"))
    parser.add_argument("--work-dir", type=Path, help="keep the logs and snapshots here")
    return parser.parse_args()


def locate(model):
    if (directory := Path(model).expanduser()).is_dir():
        return directory.absolute()
    return engines.model_path() if model == engines.MODEL else Path(snapshot_download(model))


def measure_ladders(arguments, setups, results):
    for name, setup in setups.items():
        results[name] = found = ladder.measure(setup, arguments.slow_repeats, arguments.repeats)
        yield
        if setup.gpus and setup.model == locate(arguments.model):
            samples, found["failures"] = theirs.measure(
                setup, arguments.slow_repeats, arguments.model
            )
            found["methods"] |= samples
            yield


def measure_growth(arguments, setups, results, directory):
    if not arguments.large_model and arguments.model != engines.MODEL:
        say("Left out: growth, which needs --large-model")
        return
    model = locate(arguments.large_model) if arguments.large_model else directory / "tenfold"
    if not model.exists():
        write_llama(model, **TENFOLD)
    for name, setup in setups.items():
        large = replace(setup, model=model, directory=setup.directory / "large")
        yield from measure_ladders(arguments, {name: large}, results.setdefault("growth", {}))
        shutil.rmtree(large.directory / "snapshots", ignore_errors=True)


def measure_under_load(arguments, setup, results):
    usual = ON_GPU if setup.gpus else ON_CPU
    given = {name: value for name in asdict(usual) if (value := getattr(arguments, name))}
    workload = replace(usual, **given)
    has_halves = len(setup.gpus or os.sched_getaffinity(0)) > 1
    one = setup.half(0) if has_halves else setup
    capacity = load.capacity(one, workload)
    facts = {"engine": setup.kind.name, "capacity": capacity, "workload": asdict(workload)}
    if "replenish" in arguments.parts:
        results["replenish"] = facts | under_load.replenish(one, workload, capacity)
        yield
    if "fleet" in arguments.parts and has_halves and find_program("haproxy"):
        results["fleet"] = facts | under_load.fleet(setup, workload, capacity)
        yield
    elif "fleet" in arguments.parts:
        say("Left out: fleet, which needs HAProxy and two GPUs or cores")


def measure(arguments, results, directory):
    """Yields whenever there is more in `results`."""
    on_cpu = is_on(CPU_VARIABLE, os.environ)
    gpus = cuda.Gpus("", [], [], []) if on_cpu else asyncio.run(cuda.describe_gpus())
    hardware = ", ".join(f"{count} x {model}" for model, count in Counter(gpus.models).items())
    results["hardware"] = hardware or f"{len(os.sched_getaffinity(0))} CPU cores, no GPU"
    results["model"] = Path(arguments.model).name
    if reason := why_no_snapshots():
        say(f"Left out: all that needs snapshots, because {reason}")
    setups, model = {}, locate(arguments.model)
    for name in [arguments.engine] if arguments.engine else engines.ENGINES:
        kind = engines.ENGINES[name]
        flags = GPU_FLAGS[name] if gpus.visible else kind.cpu_flags
        flags += tuple(shlex.split(getattr(arguments, f"{name}_flags")))
        setups[name] = Setup(kind, model, flags, (*gpus.visible,), directory / name, not reason)
    if "ladder" in arguments.parts:
        yield from measure_ladders(arguments, setups, results.setdefault("ladder", {}))
    if "growth" in arguments.parts:
        yield from measure_growth(arguments, setups, results, directory)
    if {"replenish", "fleet"} & set(arguments.parts):
        yield from measure_under_load(arguments, next(iter(setups.values())), results)


def main():
    arguments = parse()
    arguments.out.mkdir(parents=True, exist_ok=True)
    kept = arguments.out / "results.json"
    results = json.loads(kept.read_text()) if kept.exists() else {}
    if arguments.parts:
        with tempfile.TemporaryDirectory() as temporary:
            for _ in measure(arguments, results, Path(arguments.work_dir or temporary).absolute()):
                kept.write_text(json.dumps(results) + "\n")
    summary.print_all(results)
    plots.draw_all(results, arguments.out)
    print(f"\nThe results and the plots are in {arguments.out}")


if __name__ == "__main__":
    main()
