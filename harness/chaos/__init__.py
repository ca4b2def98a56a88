"""Seeded faults in and around a replica with snapshots, while clients check every answer.

`hosts` does the same to a replica over several hosts.
"""

from harness.chaos.hosts import unleash_on_hosts
from harness.chaos.run import Report, unleash
from harness.chaos.surroundings import OWN_DEV_SHM, Surroundings
from harness.chaos.workloads import Real, Scriptable

__all__ = [
    "OWN_DEV_SHM",
    "Real",
    "Report",
    "Scriptable",
    "Surroundings",
    "unleash",
    "unleash_on_hosts",
]
