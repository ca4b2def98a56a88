"""Seeded faults in a replica with snapshots, while clients check every answer."""

import os
import random
import re
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import psutil

from harness import engines

# Put before the replica's command, so that other programs' files in /dev/shm do not count.
OWN_DEV_SHM = "unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"

_CLIENTS = 3
_QUESTIONS = 3
_REFUSED = "refused after repeated failures"
# Two engines that fail under a request make it a suspect, and a third may get it refused.
_FAILURES_FOR_A_REFUSAL = 3
_REQUEST_TIMEOUT_SECONDS = 300
_MEMORY_SLACK_MIB = 16
_SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "exception": signal.SIGUSR1}


class Scriptable:
    longest_pause = 0.6

    def ask(self, replica, question):
        path = "/generate?seconds=0.1"
        response = replica.http.post(
            path, content=bytes(question), timeout=_REQUEST_TIMEOUT_SECONDS
        )
        return response.status_code, response.text

    def raiser(self, primary):
        return primary.pids[0]


@dataclass
class Real:
    kind: engines.EngineKind
    longest_pause = 4

    def ask(self, replica, question):
        request = replica.request(f"Story number {question} begins:", 4)
        response = replica.http.post(
            "/v1/completions", json=request, timeout=_REQUEST_TIMEOUT_SECONDS
        )
        text = response.json()["choices"][0]["text"] if response.is_success else response.text
        return response.status_code, text

    def raiser(self, primary):
        return self.kind.workers(primary.pids)[0]


@dataclass
class Report:
    faults: Counter = field(default_factory=Counter)
    recoveries: Counter = field(default_factory=Counter)
    requests: Counter = field(default_factory=Counter)
    slowest_seconds: float = 0
    before: dict = field(default_factory=dict)
    after: dict = field(default_factory=dict)

    def problems(self):
        found = []
        for how, count in self.requests.items():
            if how not in ("right", _REFUSED):
                found.append(f"{count} requests: {how}")
        refused = self.requests[_REFUSED]
        if refused > self.faults.total() // _FAILURES_FOR_A_REFUSAL:
            found.append(f"{refused} requests were refused, after {self.faults.total()} faults")
        for name, before in self.before.items():
            slack = _MEMORY_SLACK_MIB if "MiB" in name else 0
            if self.after[name] > before + slack:
                found.append(f"{name} grew from {before} to {self.after[name]}")
        return found


def unleash(replica, workload, faults, seed):
    report = Report()
    chance = random.Random(seed)
    done = threading.Event()
    replica.timeout = max(replica.timeout, 400)  # for a shadow, after back-offs
    replica.expects_alerts = True
    replica.wait_for_snapshot()
    expected = [workload.ask(replica, question) for question in range(_QUESTIONS)]
    report.before = _resources_at_rest(replica, workload)
    earlier = len(replica.status().recoveries)
    with ThreadPoolExecutor(_CLIENTS) as pool:
        arguments = replica, workload, expected, report, done
        clients = [pool.submit(_keep_asking, *arguments, first) for first in range(_CLIENTS)]
        try:
            for _ in range(100 * faults):
                if report.faults.total() == faults:
                    break
                if chance.random() < 0.7:  # the others come in bursts, whatever is going on
                    _wait_for_a_right_answer(replica, report)
                time.sleep(chance.uniform(0, workload.longest_pause))
                with suppress(ProcessLookupError, psutil.Error, IndexError):  # it has just ended
                    report.faults[_strike(replica, workload, chance)] += 1
        finally:
            done.set()
    for client in clients:
        client.result()
    report.recoveries.update(
        f"{r.cause} by {r.path}" for r in replica.status().recoveries[earlier:]
    )
    report.after = _resources_at_rest(replica, workload)
    return report


def _wait_for_a_right_answer(replica, report):
    answered = report.requests["right"]
    replica.wait_until(lambda: report.requests["right"] > answered, replica.timeout)


def _keep_asking(replica, workload, expected, report, done, first):
    question = first
    while not done.is_set():
        question = (question + 1) % _QUESTIONS
        began = time.time()
        try:
            status, text = workload.ask(replica, question)
        except httpx.TransportError as error:
            report.requests[f"hung or broke: {error!r}"] += 1
            return
        report.slowest_seconds = max(report.slowest_seconds, time.time() - began)
        if (status, text) == expected[question]:
            report.requests["right"] += 1
        elif status == 422 and _is_refusal_earned(replica, text, began):
            report.requests[_REFUSED] += 1
        else:
            report.requests[f"wrong: {status} {text[:200]}"] += 1


def _is_refusal_earned(replica, text, began):
    """All but the first of the engines that failed under the request took over after it began."""
    claim = re.search(r"(\d+) engines failed while they held", text)
    if not claim:
        return False
    takeovers = [r for r in replica.status().recoveries if r.ended_at >= began]
    return _FAILURES_FOR_A_REFUSAL <= int(claim[1]) <= len(takeovers) + 1


def _strike(replica, workload, chance):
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
    action = chance.choice(["kill", "kill", "stop", "exception" if "serving" in name else "kill"])
    pid = chance.choice(victims[name])
    if action == "exception":
        pid = workload.raiser(replica.engines("serving")[0])
    if replica.pid not in [parent.pid for parent in psutil.Process(pid).parents()]:
        raise ProcessLookupError
    os.kill(pid, _SIGNALS[action])
    return f"{action} {name}"


def _resources_at_rest(replica, workload):
    """With two fresh clones and no connection open, so that two counts are comparable."""
    for _ in range(2):
        workload.ask(replica, 0)
        replica.wait_for_snapshot()
        replica.wait_for("parked")
        count = len(replica.status().recoveries)
        replica.kill_primary()
        replica.wait_for_recovery(count + 1)
    replica.wait_for("parked")
    supervisor = psutil.Process(replica.pid)
    samples = []
    for _ in range(45):  # the least of several, since probes and zombies come and go
        time.sleep(0.1)
        gms = psutil.Process(replica.wait_until(lambda: replica.status().gms.pid))
        clients = [c for c in supervisor.net_connections("tcp") if c.raddr]
        samples.append(
            {
                "processes": len(replica.processes()),
                "the supervisor's descriptors": supervisor.num_fds() - len(clients),
                "GMS's descriptors": gms.num_fds(),
                "the supervisor's memory, MiB": supervisor.memory_info().rss >> 20,
                "files in the run directory": len(list(replica.run_dir.iterdir())),
                "files in /dev/shm": len(list(Path(f"/proc/{replica.pid}/root/dev/shm").iterdir())),
            }
        )
    return {name: min(sample[name] for sample in samples) for name in samples[0]}
