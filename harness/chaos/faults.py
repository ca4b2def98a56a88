"""The faults. Each returns its name, and raises `ProcessLookupError` if its victim has gone."""

import os
import resource
import signal
import socket
import time
from contextlib import ExitStack, suppress

import psutil

from harness.chaos.clients import TIMEOUT_SECONDS

_SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}
_CROWD = 200  # more than the scriptable engine's accept queue holds


def signal_descendant(replica, pid, signum):
    if not pid or replica.pid not in [parent.pid for parent in psutil.Process(pid).parents()]:
        raise ProcessLookupError
    os.kill(pid, signum)


def kill_or_stop(replica, chance):
    status = replica.status()
    victims = {}
    for engine in status.engines:
        victims.setdefault(f"a {engine.state} engine", []).extend(engine.pids)
    # pasta, CRIU, the programs that stream to it, and the first process of each sandbox
    known = {status.gms.pid, *(pid for pids in victims.values() for pid in pids)}
    children = {child.pid for child in psutil.Process(replica.pid).children()}
    victims["GMS"] = [status.gms.pid] if status.gms.pid else []
    victims["a helper"] = sorted(children - known)
    weights = [4 if "serving" in name else 1 for name in victims]
    (name,) = chance.choices(list(victims), weights)
    action = chance.choice(["kill", "kill", "kill", "stop"])
    signal_descendant(replica, chance.choice(victims[name]), _SIGNALS[action])
    return f"{action} {name}"


def exception(replica, workload):
    signal_descendant(replica, workload.raiser(replica.engines("serving")[0]), signal.SIGUSR1)
    return "an exception in a serving engine"


def send_poison(replica, workload, number, has_had_company):
    """Twice. Returns how that ended."""
    body = workload.poison(replica, number)
    statuses = [
        replica.http.post("/v1/completions", json=body, timeout=TIMEOUT_SECONDS).status_code
        for _ in range(2)
    ]
    # If another ends its first run, the evidence falls short, and it is first given up in doubt.
    if statuses == [503, 422] and has_had_company():
        return "refused"
    return "refused" if statuses == [422, 422] else f"got {statuses}"


def fill_accept_queue(replica, report):
    server = replica.engines("serving")[0].pids[0]
    with ExitStack() as stack:
        signal_descendant(replica, server, signal.SIGSTOP)
        address = "127.0.0.1", replica.port
        crowd = [stack.enter_context(socket.create_connection(address)) for _ in range(_CROWD)]
        for client in crowd:
            client.settimeout(TIMEOUT_SECONDS)
            client.sendall(b"GET /version HTTP/1.1\r\nHost: h\r\n\r\n")
        time.sleep(0.3)
        with suppress(ProcessLookupError, psutil.Error):
            signal_descendant(replica, server, signal.SIGCONT)
        for client in crowd:
            status = client.recv(12)[-3:]
            is_answered = status in (b"200", b"401", b"404")
            report.requests["one of a crowd", "right" if is_answered else f"got {status}"] += 1
    return "a full accept queue"


def take_descriptors(replica, seconds):
    limits = resource.prlimit(replica.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(replica.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    time.sleep(seconds)
    resource.prlimit(replica.pid, resource.RLIMIT_NOFILE, limits)
    return "no descriptors"


def pause_all(replica, seconds):
    """The supervisor stops first and goes on last, as near to all at once as signals can be."""
    supervisor = psutil.Process(replica.pid)
    supervisor.suspend()
    family = supervisor.children(recursive=True)
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.suspend()
    time.sleep(seconds)
    for process in [*family, supervisor]:
        with suppress(psutil.NoSuchProcess):
            process.resume()
    return "a pause of the whole tree"
