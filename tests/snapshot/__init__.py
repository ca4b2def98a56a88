"""Snapshots: their store, CRIU and the CUDA checkpoint."""
