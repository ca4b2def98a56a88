"""Kills, stops and exceptions at seeded random moments, in every kind of process, under load.

Exits with status 1 after a wrong answer, a request that hangs, or any growth. Needs root and CRIU.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from harness import chaos, engines
from harness.engines import Protected, cpu_environment
from harness.scripted import ScriptedReplica
from harness.snapshots import snapshot_variables
from llm_recover.system.console import print_table


def run(engine, directory, faults, seed):
    variables = snapshot_variables(directory / "snapshots")
    if engine == "scriptable":
        with ScriptedReplica(
            directory, "--hang-timeout", "2", env=variables, via=chaos.OWN_DEV_SHM
        ) as replica:
            return chaos.unleash(replica, chaos.Scriptable(), faults or 500, seed)
    kind = engines.ENGINES[engine]
    flags = *kind.cpu_flags, *kind.fault_flags, "--recover-hang-timeout", "5"
    env = cpu_environment(**variables)
    with Protected(
        kind, directory, *flags, env=env, via=chaos.OWN_DEV_SHM + kind.supervisor
    ) as replica:
        return chaos.unleash(replica, chaos.Real(kind), faults or 50, seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["scriptable", *engines.ENGINES], default="scriptable")
    parser.add_argument("--faults", type=int, help="default: 500, or 50 on a real engine")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="run in this directory, and keep its logs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = arguments.keep or Path(name)
        report = run(arguments.engine, directory, arguments.faults, arguments.seed)
    for title in ("faults", "recoveries", "requests"):
        print_table([title, "count"], sorted(getattr(report, title).items()))
        print()
    print_table(
        ["resource", "before", "after"], [[n, v, report.after[n]] for n, v in report.before.items()]
    )
    print(f"\nThe slowest request took {report.slowest_seconds:.1f} s.")
    sys.exit("; ".join(report.problems()) or None)


if __name__ == "__main__":
    main()
