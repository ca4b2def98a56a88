"""Starts real servers on loopback, for the tests and the benchmarks.

- `servers`: any `Server`, a `Replica` and a `GmsServer`, and how to wait for them.
- `engines`: vLLM and SGLang, as `Stock` and as `Protected`. `checkpoints` writes seeded models.
- `scripted`: a replica of `scriptable_engine`.
- `network`: several hosts. `spread` puts a real engine on them, `scripted_hosts` the scriptable
  one, and `ray_cluster` Ray.
- `snapshots`: where CRIU is, and whether it runs here.
- `faults`, `vllm_faults` and `sglang_faults` run inside an engine; `chaos` strikes from outside.
"""
