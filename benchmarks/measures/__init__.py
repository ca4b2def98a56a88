"""Takes the measures that the benchmarks report. It has no targets.

- `setup.Setup` starts the servers, and `timing` has the clock.
- `recovery` times every way from a failure to a first token; `whole_snapshot` adds one way.
- `memory` and `steady_state` measure what a parked shadow costs.
- `snapshot_size` and `restores` measure a snapshot's size and the speed of its restore.
"""
