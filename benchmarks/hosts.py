"""What further hosts add to a failover. Run nothing else meanwhile; it needs root.

`promotion` times it with 2 to 32 hosts of the scriptable engine. All share this machine's cores, so
each count runs twice, without and with a delay on the network. The difference, in units of that
delay, is the number of round trips that a failover waits for.

`cut` times how soon readiness fails on the other hosts when one's link is cut.

`pause` compares a real engine's two ranks on two hosts with the same on one.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.layouts import pause_seconds
from benchmarks.measures.timing import say, settle
from harness.engines import ENGINES, EngineKind, Protected
from harness.layouts import Layout
from harness.network import Network
from harness.scripted_hosts import ScriptedHosts
from harness.servers import wait_until
from harness.slow_relay import SlowRelay
from harness.spread import spread_named, spread_replica
from llm_recover.supervisor.hosts.messages import BEAT_SECONDS
from llm_recover.system.console import print_table

COUNTS = (2, 4, 8, 16, 32)
CUTS = 10
ROUND_TRIP_SECONDS = 1  # far above what the shared cores add to either run
# One for the fence, and half a one for the word that the shadow may borrow the KV cache.
MAX_ROUND_TRIPS = 2
MAX_UNREADY_SECONDS = 2
MAX_LONGER_PAUSE_SECONDS = 0.1
# Of each layout over two hosts, the flags for the same on one.
ON_ONE_HOST = {
    "vllm-tensor": "-tp 2",
    "vllm-internal-dp": "-dp 2",
    "sglang-tensor": "--tp-size 2",
}


def promotion_seconds(count: int, round_trip: float, kills: int) -> float:
    """From the leader's notice of the failure until the shadow serves."""
    with tempfile.TemporaryDirectory() as name, ScriptedHosts(Path(name), count) as replica:
        leader = replica.start(0)
        leader.timeout = 300
        with SlowRelay(replica.leader_port, round_trip / 2) as relay:
            port = relay.port if round_trip else replica.leader_port
            for node in range(1, count):
                replica.start(node, arguments=["--leader-port", port])
            for number in range(1, kills + 1):
                leader.wait_for("parked")
                settle()
                os.kill(replica.pids(count - 1, leader.wait_for("serving").id)[0], signal.SIGKILL)
                assert leader.wait_for_recovery(number).path == "shadow"
            return median(recovery.seconds for recovery in leader.status().recoveries)


def measure_promotions(kills: int) -> list[str]:
    rows = []
    missed = []
    for count in COUNTS:
        near = promotion_seconds(count, 0, kills)
        far = promotion_seconds(count, ROUND_TRIP_SECONDS, kills)
        round_trips = (far - near) / ROUND_TRIP_SECONDS
        rows.append([count, f"{near * 1000:.0f} ms", f"{far * 1000:.0f} ms", f"{round_trips:.2f}"])
        say(str(rows[-1]))
        if round_trips > MAX_ROUND_TRIPS:
            missed.append(f"{count} hosts")
    print_table(["hosts", "no delay", f"{ROUND_TRIP_SECONDS:g} s away", "round trips"], rows)
    return missed


def measure_cuts(cuts: int) -> list[str]:
    seconds = []
    with (
        tempfile.TemporaryDirectory() as name,
        Network(3) as network,
        ScriptedHosts(Path(name), 3, network=network, arguments=["--every-api"]) as replica,
    ):
        replica.start_all()
        for number in range(cuts):
            wait_until(lambda: replica.is_ready(0) and replica.is_ready(2))
            time.sleep(BEAT_SECONDS * (1 + number / cuts))  # at every point between two beats
            began = time.perf_counter()
            network.cut(1)
            wait_until(lambda: not replica.is_ready(0) and not replica.is_ready(2))
            seconds.append(time.perf_counter() - began)
            network.heal(1)
    print(f"Readiness failed {min(seconds):.2f} to {max(seconds):.2f} s after a cut.")
    return ["readiness"] if max(seconds) > MAX_UNREADY_SECONDS else []


def pauses_of(name: str, directory: Path, kills: int) -> tuple[list[float], list[float]]:
    spread = spread_named(name)
    together = Layout(spread.kind, "together", ON_ONE_HOST[name])
    model = spread.write_model(directory / "model")
    options = {"model": model, "env": together.environment(), "via": spread.kind.supervisor}
    with Protected(spread.kind, directory / "one", *together.all_flags, **options) as replica:
        on_one = [pause_seconds(replica, together) for _ in range(kills)]
    with spread_replica(spread, model, directory) as (_, leader, follower):
        on_two = [pause_seconds(leader, spread, follower) for _ in range(kills)]
    return on_one, on_two


def measure_pauses(kinds: list[EngineKind], kills: int) -> list[str]:
    missed = []
    for name in (name for name in ON_ONE_HOST if spread_named(name).kind in kinds):
        with tempfile.TemporaryDirectory() as directory:
            on_one, on_two = pauses_of(name, Path(directory), kills)
        say(f"{name}: on one host {on_one}; on two {on_two}")
        longer = median(on_two) - median(on_one)
        print(f"{name}: {median(on_one):.3f} s on one host, and {longer:+.3f} s on two", flush=True)
        if longer > MAX_LONGER_PAUSE_SECONDS:
            missed.append(name)
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "part", nargs="?", choices=["promotion", "cut", "pause"], help="default: all"
    )
    parser.add_argument("--engine", choices=ENGINES, help="for the pause; default: both")
    parser.add_argument("--kills", type=int, default=3)
    arguments = parser.parse_args()
    missed = []
    if arguments.part in (None, "promotion"):
        missed += measure_promotions(arguments.kills)
    if arguments.part in (None, "cut"):
        missed += measure_cuts(CUTS)
    if arguments.part in (None, "pause"):
        kinds = [ENGINES[arguments.engine]] if arguments.engine else list(ENGINES.values())
        missed += measure_pauses(kinds, arguments.kills)
    if missed:
        sys.exit(f"MISSED: {', '.join(missed)}")


if __name__ == "__main__":
    main()
