"""Failover time, throughput and memory, each against the stock engine in the same run.

Runs on the CPU. Exits with status 1 if a target is missed. Run nothing else meanwhile.
With --snapshots, which needs root, the replica uses snapshots and those are measured too.
"""

import argparse
import json
import math
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median, stdev

import psutil
from safetensors import safe_open

from benchmarks import snapshots
from benchmarks.timing import first_token, say, settle
from harness import engines
from harness.engines import Protected, Stock, cpu_environment
from llm_recover.servers.background import kill_all, kill_engine
from llm_recover.supervisor.state.recoveries import format_phases
from llm_recover.system.console import print_table
from llm_recover.system.units import MIB

IDLE_SECONDS = 20
HANG_TIMEOUT = 3
STREAMS, TOKENS = 8, 12


def warm_first_token(server):
    settle()
    return first_token(server)


def tokens_per_second(server):
    """Of one batch, as a stream, so that every token passes the gateway on its own."""
    time.sleep(1.1)  # until the other server has stopped spinning
    prompts = [f"Story number {number} begins:" for number in range(STREAMS)]
    began = time.perf_counter()
    request = server.request(prompts, TOKENS, stream=True)
    assert server.http.post("/v1/completions", json=request).text.endswith("[DONE]\n\n")
    return STREAMS * TOKENS / (time.perf_counter() - began)


def restart_seconds(kind, directory, count):
    """From SIGKILL to a first token. The first start only warms the caches."""
    seconds, killed_at = [], None
    for _ in range(count + 1):
        with Stock(kind, directory, *kind.cpu_flags) as stock:
            stock.wait_until_up()
            if killed_at:
                seconds.append(first_token(stock, killed_at))
                say(f"stock restart: {seconds[-1]:.1f} s")
            processes, killed_at = stock.processes(), time.perf_counter()
            kill_all(processes)
    return seconds


def fail_over(kind, replica, by_exception):
    """Seconds to a first token after the failure and without, by phase, and to a new shadow."""
    replica.wait_for("parked")
    primary, recoveries = replica.wait_for("serving"), len(replica.status().recoveries)
    warm = warm_first_token(replica)
    if by_exception:  # raised by the step that the measured request causes
        os.kill(kind.workers(primary.pids)[0], signal.SIGUSR1)
    settle()
    failed_at = time.perf_counter()
    if not by_exception:
        kill_engine(primary)
    gap = first_token(replica, failed_at)
    recovery = replica.wait_for_recovery(recoveries + 1)
    assert recovery.path == "shadow", recovery
    label = "exception" if by_exception else "SIGKILL"
    say(
        f"{label}: {gap * 1000:.0f} ms, warm {warm * 1000:.0f} ms; {format_phases(recovery.phases)}"
    )
    replica.wait_for("parked", interval=0.05)
    unprotected = time.perf_counter() - failed_at
    return {"gap": gap, "warm": warm, "phases": recovery.phases, "unprotected": unprotected}


def time_hangs(kind, replica):
    """Seconds beyond the timeout: for each process stopped, and for a deadlock in the worker."""
    beyond = []
    for victim in [0, 1, 2, "deadlock"]:
        replica.wait_for("parked")
        primary, recoveries = replica.wait_for("serving"), len(replica.status().recoveries)
        first_token(replica)
        if victim == "deadlock":
            os.kill(kind.workers(primary.pids)[0], signal.SIGRTMIN)
        else:
            os.kill(primary.pids[victim], signal.SIGSTOP)
        beyond.append(first_token(replica) - HANG_TIMEOUT)
        assert replica.wait_for_recovery(recoveries + 1).cause == "hang"
    return beyond


def parked_cpu_share(shadow):
    def cpu_seconds():
        family = [psutil.Process(shadow.pids[0])]
        family += family[0].children(recursive=True)
        return sum(sum(process.cpu_times()[:2]) for process in family)

    settle()
    before = cpu_seconds()
    time.sleep(IDLE_SECONDS)
    return (cpu_seconds() - before) / IDLE_SECONDS


def weight_bytes():
    with safe_open(engines.model_path() / "model.safetensors", "numpy") as file:
        names = file.keys()
        return 4 * sum(math.prod(file.get_slice(name).get_shape()) for name in names)


def anonymous_bytes(pid):
    return sum(region.anonymous for region in engines.regions(pid))


def measure_steady_state(kind, stock, replica, rounds):
    shadow, primary = replica.wait_for("parked"), replica.wait_for("serving")
    result = {"parked_cpu": parked_cpu_share(shadow), "stock_rate": [], "protected_rate": []}
    for number in range(rounds + 1):
        pair = [("stock_rate", stock), ("protected_rate", replica)]
        for name, server in pair if number % 2 else reversed(pair):
            rate = tokens_per_second(server)
            if number:  # the first round warms up
                result[name].append(rate)
    workers = [kind.workers(engine.pids)[0] for engine in (primary, shadow)]
    (stock_worker,) = kind.workers(process.pid for process in stock.processes())
    kv_bytes = sum(region.size for region in engines.kv_regions(workers[0]))
    # A private copy would show as anonymous memory beyond what a stock worker needs for the rest.
    runtime = anonymous_bytes(stock_worker) - weight_bytes() - kv_bytes
    private = sum(max(anonymous_bytes(pid) - runtime, 0) for pid in workers)
    shared = sum(region.pss for pid in workers for region in engines.weight_regions(pid))
    ours = [replica.pid, replica.status().gms.pid]
    return result | {
        "weight_copies": (shared + private) / weight_bytes(),
        "parked_kv_bytes": sum(region.size for region in engines.kv_regions(workers[1])),
        "our_private_bytes": sum(psutil.Process(pid).memory_full_info().uss for pid in ours),
    }


