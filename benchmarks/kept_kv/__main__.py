"""The pause in streams whose engine is killed, with the KV cache kept and without.

Runs on the CPU, and writes results.json and pause.png. What is not run keeps its results in --out.
Exits with status 1 if a target is missed. Run nothing else meanwhile. As root it is much quicker,
since each used shadow is then replaced from a snapshot.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from benchmarks.kept_kv import long_prompt, plot, summary
from benchmarks.kept_kv.grid import Grid
from benchmarks.kept_kv.results import Results
from benchmarks.measures.timing import say
from harness import engines

PARTS = "long-prompt", "kept", "off"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make bench BENCH=kept_kv", description=__doc__)
    add = parser.add_argument
    add("--engine", choices=engines.ENGINES, help="default: both")
    add("--parts", nargs="*", choices=PARTS, default=PARTS, help="with none it only redraws")
    add("--contexts", nargs="+", type=int, default=[250, 2000, 8000], help="of the grid, in tokens")
    add("--streams", nargs="+", type=int, default=[1, 16], help="of the grid")
    add("--out", type=Path, default=Path("build/kept_kv"))
    add("--work-dir", type=Path, help="keep the logs and snapshots here")
    return parser.parse_args()


def measure(arguments: argparse.Namespace, directory: Path, results: Results) -> Iterator[None]:
    """Yields after each kill."""
    grid = Grid(arguments.contexts, arguments.streams)
    for name in [arguments.engine] if arguments.engine else engines.ENGINES:
        kind = engines.ENGINES[name]
        for part in arguments.parts:
            results.hardware = f"{len(os.sched_getaffinity(0))} CPU cores, no GPU"
            say(f"{name}: {part}")
            if part == "long-prompt":
                results.long_prompt[name] = long_prompt.measure(kind, directory / name / part)
                yield
                continue
            for cell in grid.measure(kind, part == "kept", directory / name / part):
                say(f"  {cell.streams} x {cell.context} tokens: a pause of {cell.pause:.3f} s")
                results.add_cell(name, cell)
                yield


def main() -> None:
    arguments = parse()
    arguments.out.mkdir(parents=True, exist_ok=True)
    path = arguments.out / "results.json"
    results = msgspec.json.decode(path.read_bytes(), type=Results) if path.exists() else Results()
    with tempfile.TemporaryDirectory() as temporary:
        for _ in measure(arguments, Path(arguments.work_dir or temporary).absolute(), results):
            path.write_bytes(msgspec.json.encode(results) + b"\n")
    is_met = summary.print_all(results)
    if results.grid:
        plot.draw(results, arguments.out / "pause.png")
    print(f"\nThe results are in {arguments.out}")
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
