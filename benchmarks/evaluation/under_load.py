"""A kill under load: what replacing the shadow costs one replica, and what a restart costs two."""

import time
from contextlib import ExitStack

import psutil

from benchmarks.evaluation.load import Load
from harness.servers import Server, environment, find_program, free_port
from llm_recover.servers.background import kill_all

REPLENISH_LOAD, FLEET_LOAD = 0.5, 1.4  # of one replica's capacity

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
  server a 127.0.0.1:{0}
  server b 127.0.0.1:{1}
"""


def _until_protected(replica):
    replica.wait_for("serving")
    if replica.status().snapshot:
        replica.wait_for_snapshot()
    replica.wait_for("parked")


def replenish(setup, workload, capacity):
    """On a CPU, the new shadow shares the primary's cores, as it would share its GPUs."""
    runs, rate = {}, REPLENISH_LOAD * capacity
    for name, snapshots in [("By a full start", False), ("By snapshot", True)]:
        if snapshots and not setup.can_snapshot:
            continue
        with setup.protected(shadows=1, snapshots=snapshots) as replica:
            _until_protected(replica)
            if snapshots and not replica.status().snapshot:
                continue
            with Load(setup, replica.url, workload, rate) as load:
                load.run_for(workload.calm_seconds)
                killed_at = time.perf_counter()
                replica.kill_primary()
                replica.wait_for_recovery()
                replica.wait_for("parked", interval=0.25)
                seconds = time.perf_counter() - killed_at
                runs[name] = {"seconds": seconds, "requests": load.requests(killed_at, workload)}
    return {"rate": rate, "runs": runs}


def _balance(setup, servers, stack):
    directory, port = setup.new_directory("haproxy"), free_port()
    config = _HAPROXY_CONFIG.format(*(server.port for server in servers), port=port)
    (directory / "haproxy.cfg").write_text(config)
    command = [find_program("haproxy"), "-f", directory / "haproxy.cfg"]
    proxy = stack.enter_context(Server(command, directory, environment(), port))
    proxy.wait_until(lambda: psutil.Process(proxy.pid).net_connections("tcp"))
    return proxy.url


def fleet(setup, workload, capacity):
    halves, runs, rate = [setup.half(0), setup.half(1)], {}, FLEET_LOAD * capacity
    for name in ("Restart", "Shadow"):
        with ExitStack() as stack:
            if name == "Restart":
                servers = [stack.enter_context(half.stock()) for half in halves]
                servers = [server.wait_until_up() for server in servers]
            else:
                servers = []
                for half in halves:  # in turn, so that the second finds the first one's snapshot
                    servers.append(stack.enter_context(half.protected(1, setup.can_snapshot)))
                    _until_protected(servers[-1])
            load = stack.enter_context(Load(setup, _balance(setup, servers, stack), workload, rate))
            load.run_for(workload.calm_seconds)
            victim, killed_at = servers[0], time.perf_counter()
            if name == "Restart":
                kill_all(victim.processes())
                stack.enter_context(halves[0].stock(port=victim.port)).wait_until_up()
            else:
                victim.kill_primary()
                victim.wait_until(lambda v=victim: v.status().recoveries, 600, 0.02)
            seconds = time.perf_counter() - killed_at
            runs[name] = {"seconds": seconds, "requests": load.requests(killed_at, workload)}
    return {"rate": rate, "runs": runs}
