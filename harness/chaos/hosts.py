"""Seeded faults in a replica over four hosts and in its network, while clients check answers."""

import itertools
import random
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from harness.chaos import clients
from harness.chaos.faults import signal_descendant
from harness.chaos.run import Report
from harness.chaos.workloads import Scriptable
from harness.network import Network
from harness.scripted_hosts import ScriptedHosts
from harness.servers import is_alive, wait_until

HOSTS = 4
_LEASE_SECONDS = 3
_COMEBACK_SECONDS = 180
_CLIENTS = clients.stream, clients.unstreamed
_RESTING_PORTS = 8


def unleash_on_hosts(directory, faults, seed):
    """Returns the report, and what is wrong besides."""
    with (
        tempfile.TemporaryDirectory(prefix="c", dir="/tmp") as temporary,
        Network(HOSTS, private=[temporary]) as network,
    ):
        options = "--hang-timeout", _LEASE_SECONDS, "--drain-timeout", 2
        settings = {"network": network, "script": ["all.guard-cache"], "env": {"TMPDIR": temporary}}
        with ScriptedHosts(directory, HOSTS, *options, **settings) as replica:
            run = _Run(replica.start_all(), random.Random(seed))
            run.report.before = _at_rest(replica)
            run.with_faults(faults)
            run.report.after = _at_rest(replica)
        problems = run.problems + replica.overlaps() + _leftovers(network, temporary, directory)
    return run.report, problems


def _at_rest(replica):
    replica.leader.wait_until(lambda: _is_whole(replica), _COMEBACK_SECONDS)
    supervisors = [psutil.Process(host.pid) for host in replica.hosts.values()]
    samples = []
    for _ in range(20):
        time.sleep(0.1)
        clients_open = len([each for each in supervisors[0].net_connections("tcp") if each.raddr])
        abstract = [each for each in supervisors[0].net_connections("unix") if "@" in each.laddr]
        resting = min(len(abstract) - 2, _RESTING_PORTS)
        samples.append(
            {
                "processes": sum(len(host.processes()) for host in replica.hosts.values()),
                "the followers' descriptors": sum(each.num_fds() for each in supervisors[1:]),
                "the leader's descriptors": supervisors[0].num_fds() - clients_open - resting,
            }
        )
    return {name: min(sample[name] for sample in samples) for name in samples[0]}


def _is_whole(replica):
    status = replica.leader.status()
    return status and status.state == "serving" and status.waiting_for is None


def _leftovers(network, temporary, directory):
    found = []
    for host in network.hosts:
        namespace = Path(f"/proc/{host.holder}/ns/mnt").readlink()
        with suppress(TimeoutError):
            wait_until(lambda namespace=namespace: len(_processes_in(namespace)) == 1, 10, 0.2)
        found += [f"process {pid}" for pid in _processes_in(namespace) if pid != host.holder]
        root = Path(f"/proc/{host.holder}/root")
        found += [str(path) for path in root.glob("dev/shm/*")]
        found += [str(path) for path in root.glob(f"{temporary[1:]}/*/*")]
    found += [str(path) for path in directory.rglob("*") if path.is_socket()]
    return [f"{name} was left behind" for name in found]


def _processes_in(namespace):
    found = []
    for pid in psutil.pids():
        with suppress(OSError):
            if Path(f"/proc/{pid}/ns/mnt").readlink() == namespace and is_alive(pid):
                found.append(pid)
    return found


