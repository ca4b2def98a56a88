"""Faults at seeded random moments, in every kind of process and around them, under load.

Exits with status 1 after a wrong answer, a harmless request that fails or hangs, or any growth.
Needs root and CRIU.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from harness import chaos, engines
from harness.engines import EngineKind, Protected, cpu_environment
from harness.scripted import ScriptedReplica
from harness.snapshots import snapshot_variables
from llm_recover.system.console import print_table


def run_scriptable(directory: Path, faults: int, seed: int) -> chaos.Report:
    with chaos.Surroundings(directory) as around:
        env = snapshot_variables(directory / "snapshots") | around.variables
        with ScriptedReplica(directory, "--hang-timeout", "2", env=env, via=around.via) as replica:
            return chaos.unleash(replica, chaos.Scriptable(), faults, seed, around)


def run_real(kind: EngineKind, directory: Path, faults: int, seed: int) -> chaos.Report:
    flags = *kind.cpu_flags, *kind.fault_flags, "--recover-hang-timeout", "10"
    with chaos.Surroundings(directory) as around:
        env = cpu_environment(**snapshot_variables(directory / "snapshots"), **around.variables)
        via = *around.via, *kind.supervisor
        with Protected(kind, directory, *flags, env=env, via=via) as replica:
            return chaos.unleash(replica, chaos.Real(kind), faults, seed, around)


def print_report(report: chaos.Report) -> None:
    requests = {": ".join(kind): count for kind, count in report.requests.items()}
    tables = {"faults": report.faults, "recoveries": report.recoveries, "requests": requests}
    for title, counts in tables.items():
        print_table([title, "count"], sorted(counts.items()))
        print()
    resources = [[name, before, report.after[name]] for name, before in report.before.items()]
    print_table(["resource", "before", "after"], resources)
    print(f"\nThe slowest request took {report.slowest_seconds:.1f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["scriptable", *engines.ENGINES], default="scriptable")
    parser.add_argument("--hosts", action="store_true", help="the scriptable one, over four hosts")
    parser.add_argument("--faults", type=int, help="default: 2000; 500 on hosts, 100 on a real one")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="run in this directory, and keep its logs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = arguments.keep or Path(name)
        problems = []
        if arguments.hosts:
            faults = arguments.faults or 500
            report, problems = chaos.unleash_on_hosts(directory, faults, arguments.seed)
        elif arguments.engine == "scriptable":
            report = run_scriptable(directory, arguments.faults or 2000, arguments.seed)
        else:
            kind = engines.ENGINES[arguments.engine]
            report = run_real(kind, directory, arguments.faults or 100, arguments.seed)
    print_report(report)
    if problems := problems + report.problems():
        sys.exit("; ".join(problems))


if __name__ == "__main__":
    main()
