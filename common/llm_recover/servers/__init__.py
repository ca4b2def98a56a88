"""Starts, asks, kills and measures servers, for `drill`, `demo` and the benchmarks."""