class _Run:
    def __init__(self, replica, chance):
        self.report = Report()
        self.problems = []
        self._replica = replica
        self._network = replica.network
        self._chance = chance
        self._workload = Scriptable()
        self._done = threading.Event()
        self._answers = dict.fromkeys(_CLIENTS, 0)
        self._restarts = 0  # of the leader; odd from its end until it serves again
        self._weights = {
            self._signal_a_part: 16,
            self._raise_in_a_part: 2,
            self._kill_gms: 1,
            self._stop_a_host: 4,
            self._cut_a_link: 6,
            self._reset_connections: 2,
            self._restart_a_follower: 4,
            self._restart_the_leader: 2,
        }

    def with_faults(self, count):
        with ThreadPoolExecutor(len(_CLIENTS)) as pool:
            askers = [pool.submit(self._keep_asking, kind) for kind in _CLIENTS]
            try:
                for _ in range(100 * count):
                    if self.report.faults.total() == count:
                        break
                    if self._chance.random() < 0.7:  # the others come in bursts
                        self._wait_for_answers(and_a_shadow=self._chance.random() < 0.6)
                    time.sleep(self._chance.uniform(0, self._workload.longest_pause))
                    self._revive_the_leader()
                    (fault,) = self._chance.choices(list(self._weights), self._weights.values())
                    with suppress(ProcessLookupError, psutil.Error, IndexError):  # it has ended
                        self.report.faults[fault()] += 1
                self._wait_for_answers()
            finally:
                self._done.set()
        for asker in askers:
            asker.result()
        self._count_recoveries()

    def _signal_a_part(self):
        state = self._chance.choice(["serving", "serving", "serving", "parked", "starting"])
        action = self._chance.choice(["kill", "kill", "kill", "stop"])
        self._signal_part_that_is(state, signal.SIGKILL if action == "kill" else signal.SIGSTOP)
        return f"{action} a process of a {state} engine"

    def _raise_in_a_part(self):
        # Several failures of an engine's own under one request are evidence against it.
        self._wait_for_answers()
        self._signal_part_that_is("serving", signal.SIGUSR1, first_only=True)
        return "an exception in a serving part"

    def _signal_part_that_is(self, state, signum, first_only=False):
        host = self._any_host()
        pids = self._chance.choice(host.engines(state)).pids
        signal_descendant(host, pids[0] if first_only else self._chance.choice(pids), signum)

    def _kill_gms(self):
        host = self._any_host()
        status = host.status()
        signal_descendant(host, status and status.gms.pid, signal.SIGKILL)
        return "kill a host's GMS"

    def _stop_a_host(self):
        node = self._chance.randrange(HOSTS)
        family = self._replica.hosts[node].processes()
        is_whole = self._chance.random() < 0.5
        stopped = family if is_whole else family[:1]
        seconds, length = self._duration()
        for signum in (signal.SIGSTOP, signal.SIGCONT):
            for process in stopped:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signum)
            time.sleep(seconds if signum == signal.SIGSTOP else 0)
        what = "host" if is_whole else "supervisor"
        return f"stop {'a follower' if node else 'the leader'}'s {what} {length}"

    def _cut_a_link(self):
        node = self._chance.randrange(1, HOSTS)
        seconds, length = self._duration()
        self._network.cut(node)
        time.sleep(seconds / 2)
        if self._chance.random() < 0.3:
            with suppress(ProcessLookupError, psutil.Error, IndexError):
                self._signal_a_part()
        time.sleep(seconds / 2)
        self._network.heal(node)
        return f"cut a link {length}"

    def _reset_connections(self):
        self._network.reset_connections(self._chance.randrange(1, HOSTS), self._replica.leader_port)
        return "reset a follower's connection"

    def _restart_a_follower(self):
        node = self._chance.randrange(1, HOSTS)
        how = self._end_supervisor(node)
        self._replica.start(node)
        return f"{how} and restart a follower"

    def _restart_the_leader(self):
        self._restarts += 1 + self._restarts % 2
        self._count_recoveries()
        how = self._end_supervisor(0)
        self._replica.start(0)
        return f"{how} and restart the leader"

    def _end_supervisor(self, node):
        host = self._replica.hosts[node]
        host.wait_until(host.status)  # which is when it handles signals
        if self._chance.random() < 0.6:
            self._replica.kill_supervisor(node)
            return "kill"
        if status := host.stop():
            self.problems.append(f"node {node} stopped with status {status}")
        return "terminate"

    def _revive_the_leader(self):
        """It gives up if its first engine fails, as on one host. Its operator starts it again."""
        for node, host in self._replica.hosts.items():
            if host.process.poll() is not None:
                if node or " is serving on " in host.log:
                    self.problems.append(f"node {node} exited: {host.log[-300:]}")
                self.report.recoveries["none, as the first engine failed"] += 1
                self._replica.start(node)

    def _count_recoveries(self):
        status = self._replica.leader.status()
        for recovery in status.recoveries if status else []:
            self.report.recoveries[f"{recovery.cause} by {recovery.path}"] += 1

    def _duration(self):
        if self._chance.random() < 0.5:
            return self._chance.uniform(0.1, _LEASE_SECONDS - 1), "within the lease"
        return self._chance.uniform(
            _LEASE_SECONDS - 1, _LEASE_SECONDS + 2.5
        ), "about as long or longer"

    def _any_host(self):
        return self._replica.hosts[self._chance.randrange(HOSTS)]

    def _wait_for_answers(self, and_a_shadow=False):
        before = dict(self._answers)

        def all_are_answered():
            self._revive_the_leader()
            are_answered = all(self._answers[kind] > count for kind, count in before.items())
            return are_answered and (not and_a_shadow or _is_whole(self._replica))

        wait_until(all_are_answered, _COMEBACK_SECONDS, 0.02)
        self._restarts += self._restarts % 2

    def _keep_asking(self, kind):
        report = self.report
        for question in itertools.takewhile(lambda _: not self._done.is_set(), itertools.count()):
            restarts = self._restarts
            began = time.monotonic()
            try:
                outcome = kind(self._replica.leader, self._workload, question)
            except (httpx.TransportError, RuntimeError) as error:  # or its client has been closed
                outcome = f"hung or broke: {error!r}"
            has_lost_its_gateway = restarts % 2 or restarts != self._restarts
            if outcome == clients.RIGHT:
                self._answers[kind] += restarts == self._restarts
                report.slowest_seconds = max(report.slowest_seconds, time.monotonic() - began)
            elif has_lost_its_gateway and not outcome.startswith("wrong"):
                time.sleep(0.1)
                continue
            report.requests[kind.__name__, outcome] += 1
