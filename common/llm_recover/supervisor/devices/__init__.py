"""Gathers the evidence on the weights, for the policy to judge.

`integrity.Integrity` reports what `watch` hears from NVML, and what the engines' checksums say.
"""
