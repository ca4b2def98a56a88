"""What the tests and the benchmarks share: it starts, asks and breaks servers."""
