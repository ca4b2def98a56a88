"""What runs in a rank, which is a process that holds the model or a part of it.

Most of these modules import torch, so nothing is re-exported here.

- `weights`: `RankWeights` is a rank's lease in GMS, for a `Checkpoint`.
- `models`: `Models` loads or attaches each model, from the engine's `ModelSource`.
- `kv`: `ParkableKv` is a KV cache that we allocate for the engine.
- `captured_kv`: `CapturedKv` is one that the engine's own constructors allocate.
- `budget`: `Budget` divides a GPU between the KV cache and the shadows, each with a `Footprint`.
- `gpu`: measures and limits a rank's use of its GPU.
- `devices`: `claim_device` tells the supervisor which device a rank uses.
- `gloo`: `one_thread_for_lone_groups` keeps a parked engine idle.
- `cpu_experts`: `mix_experts` lets a CPU run expert parallelism.
"""
