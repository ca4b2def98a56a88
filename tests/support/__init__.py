"""What several tests share. What the benchmarks use too is in `harness`."""
