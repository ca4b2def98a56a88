"""What only SGLang needs to keep its KV cache. `kills` runs in its environment."""
