"""The leader's side of a replica over several hosts. `hosts.messages` has the theory.

Followers come in by the `door`. `membership` admits them and keeps their leases, and `hearing`
turns what they say into the replica's events.
"""
