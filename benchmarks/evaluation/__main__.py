"""Measures every way of recovering, and writes results.json and plots. Run nothing else meanwhile.

It uses the visible GPUs, or else the CPU. Snapshots need root. Parts that are not run keep their
results in --out.
"""

import argparse
import asyncio
import os
import shlex
import shutil
import tempfile
from collections import Counter
from dataclasses import fields, replace
from pathlib import Path

import msgspec
from huggingface_hub import snapshot_download

from benchmarks.evaluation import ladder, load, plots, summary, under_load
from benchmarks.evaluation.load import Workload
from benchmarks.evaluation.results import Ladder, Results
from benchmarks.measures.setup import Setup
from benchmarks.measures.timing import say
from harness import engines
from harness.checkpoints import write_llama
from harness.servers import find_program
from harness.snapshots import why_no_snapshots
from llm_recover.options import CPU_VARIABLE, is_on
from llm_recover.snapshot.process import cuda

PARTS = "ladder", "growth", "replenish", "fleet"
TENFOLD = {"layers": 30, "hidden": 2048, "intermediate": 5312}  # of the default model
CPU_WORKLOAD = Workload(input_tokens=64, output_tokens=16, burst=32, seconds=120)
GPU_WORKLOAD = Workload(input_tokens=4096, output_tokens=256, burst=256, seconds=900)
# The environment that `make` builds for SGLang has no FlashInfer.
GPU_FLAGS = {
    "vllm": (),
    "sglang": (
        *("--attention-backend", "triton", "--sampling-backend", "pytorch"),
        *("--grammar-backend", "none"),
    ),
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make bench", description=__doc__)
    parser.add_argument("--engine", choices=engines.ENGINES, help="default: both, vLLM under load")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--model", default=engines.MODEL, help="a hub's name, or a directory")
    parser.add_argument("--large-model", help="for growth; the default model has a seeded one")
    for name in engines.ENGINES:
        parser.add_argument(f"--{name}-flags", default="", help="write it with an = and quotes")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--slow-repeats", type=int, default=1, help="of what takes a full start")
    for field in fields(Workload):
        parser.add_argument(f"--load-{field.name.replace('_', '-')}", dest=field.name, type=int)
    parser.add_argument("--out", type=Path, default=Path("build/evaluation"))
    parser.add_argument("--work-dir", type=Path, help="keep the logs and snapshots here")
    return parser.parse_args()


def locate(model: str) -> Path:
    directory = Path(model).expanduser()
    if directory.is_dir():
        return directory.absolute()
    if model == engines.MODEL:
        return engines.model_path()
    return Path(snapshot_download(model))


def find_gpus() -> tuple[tuple[str, ...], str]:
    """The UUIDs of those to use, and a description of the hardware."""
    if not is_on(CPU_VARIABLE, os.environ):
        gpus = asyncio.run(cuda.describe_gpus())
        if gpus.visible:
            counts = [f"{count} x {model}" for model, count in Counter(gpus.models).items()]
            return tuple(gpus.visible), ", ".join(counts)
    return (), f"{len(os.sched_getaffinity(0))} CPU cores, no GPU"


class Evaluation:
    """Saves after each step, so that a failure in a long run loses only that step."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._path: Path = arguments.out / "results.json"
        self.results = Results()
        if self._path.exists():
            self.results = msgspec.json.decode(self._path.read_bytes(), type=Results)

    def measure(self, directory: Path) -> None:
        parts = self._arguments.parts
        gpus, self.results.hardware = find_gpus()
        self.results.model = Path(self._arguments.model).name
        setups = self._setups(gpus, directory)
        if "ladder" in parts:
            for setup in setups:
                self.results.ladder[setup.kind.name] = self._ladder(setup)
                self._save()
        if "growth" in parts:
            self._measure_growth(setups, directory)
        if "replenish" in parts or "fleet" in parts:
            self._measure_under_load(setups[0])

    def _setups(self, gpus: tuple[str, ...], directory: Path) -> list[Setup]:
        obstacle = why_no_snapshots()
        if obstacle:
            say(f"Left out: all that needs snapshots, because {obstacle}")
        model = locate(self._arguments.model)
        names = [self._arguments.engine] if self._arguments.engine else engines.ENGINES
        setups = []
        for name in names:
            kind = engines.ENGINES[name]
            flags = GPU_FLAGS[name] if gpus else kind.cpu_flags
            setup = Setup(kind, model, flags, directory / name, not obstacle, gpus)
            given = shlex.split(getattr(self._arguments, f"{name}_flags"))
            setups.append(setup.with_flags(*given))
        return setups

    def _ladder(self, setup: Setup) -> Ladder:
        return ladder.measure(setup, self._arguments.slow_repeats, self._arguments.repeats)

    def _measure_growth(self, setups: list[Setup], directory: Path) -> None:
        if self._arguments.large_model:
            model = locate(self._arguments.large_model)
        elif self._arguments.model == engines.MODEL:
            model = directory / "tenfold"
            if not model.exists():
                write_llama(model, **TENFOLD)
        else:
            say("Left out: growth, which needs --large-model")
            return
        for setup in setups:
            large = replace(setup, model=model, directory=setup.directory / "large")
            self.results.growth[setup.kind.name] = self._ladder(large)
            self._save()
            shutil.rmtree(large.snapshot_directory, ignore_errors=True)

    def _measure_under_load(self, setup: Setup) -> None:
        workload = GPU_WORKLOAD if setup.gpus else CPU_WORKLOAD
        for field in fields(Workload):
            if given := getattr(self._arguments, field.name):
                workload = replace(workload, **{field.name: given})
        has_halves = len(setup.gpus or os.sched_getaffinity(0)) > 1
        one_replica = setup.half(0) if has_halves else setup
        capacity = load.capacity(one_replica, workload)
        if "replenish" in self._arguments.parts:
            self.results.replenish = under_load.replenish(one_replica, workload, capacity)
            self._save()
        if "fleet" not in self._arguments.parts:
            return
        if has_halves and find_program("haproxy"):
            self.results.fleet = under_load.fleet(setup, workload, capacity)
            self._save()
        else:
            say("Left out: fleet, which needs HAProxy and two GPUs or cores")

    def _save(self) -> None:
        self._path.write_bytes(msgspec.json.encode(self.results) + b"\n")


def main() -> None:
    arguments = parse()
    arguments.out.mkdir(parents=True, exist_ok=True)
    evaluation = Evaluation(arguments)
    if arguments.parts:
        with tempfile.TemporaryDirectory() as temporary:
            evaluation.measure(Path(arguments.work_dir or temporary).absolute())
    summary.print_all(evaluation.results)
    plots.draw_all(evaluation.results, arguments.out)
    print(f"\nThe results and the plots are in {arguments.out}")


if __name__ == "__main__":
    main()
