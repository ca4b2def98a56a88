"""Snapshots of parked engines: CRIU, the CUDA checkpoint and their stored form."""
