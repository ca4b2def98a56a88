"""Failover time, throughput and memory, each against the stock engine in the same run.

Runs on the CPU. Exits with status 1 if a target is missed. Run nothing else meanwhile.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

import msgspec

from benchmarks.failover import targets
from benchmarks.failover.samples import PARTS, take_samples
from benchmarks.measures.recovery import Failover
from benchmarks.measures.setup import Setup
from harness import engines
from llm_recover.supervisor.state.recoveries import format_phases
from llm_recover.system.console import print_table


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make bench BENCH=failover", description=__doc__)
    parser.add_argument("--engine", choices=engines.ENGINES, default="vllm")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--snapshots",
        action="store_true",
        help="replace shadows by snapshot, which needs root; the part `snapshots` needs this",
    )
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--exceptions", type=int, default=5)
    parser.add_argument("--restarts", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=25, help="of throughput, on each server")
    parser.add_argument("--restores", type=int, default=5, help="of each kind")
    parser.add_argument("--json", type=Path, help="also write every sample here")
    return parser.parse_args()


def print_promotion_phases(kills: list[Failover]) -> None:
    runs = [kill.reported.phases for kill in kills]
    medians = {phase: median(run[phase] for run in runs) for phase in runs[0]}
    print(f"\nPromotion after SIGKILL, medians: {format_phases(medians)}")


def main() -> None:
    arguments = parse()
    kind = engines.ENGINES[arguments.engine]
    with tempfile.TemporaryDirectory() as name:
        setup = Setup(kind, engines.model_path(), kind.cpu_flags, Path(name), arguments.snapshots)
        samples = take_samples(setup, arguments)
    if arguments.json:
        arguments.json.write_bytes(msgspec.json.format(msgspec.json.encode(samples)))
    verdicts = list(targets.judge(samples))
    print_table(
        ["measure", "measured", "target", ""],
        [[v.measure, v.measured, v.target, "" if v.is_met else "MISSED"] for v in verdicts],
    )
    if samples.kills:
        print_promotion_phases(samples.kills)
    if not all(verdict.is_met for verdict in verdicts):
        sys.exit(1)


if __name__ == "__main__":
    main()
