"""What only SGLang needs to keep its KV cache. `rig` and `kills` run in its environment."""
