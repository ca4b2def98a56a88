"""Harnesses for the tests and the benchmarks."""
