"""Checks and measures recovery on a GPU machine without a network. See docs/gpu-kit.md."""
