"""A kill under load: what replacing the shadow costs one replica, and what a restart costs two."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil

from benchmarks.evaluation.load import Load, Workload
from benchmarks.evaluation.results import LoadedRun, UnderLoad
from benchmarks.measures import recovery
from benchmarks.measures.setup import Setup
from harness.engines import Protected
from harness.servers import Server, environment, find_program
from llm_recover.servers.background import free_port, kill_all

# In multiples of one replica's capacity.
_REPLENISH_LOAD = 0.5
_FLEET_LOAD = 1.4

_HAPROXY_CONFIG = """
defaults
  mode http
  option http-no-delay
  option redispatch
  retries 3
  timeout connect 5s
  timeout client 1h
  timeout server 1h
  timeout check 5s
listen fleet
  bind 127.0.0.1:{port}
  balance leastconn
  option httpchk GET /health
  default-server check inter 1s fall 2 rise 1
  server a 127.0.0.1:{first}
  server b 127.0.0.1:{second}
"""


def replenish(setup: Setup, workload: Workload, capacity: float) -> UnderLoad:
    """On a CPU, the new shadow shares the primary's cores, as it would share its GPUs."""
    rate = _REPLENISH_LOAD * capacity
    runs = {}
    with setup.protected(shadows=1, snapshots=False) as replica:
        _wait_until_protected(replica)
        runs["By a full start"] = _replace_shadow(setup, replica, workload, rate)
    if setup.can_snapshot:
        with setup.protected(shadows=1, snapshots=True) as replica:
            _wait_until_protected(replica)
            if replica.status().snapshot:  # they are off on several GPUs
                runs["By snapshot"] = _replace_shadow(setup, replica, workload, rate)
    return UnderLoad(setup.kind.name, capacity, workload, rate, runs)


def fleet(setup: Setup, workload: Workload, capacity: float) -> UnderLoad:
    rate = _FLEET_LOAD * capacity
    runs = {
        "Restart": _restart_one_of_two(setup, workload, rate),
        "Shadow": _fail_over_one_of_two(setup, workload, rate),
    }
    return UnderLoad(setup.kind.name, capacity, workload, rate, runs)


def _wait_until_protected(replica: Protected) -> None:
    replica.wait_for("serving")
    if replica.status().snapshot:
        replica.wait_for_snapshot()
    replica.wait_for("parked")


def _replace_shadow(setup: Setup, replica: Protected, workload: Workload, rate: float) -> LoadedRun:
    with Load(setup, replica.url, workload, rate) as load:
        load.wait_until_time_to_kill()
        killed_at = time.perf_counter()
        replica.kill_primary()
        replica.wait_for_recovery()
        seconds = recovery.unprotected_seconds(replica, killed_at, interval=0.25)
        return LoadedRun(seconds, load.requests(killed_at))


def _restart_one_of_two(setup: Setup, workload: Workload, rate: float) -> LoadedRun:
    with setup.half(0).stock() as victim, setup.half(1).stock() as survivor:
        victim.wait_until_up()
        survivor.wait_until_up()
        with _balanced(setup, victim, survivor) as url, Load(setup, url, workload, rate) as load:
            load.wait_until_time_to_kill()
            killed_at = time.perf_counter()
            kill_all(victim.processes())
            with setup.half(0).stock(port=victim.port) as restarted:
                restarted.wait_until_up()
                seconds = time.perf_counter() - killed_at
                return LoadedRun(seconds, load.requests(killed_at))


def _fail_over_one_of_two(setup: Setup, workload: Workload, rate: float) -> LoadedRun:
    with ExitStack() as stack:
        replicas = []
        for which in (0, 1):  # in turn, so that the second finds the first one's snapshot
            replica = setup.half(which).protected(shadows=1, snapshots=setup.can_snapshot)
            replicas.append(stack.enter_context(replica))
            _wait_until_protected(replica)
        victim, survivor = replicas
        with _balanced(setup, victim, survivor) as url, Load(setup, url, workload, rate) as load:
            load.wait_until_time_to_kill()
            killed_at = time.perf_counter()
            victim.kill_primary()
            victim.wait_until(lambda: victim.status().recoveries, 600, 0.02)
            seconds = time.perf_counter() - killed_at
            return LoadedRun(seconds, load.requests(killed_at))


@contextmanager
def _balanced(setup: Setup, first: Server, second: Server) -> Iterator[str]:
    """The URL of an HAProxy in front of both."""
    directory = setup.new_directory("haproxy")
    port = free_port()
    config = directory / "haproxy.cfg"
    config.write_text(_HAPROXY_CONFIG.format(port=port, first=first.port, second=second.port))
    with Server([find_program("haproxy"), "-f", config], directory, environment(), port) as proxy:
        proxy.wait_until(lambda: psutil.Process(proxy.pid).net_connections("tcp"))
        yield proxy.url
