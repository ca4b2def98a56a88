"""The KV cache that outlives an engine."""