def measure(kind, directory, arguments):
    restarts = restart_seconds(kind, directory / "restart", arguments.restarts)
    began = time.perf_counter()
    flags = *kind.cpu_flags, *kind.fault_flags, *kind.switch, "--recover-hang-timeout", HANG_TIMEOUT
    env = snapshots.environment(directory) if arguments.snapshots else cpu_environment()
    with Protected(kind, directory / "protected", *flags, env=env) as replica:
        result = {"restarts": restarts, "start": first_token(replica.wait_until_up(), began)}
        if arguments.snapshots:
            snapshot = replica.wait_for_snapshot()
        result["shadow_start"] = replica.wait_for("parked").start_seconds
        with Stock(kind, directory / "stock", *kind.cpu_flags) as stock:
            result |= measure_steady_state(kind, stock.wait_until_up(), replica, arguments.rounds)
        result["kills"] = [fail_over(kind, replica, False) for _ in range(arguments.kills)]
        result["exceptions"] = [fail_over(kind, replica, True) for _ in range(arguments.exceptions)]
        result["hangs"] = time_hangs(kind, replica)
    if arguments.snapshots:
        say(str(result))
        result |= snapshots.measure(kind, directory, snapshot, arguments.restores)
    return result


def verdicts(result):
    """Rows of: what, measured, target, met."""
    restart, gaps = median(result["restarts"]), [kill["gap"] for kill in result["kills"]]
    pairs = zip(result["protected_rate"], result["stock_rate"], strict=True)
    logs = [math.log(protected / stock) for protected, stock in pairs]
    share, margin = math.exp(fmean(logs)), 2 * stdev(logs) / math.sqrt(len(logs))
    copies, ours = result["weight_copies"], result["our_private_bytes"] / MIB
    yield "Stock warm restart to first token", f"{restart:.1f} s", "", True
    yield "Protected start to first token", f"{result['start']:.1f} s", "", True
    for name, gap, target in [("median", median(gaps), 100), ("worst", max(gaps), 50)]:
        measured = f"{gap * 1000:.0f} ms, {restart / gap:.0f}x faster"
        yield f"SIGKILL to first token, {name}", measured, f">= {target}x", restart / gap >= target
    for name, runs in [("SIGKILL", result["kills"]), ("exception", result["exceptions"])]:
        warm = median(run["warm"] for run in runs) * 1000
        extra = median(run["gap"] for run in runs) * 1000 - warm
        measured = f"{extra:.0f} ms (warm: {warm:.0f} ms)"
        yield f"Over a warm first token, {name}", measured, "<= 200 ms", extra <= 200
    late = max(result["hangs"])
    yield "Hang to first token, worst", f"the timeout + {late:.2f} s", "<= + 1 s", late <= 1
    measured = f"{share:.1%} +- {margin:.1%} of {median(result['stock_rate']):.0f} tokens/s"
    yield "Throughput with a parked shadow", measured, ">= 97%", share >= 0.97
    yield "Copies of the weights", f"{copies:.2f}", "1", round(copies) == 1
    kv, cpu = result["parked_kv_bytes"], result["parked_cpu"]
    yield "Parked shadow: KV pages", f"{kv} bytes", "0", kv == 0
    yield "Parked shadow: CPU", f"{cpu:.2%} of a core", "< 2%", cpu < 0.02
    yield "Supervisor, gateway and GMS, private", f"{ours:.0f} MiB", "< 200 MiB", ours < 200
    if "stored" in result:
        yield from snapshots.verdicts(result)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=engines.ENGINES, default="vllm")
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--exceptions", type=int, default=5)
    parser.add_argument("--restarts", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=25, help="of throughput, on each server")
    parser.add_argument("--snapshots", action="store_true")
    parser.add_argument("--restores", type=int, default=5, help="of each kind")
    parser.add_argument("--json", type=Path, help="also write every sample here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        result = measure(engines.ENGINES[arguments.engine], Path(directory), arguments)
    if arguments.json:
        arguments.json.write_text(json.dumps(result, indent=1))
    rows = list(verdicts(result))
    print_table(
        ["measure", "measured", "target", ""],
        [[*row, "" if met else "MISSED"] for *row, met in rows],
    )
    phases = [kill["phases"] for kill in result["kills"]]
    medians = {name: median(run[name] for run in phases) for name in phases[0]}
    print(f"\nPromotion after SIGKILL, medians: {format_phases(medians)}")
    sys.exit(not all(met for *_, met in rows))


if __name__ == "__main__":
    main()
