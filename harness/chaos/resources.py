"""What a replica uses, to compare before and after."""

import time
from pathlib import Path

import psutil


def _fail_over(replica):
    killed = replica.kill_primary()
    replica.wait_until(lambda: replica.wait_for("serving").id != killed.id, replica.timeout)


def at_rest(replica, workload, temporary):
    """With two fresh clones and no connection open, so that two counts are comparable."""
    for _ in range(2):
        workload.has_right_weights(replica)
        replica.wait_for_snapshot()
        replica.wait_for("parked")
        _fail_over(replica)
    replica.wait_for("parked")
    supervisor = psutil.Process(replica.pid)
    samples = []
    for _ in range(45):  # the least of several, since probes and zombies come and go
        time.sleep(0.1)
        gms = psutil.Process(replica.wait_until(lambda: replica.status().gms.pid))
        clients = [c for c in supervisor.net_connections("tcp") if c.raddr]
        temporary_files = list(temporary.glob("**/*")) if temporary else []
        samples.append(
            {
                "processes": len(replica.processes()),
                "the supervisor's descriptors": supervisor.num_fds() - len(clients),
                "GMS's descriptors": gms.num_fds(),
                "the supervisor's memory, MiB": supervisor.memory_info().rss >> 20,
                "files in the run directory": len(list(replica.run_dir.iterdir())),
                "files in the temporary folder": len(temporary_files),
                "files in /dev/shm": len(list(Path(f"/proc/{replica.pid}/root/dev/shm").iterdir())),
            }
        )
    return {name: min(sample[name] for sample in samples) for name in samples[0]}
