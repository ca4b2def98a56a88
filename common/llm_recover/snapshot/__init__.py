"""Snapshots of parked engines: how they are stored, and which one fits a replica.

- `store` has `SnapshotStore`, `Snapshot` and `Draft`: the directories and their locks.
- `manifest` has `Manifest`, which describes a snapshot. `stored` is its form on disk.
- `choice` has `SnapshotChoice`, which picks one by what `dependencies` says it depends on.
- `refill` is the program that puts saved weights back in GMS.
- `process` freezes processes and brings them back.
"""
