"""Snapshots of parked engines: how they are stored, and which one fits a replica.

- `store` has `SnapshotStore`, `Snapshot` and `Draft`: the directories and their locks.
- `manifest` has `Manifest`, which describes a snapshot. `stored` is its form on disk.
- `choice` has `SnapshotChoice`, which picks one by what `dependencies` says it depends on.
  `libraries` and `relocation` find its files on this machine, if need be by their `contents`.
- `limit` holds the store to its size.
- `unpack` is the program that writes out plain images.
- `refill` is the program that puts saved weights back in GMS.
- `process` freezes processes and brings them back.
"""
