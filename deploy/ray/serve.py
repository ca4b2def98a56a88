"""Runs one serve command on each of several Ray nodes, as the hosts of one replica.

In the command, {rank}, {hosts} and {leader} stand for the node's rank, the number of nodes and
node 0's address. This runs until it is interrupted or node 0's command exits, and has its status.
"""

import argparse
import re
import signal
import subprocess
import threading
from contextlib import suppress

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

RESTART_SECONDS = 5
# An actor that ends would kill its command outright, which could not finish its requests then.
GENTLE = {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}}


class Host:
    def __init__(self) -> None:
        self.stopping = threading.Event()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray's handler would wait for `run` for ever

    def address(self) -> str:
        return str(ray.util.get_node_ip_address())

    def run(self, command: list[str], restart: bool, stop_timeout: float) -> int:
        # The kernel sends SIGTERM if this actor dies, as it does when the driver is killed.
        tethered = ["setpriv", "--pdeathsig", "TERM", "--", *command]
        while True:
            process = subprocess.Popen(tethered, start_new_session=True)
            while process.poll() is None and not self.stopping.wait(0.2):
                pass
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(stop_timeout)
            process.kill()
            status = process.wait()
            print(f"{command[0]} exited with status {status}", flush=True)
            if not restart or self.stopping.wait(RESTART_SECONDS):
                return status if status >= 0 else 128 - status

    def stop(self) -> None:
        self.stopping.set()


def fill_in(words: list[str], **values: object) -> list[str]:
    """Other braces, such as those of JSON, stay."""
    names = re.compile(r"\{(" + "|".join(values) + r")\}")
    return [names.sub(lambda match: str(values[match[1]]), word) for word in words]


def serve(given: argparse.Namespace) -> int:
    ray.init(address="auto")
    bundles = [{"CPU": 1, "GPU": given.gpus_per_host}] * given.hosts
    group = ray.util.placement_group(bundles, strategy="STRICT_SPREAD")
    print(f"Waiting for {given.hosts} nodes that have {bundles[0]} free", flush=True)
    actor = ray.remote(Host)
    hosts = [
        actor.options(
            num_cpus=1,
            num_gpus=given.gpus_per_host,
            max_concurrency=2,  # for `stop`
            runtime_env=GENTLE,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
            # Ray replaces a follower's actor that dies, and calls `run` again.
            max_restarts=-1 if rank else 0,
            max_task_retries=-1 if rank else 0,
        ).remote()
        for rank in range(given.hosts)
    ]
    leader = ray.get(hosts[0].address.remote())
    interrupted = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: interrupted.set())

    runs = []
    for rank, host in enumerate(hosts):
        words = given.command + (given.on_followers if rank else [])
        command = fill_in(words, rank=rank, hosts=given.hosts, leader=leader)
        runs.append(host.run.remote(command, rank > 0, given.stop_timeout))
    while not interrupted.is_set() and not ray.wait(runs[:1], timeout=0.2)[0]:
        pass
    for host in hosts:
        host.stop.remote()
    # With a limit, because a follower whose node is lost never answers.
    ray.wait(runs, num_returns=len(runs), timeout=given.stop_timeout + 10)
    return int(ray.get(runs[0], timeout=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--hosts", type=int, required=True, metavar="N")
    add("--gpus-per-host", type=int, required=True, metavar="N", help="0 for a CPU")
    add("--on-followers", action="append", default=[], metavar="WORD", help="added above rank 0")
    add("--stop-timeout", type=float, default=200, metavar="SECONDS", help="before SIGKILL")
    add("command", nargs="+", help="after --")
    raise SystemExit(serve(parser.parse_args()))
