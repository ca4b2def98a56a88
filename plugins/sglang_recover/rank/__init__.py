"""What runs in SGLang's schedulers, of which each rank has one.

The hooks are in `scheduler`, with a few in `loader`, `kv` and `seeds`. They act on the process's
one `scheduler_rank.SchedulerRank`, which also answers the API server's calls. `memory` and
`free_memory` size its KV cache, and the package `kept_kv` passes that on to the next engine.
"""
