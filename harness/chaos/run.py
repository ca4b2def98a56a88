"""One run: clients that keep asking, and one fault after another."""

import itertools
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import httpx
import psutil

from harness.chaos import clients, faults, resources

_MEMORY_SLACK_MIB = 16
_IN_THE_REPLICA = {"kill or stop": 24, "exception": 3, "poison": 2}
_AROUND_IT = {"accept queue": 1, "descriptors": 1, "log": 1, "temporary folder": 1, "pause": 1}


@dataclass
class Report:
    faults: Counter = field(default_factory=Counter)
    recoveries: Counter = field(default_factory=Counter)
    requests: Counter = field(default_factory=Counter)  # by kind and outcome
    slowest_seconds: float = 0
    before: dict = field(default_factory=dict)
    after: dict = field(default_factory=dict)

    def problems(self):
        found = []
        for (kind, outcome), count in self.requests.items():
            if outcome != ("refused" if kind == "poison" else clients.RIGHT):
                found.append(f"{count} x {kind}: {outcome}")
        for name, before in self.before.items():
            slack = _MEMORY_SLACK_MIB if "MiB" in name else 0
            if self.after[name] > before + slack:
                found.append(f"{name} grew from {before} to {self.after[name]}")
        return found


def unleash(replica, workload, faults, seed, surroundings=None):
    """With `surroundings`, those fail too, and the run ends with the replica's stop."""
    replica.timeout = max(replica.timeout, 400)  # for a shadow, after back-offs
    replica.expects_alerts = True
    replica.wait_for_snapshot()
    workload.learn(replica)
    run = _Run(replica, workload, surroundings, random.Random(seed))
    report = run.report
    temporary = surroundings.temporary if surroundings else None
    report.before = resources.at_rest(replica, workload, temporary)
    earlier = _recoveries(replica)
    run.with_faults(faults)
    report.recoveries = _recoveries(replica) - earlier
    report.after = resources.at_rest(replica, workload, temporary)
    if surroundings:
        run.stop_with_two_signals()
    return report


def _recoveries(replica):
    """From the metrics, since `status` shows only the latest."""
    lines = replica.http.get("/metrics").text.splitlines()
    series = [line.split() for line in lines if line.startswith("llm_recover_recoveries_total")]
    return Counter({" by ".join(name.split('"')[1::2]): int(float(n)) for name, n in series})


class _Run:
    def __init__(self, replica, workload, surroundings, chance):
        self.report = Report()
        self._replica = replica
        self._workload = workload
        self._surroundings = surroundings
        self._chance = chance
        self._done = threading.Event()
        self._asked = Counter()  # by kind of client
        self._pool = ThreadPoolExecutor(len(clients.KINDS) + 2)
        self._poisons = []

    def with_faults(self, count):
        weights = _IN_THE_REPLICA | (_AROUND_IT if self._surroundings else {})
        with self._pool:
            askers = [self._pool.submit(self._keep_asking, kind) for kind in clients.KINDS]
            try:
                for _ in range(100 * count):
                    if self.report.faults.total() == count:
                        break
                    if self._chance.random() < 0.7:  # the others come in bursts
                        self._wait_for_answers([clients.unstreamed])
                    time.sleep(self._chance.uniform(0, self._workload.longest_pause))
                    (fault,) = self._chance.choices(list(weights), weights.values())
                    with suppress(ProcessLookupError, psutil.Error, IndexError):  # it has ended
                        self.report.faults[self._strike(fault)] += 1
            finally:
                self._done.set()
        for future in askers + self._poisons:
            future.result()

    def stop_with_two_signals(self):
        replica = self._replica
        body = self._workload.request(replica, 0, is_stream=True)
        with replica.http.stream("POST", "/v1/completions", json=body) as response:
            replica.process.send_signal(signal.SIGINT)
            replica.process.send_signal(signal.SIGTERM)
            events = list(clients.events_in(response.iter_lines()))
        is_right = self._workload.is_right(0, events) and replica.process.wait(120) == 0
        self.report.requests["under two stop signals", clients.RIGHT if is_right else "cut"] += 1

    def _strike(self, fault):
        replica = self._replica
        seconds = self._chance.uniform(0, 5 * self._workload.longest_pause)
        match fault:
            case "kill or stop":
                return faults.kill_or_stop(replica, self._chance)
            case "exception":
                # Several failures of an engine's own under one request are evidence against it.
                self._replica.wait_until(lambda: all(p.done() for p in self._poisons), 1200)
                self._wait_for_answers(clients.KINDS)
                return faults.exception(replica, self._workload)
            case "poison":
                self._poisons.append(self._pool.submit(self._poison, len(self._poisons)))
                return "a poison"
            case "accept queue":
                return faults.fill_accept_queue(replica, self.report)
            case "descriptors":
                return faults.take_descriptors(replica, seconds)
            case "log":
                self._surroundings.stall_log(4 * seconds)
                return "a stalled reader of the log"
            case "temporary folder":
                self._surroundings.clean_temporary_folder()
                return "a removed temporary folder"
            case "pause":
                return faults.pause_all(replica, seconds)

    def _poison(self, number):
        follows_another = not all(poison.done() for poison in self._poisons[:number])

        def has_had_company():
            return follows_another or len(self._poisons) > number + 1

        outcome = faults.send_poison(self._replica, self._workload, number, has_had_company)
        self.report.requests["poison", outcome] += 1

    def _wait_for_answers(self, kinds):
        before = self._asked.copy()
        self._replica.wait_until(
            lambda: all(self._asked[kind] > before[kind] for kind in kinds),
            self._replica.timeout,
            interval=0.02,
        )

    def _keep_asking(self, kind):
        report = self.report
        for question in itertools.takewhile(lambda _: not self._done.is_set(), itertools.count()):
            began = time.monotonic()
            try:
                outcome = kind(self._replica, self._workload, question)
            except (httpx.TransportError, AssertionError) as error:
                outcome = f"hung or broke: {error!r}"
                time.sleep(1)
            report.slowest_seconds = max(report.slowest_seconds, time.monotonic() - began)
            report.requests[kind.__name__.replace("_", " "), outcome] += 1
            self._asked[kind] += 1
