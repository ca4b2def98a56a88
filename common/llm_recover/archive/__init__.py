"""The block store, in which snapshots keep process images and weights."""
