"""Freezes a tree of processes and brings it back: CRIU, the CUDA checkpoint and namespaces."""
