"""The benchmarks. `make bench BENCH=NAME` runs one, and docs/benchmarks.md describes them.

NAME is `evaluation`, `failover`, `kept_kv`, `pause`, `unstreamed`, `gateway`, `pinning`, `chaos` or
`overload`. A measure that two of them report is taken by one function in `measures`.
"""
