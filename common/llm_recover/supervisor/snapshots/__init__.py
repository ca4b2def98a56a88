"""A replica's snapshot. `keeper.SnapshotKeeper` runs the jobs in `capture` and `restore`.

`plain_images` is the unpacked copy from which restores are quickest.
"""
