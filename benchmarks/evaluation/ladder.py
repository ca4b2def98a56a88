"""From SIGKILL to a first token, for each way of recovering. A sample maps phases to seconds."""

import re
import shutil

from benchmarks.evaluation import memory, whole_snapshot
from benchmarks.evaluation.laps import ANSWER, END, LOAD, PROMOTE, RESTORE, RESUME, START, Laps
from benchmarks.timing import first_token, say, settle
from harness.servers import kill_engine
from llm_recover.servers.background import kill_all

RESTART, GMS, WHOLE, COLD, WARM, SHADOW = METHODS = (
    "Warm restart",
    "GMS alone",
    "Snapshot alone",
    "Snapshot, cold GMS",
    "Snapshot, warm GMS",
    "Shadow",
)
_LOADED = r"(?:Model loading took \S+ GiB memory and |Load weight end\. elapsed=)([\d.]+)"


def restarts(setup, count, *flags):
    """The first start only warms the caches."""
    samples, laps = [], None
    for _ in range(count + 1):
        with setup.stock(*flags) as stock:
            stock.wait_until_up()
            if laps:
                laps.lap(START)
                laps.answer(stock)
                laps.split(START, LOAD, max(map(float, re.findall(_LOADED, stock.log)), default=0))
                samples.append(laps.phases)
            laps = Laps()
            kill_all(stock.processes())
            laps.lap(END)
    return samples


def _restore_seconds(replica, engine):
    return float(re.search(rf"restored {engine.id} \(pid \d+\) in (\S+) s", replica.log)[1])


def _recover(replica, path):
    first_token(replica)
    settle()
    primary, earlier = replica.wait_for("serving"), len(replica.status().recoveries)
    laps = Laps()
    kill_engine(primary)
    laps.answer(replica)
    recovery = replica.wait_for_recovery(earlier + 1)
    assert recovery.path == path, recovery
    waited = 0 if path == "shadow" else recovery.phases["wait_for_engine"]
    laps.split(ANSWER, PROMOTE, recovery.seconds - waited)
    if path == "gms":
        laps.split(ANSWER, START, waited)
    elif path == "snapshot":
        laps.split(ANSWER, RESUME, waited)
        laps.split(RESUME, RESTORE, _restore_seconds(replica, replica.wait_for("serving")))
    return laps.phases


def _from_snapshots(setup, count, laps):
    """`laps` has run since the last replica was killed, with its GMS."""
    cold, warm = [], []
    for _ in range(count):
        with setup.protected(shadows=0, snapshots=True) as replica:
            engine = replica.wait_for("serving", interval=0.03)
            assert engine.started_from == "snapshot", replica.log[-4000:]
            laps.lap(START)
            laps.answer(replica)
            laps.split(START, RESUME, engine.start_seconds)
            laps.split(RESUME, RESTORE, _restore_seconds(replica, engine))
            cold.append(laps.phases)
            warm.append(_recover(replica, "snapshot"))
            laps = _kill_replica(replica)
    return {COLD: cold, WARM: warm}


def _kill_replica(replica):
    settle()
    laps = Laps()
    kill_all(replica.processes())
    laps.lap(END)
    return laps


def measure(setup, slow_count, count):
    """The methods that take a full start run `slow_count` times. Also gives a shadow's memory."""
    samples = {RESTART: restarts(setup, slow_count)}
    with setup.protected(shadows=0, snapshots=False) as replica:
        replica.wait_for("serving")
        samples[GMS] = [_recover(replica, "gms") for _ in range(slow_count)]
    with setup.protected(shadows=1, snapshots=setup.can_snapshot) as replica:
        replica.wait_for("serving")
        without_shadow = memory.on_devices(setup)
        if has_snapshot := replica.status().snapshot is not None:  # not on several GPUs
            replica.wait_for_snapshot()
        parts = memory.by_part(setup, replica, without_shadow)
        samples[SHADOW] = []
        for _ in range(count):
            replica.wait_for("parked")
            samples[SHADOW].append(_recover(replica, "shadow"))
        replica.wait_for("parked")
        weight_bytes, laps = replica.status().gms.committed_bytes, _kill_replica(replica)
    if has_snapshot:
        samples |= _from_snapshots(setup, count, laps)
        directory = setup.new_directory("whole")
        samples[WHOLE] = whole_snapshot.measure(setup, directory, count)
        shutil.rmtree(directory / "images")
    for method, runs in samples.items():
        say(f"{setup.kind.name}, {method}: {[round(sum(run.values()), 2) for run in runs]} s")
    return {"weight_bytes": weight_bytes, "methods": samples, "memory": parts}
