"""A replica's snapshot. `keeper.SnapshotKeeper` runs the jobs in `capture` and `restore`."""
