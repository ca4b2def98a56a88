"""Every recovery decision. Pure: no I/O and no clock.

The supervisor gives a `Policy` the `events` of a replica's life, and carries out the `actions` that
it returns. Begin with `rules`, which has the theory and the tables.
"""

from llm_recover.policy import actions, events
from llm_recover.policy.parts.snapshot import SnapshotRules
from llm_recover.policy.roster import Phase
from llm_recover.policy.rules import Policy

__all__ = ["Phase", "Policy", "SnapshotRules", "actions", "events"]
