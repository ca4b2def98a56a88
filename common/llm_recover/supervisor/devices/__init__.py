"""Watches the GPUs for faults, and verifies the weights when one casts doubt on them."""
